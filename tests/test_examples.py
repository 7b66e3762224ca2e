"""Each example learns from drawn data. Those that compare with torch's loader run with it too."""

import re
from pathlib import Path

import pytest
import torch
import torchvision  # noqa: F401  The examples run in forks, which then need not import it.
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.generate import generate
from tests.support.forked import Script
from tests.support.servers import free_address

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    torch.manual_seed(0)
    return Script(EXAMPLES / name, *arguments).output()


def numbers(pattern, output):
    """Return the numbers that stand where the pattern has `{}`."""
    return [float(number) for number in re.findall(pattern.format(r"([\d.]+)"), output)]


def on_two_ranks(name, *arguments):
    """Run an example twice, with the variables that torchrun sets."""
    port = free_address().rpartition(":")[2]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [Script(EXAMPLES / name, *arguments, env=shared | {"RANK": rank}) for rank in "01"]
    return "".join(rank.output() for rank in ranks)


def test_landmarks_learns_and_writes_curves(tmp_path):
    file, logs = generate("faces", tmp_path, 38), tmp_path / "logs"
    losses = numbers("loss {}", run("landmarks.py", file, "--epochs=16", "--logs", logs, "--mixed"))
    assert losses[-1] < losses[0] / 2
    curves = EventAccumulator(str(logs)).Reload()
    assert len(curves.Scalars("loss")) == len(curves.Scalars("loader/wait_seconds")) == 16


@pytest.mark.parametrize("loader", ["server", "dataloader"])
def test_classify_counts_each_sample_once_and_resumes(tmp_path, loader):
    images = generate("photos", tmp_path, 7).parent / "images"
    flags = [images, images, f"--loader={loader}", "--arch=squeezenet1_1", "--size=32"]
    flags += ["--batch-size=3", "--checkpoint", tmp_path / "saved.pt", "--save-every=1"]
    first = on_two_ranks("classify.py", *flags, "--epochs=1")
    assert re.fullmatch(r"epoch 0: \d+ of 7 right.*\n", first)
    assert re.fullmatch(r"epoch 1: \d+ of 7 right.*\n", run("classify.py", *flags, "--epochs=2"))


def test_segment_learns(tmp_path):
    flags = "--classes=4", "--epochs=11", "--size=64"
    assert numbers("{}%", run("segment.py", generate("masks", tmp_path, 47), *flags))[-1] > 90


def test_restore_learns_super_resolution_and_saves_a_grid(tmp_path):
    file, grid = generate("x4", tmp_path, 8), tmp_path / "grid.png"
    output = run("restore.py", file, "--epochs=60", "--crop=16", "--grid", grid)
    losses = numbers("loss {}", output)
    assert "4 times the size" in output and losses[-1] < 0.8 * losses[0]
    assert Image.open(grid).width > 1000


def test_restore_learns_to_denoise(tmp_path):
    flags = "--epochs=25", "--crop=24", "--grid", tmp_path / "grid.png"
    losses = numbers("loss {}", run("restore.py", generate("pairs", tmp_path, 4), *flags))
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("loader", "epochs", "least"), [("server", 10, 0.15), ("dataloader", 4, 0.02)]
)
def test_detect_learns(tmp_path, loader, epochs, least):
    flags = f"--loader={loader}", "--size=64", f"--epochs={epochs}"
    output = run("detect.py", generate("boxes", tmp_path, 100), *flags)
    assert numbers("mAP is {}", output)[-1] > least


def test_instances_learns_masks(tmp_path):
    train = generate("instances", tmp_path / "many", 200)
    output = run("instances.py", train, train.with_name("val.json"), "--epochs=10")
    assert numbers("mask mAP is {}", output)[0] > 0.3
    few = generate("instances", tmp_path / "few", 5)
    assert "mask mAP is" in run("instances.py", few, few, "--epochs=1", "--loader=dataloader")
