import re
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.generate import generate
from tests.support.forked import Script
from tests.support.servers import free_address

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return Script(EXAMPLES / name, *arguments).output()


def on_two_ranks(name, *arguments):
    """With the variables that torchrun sets."""
    port = free_address().rpartition(":")[2]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [Script(EXAMPLES / name, *arguments, env=shared | {"RANK": rank}) for rank in "01"]
    return "".join(rank.output() for rank in ranks)


def test_landmarks_learns_and_writes_curves(tmp_path):
    said = run(
        "landmarks.py",
        generate("faces", tmp_path, 76),
        "--epochs",
        10,
        "--logs",
        tmp_path / "logs",
        "--mixed",
    )
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", said)]
    assert losses[-1] < losses[0] / 2
    curves = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert len(curves.Scalars("loss")) == len(curves.Scalars("loader/wait_seconds")) == 10


@pytest.mark.parametrize("loader", ["server", "dataloader"])
def test_classify_counts_each_sample_once_and_resumes(tmp_path, loader):
    images = generate("photos", tmp_path, 13).parent / "images"
    flags = [
        images,
        images,
        "--loader",
        loader,
        "--size",
        32,
        "--batch-size",
        3,
        "--checkpoint",
        tmp_path / "saved.pt",
        "--save-every",
        1,
    ]
    assert re.fullmatch(
        r"epoch 0: \d+ of 13 right.*\n", on_two_ranks("classify.py", *flags, "--epochs", 1)
    )
    assert re.fullmatch(r"epoch 1: \d+ of 13 right.*\n", run("classify.py", *flags, "--epochs", 2))


def test_segment_learns(tmp_path):
    said = run(
        "segment.py", generate("masks", tmp_path, 48), "--classes", 4, "--epochs", 12, "--size", 128
    )
    assert float(re.findall(r"([\d.]+)%", said)[-1]) > 90


def test_restore_learns_and_saves_a_grid(tmp_path):
    said = run(
        "restore.py",
        generate("pairs", tmp_path, 16),
        "--epochs",
        25,
        "--grid",
        tmp_path / "grid.png",
    )
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", said)]
    assert losses[-1] < 0.8 * losses[0] and Image.open(tmp_path / "grid.png").width > 2000


def test_restore_learns_super_resolution(tmp_path):
    file, grid = generate("x4", tmp_path, 16), tmp_path / "grid.png"
    said = run("restore.py", file, "--epochs", 80, "--crop", 24, "--grid", grid)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", said)]
    assert "4 times the size" in said and losses[-1] < 0.8 * losses[0] and grid.exists()


@pytest.mark.parametrize(
    ("loader", "epochs", "least"), [("server", 10, 0.15), ("dataloader", 4, 0.02)]
)
def test_detect_learns(tmp_path, loader, epochs, least):
    flags = "--loader", loader, "--size", 64, "--epochs", epochs
    said = run("detect.py", generate("boxes", tmp_path, 100), *flags)
    assert float(re.findall(r"is ([\d.]+)", said)[-1]) > least


def mask_precision(folder, count, *flags):
    """Train instances.py on so many drawn photos, and return the score of its masks."""
    train = generate("instances", folder, count)
    said = run("instances.py", train, train.with_name("val.json"), *flags)
    return float(re.search(r"mask mAP is ([\d.]+)", said)[1])


def test_instances_learns_masks(tmp_path):
    assert mask_precision(tmp_path, 200, "--epochs", 10) > 0.3


def test_instances_runs_with_a_dataloader(tmp_path):
    assert 0 <= mask_precision(tmp_path, 20, "--loader", "dataloader", "--epochs", 1) <= 1
