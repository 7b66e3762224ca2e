"""What a trainer sees: whether it learns the same, and how long it waits."""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import Subset

from benchmarks import baselines, inputs
from examples import generate, landmarks
from loader_client import ZmqDataset


class GreyFaces(baselines.PlainFaces):
    """The landmark example's batches, from the plain `DataLoader`."""

    side = landmarks.SIDE

    def __getitem__(self, index: int) -> dict:
        image, points = self.warped(index)
        grey = (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[None] / np.float32(255) - 0.5) / 0.25
        return {
            "image": grey,
            "landmarks": (points + 0.5) / self.side,
            "labelled": np.ones(len(points), bool),
        }


def learning(data: inputs.Inputs) -> list[tuple]:
    """The first 384 samples of the list are the originals: 320 to train on, and 64 to score."""
    file, store, rows = data.list_of("faces"), data.store("faces"), []
    plain, still = GreyFaces(file), GreyFaces(file)
    still.augments = False
    held_out = {"DataLoader": list(baselines.loader(Subset(still, range(320, 384)), 0))}
    with ZmqDataset(store, [landmarks.CROP, *landmarks.FINISH], indices=range(320, 384)) as ds:
        held_out["ours"] = list(ds)
    errors = {name: [] for name in held_out}
    for name in errors:
        seconds = []
        for seed in range(3):
            torch.manual_seed(seed)
            model = landmarks.make_model(held_out[name][0]["landmarks"].shape[1])
            began, options = time.perf_counter(), {"batch_size": 32, "shuffle": True}
            if name == "ours":
                chain = [landmarks.CROP, *landmarks.AUGMENT, *landmarks.FINISH]
                batches = ZmqDataset(store, chain, indices=range(320), seed=seed, **options)
            else:
                batches = baselines.loader(Subset(plain, range(320)), 2, **options)
            list(landmarks.train(model, batches, data.flags.epochs))
            seconds.append(time.perf_counter() - began)
            errors[name].append(landmarks.error(model, held_out[name]))
        each = ", ".join(f"{error:.2f}" for error in errors[name])
        rows.append(
            (f"{name}: held-out error, px ({each})", statistics.mean(errors[name]), "<=", None)
        )
        rows.append((f"{name}: wall time of a run, s", statistics.mean(seconds), "<=", None))
    gap = abs(statistics.mean(errors["ours"]) - statistics.mean(errors["DataLoader"]))
    spread = max(np.ptp(each) for each in errors.values())
    return [
        *rows,
        ("the gap between them, against the seeds' range, px", gap, "<=", round(spread, 2)),
    ]


def detection(data: inputs.Inputs) -> list[tuple]:
    """Score `examples/detect.py` with each loader, from five seeds."""
    source = generate.generate("boxes", data.folder / "scenes", 400)
    example, found = Path(generate.__file__).with_name("detect.py"), {}
    for loader in "server", "dataloader":
        commands = (
            [sys.executable, example, source, f"--loader={loader}", f"--seed={seed}"]
            for seed in range(5)
        )
        outputs = (subprocess.check_output(command, text=True) for command in commands)
        found[loader] = [100 * float(re.findall(r"is ([\d.]+)", text)[-1]) for text in outputs]
    means = {loader: statistics.mean(maps) for loader, maps in found.items()}
    spread = max(found["dataloader"]) - min(found["dataloader"])
    rows = [
        (
            f"detect.py's mAP with the {loader}, % ({min(maps):.1f} to {max(maps):.1f})",
            means[loader],
            ">=",
            None,
        )
        for loader, maps in found.items()
    ]
    apart = abs(means["server"] - means["dataloader"])
    return [
        *rows,
        ("The two means lie apart, against the DataLoader's spread", apart, "<=", spread),
    ]


def waiting(data: inputs.Inputs) -> list[tuple]:
    rows = []
    for work, store in (
        ("faces", data.store("faces")),
        ("photos", data.store("photos", "--encoding=jpeg")),
    ):
        with ZmqDataset(store, inputs.OPS[work], shuffle=True) as ds:
            batches = inputs.forever(ds)
            step = inputs.BATCH / (0.8 * inputs.rate(batches, data.flags.seconds, 2 * len(ds)))
            time.sleep(0.5)
            waited, inside, began = ds.stats()["wait_seconds"], 0.0, time.perf_counter()
            for _ in range(max(int(2 * data.flags.seconds / step), 3 * len(ds))):
                asked = time.perf_counter()
                next(batches)
                inside += time.perf_counter() - asked
                time.sleep(step)
            elapsed, waited = time.perf_counter() - began, ds.stats()["wait_seconds"] - waited
        rows.append(
            (
                f"{work}: a {step * 1e3:.1f} ms step waits for data, %",
                100 * waited / elapsed,
                "<=",
                2,
            )
        )
        rows.append((f"{work}: ... all its time in next(), %", 100 * inside / elapsed, "<=", None))
    return rows


def main() -> None:
    torch.set_num_threads(1)
    flags = inputs.parser(__doc__)
    flags.add_argument("--epochs", type=int, default=30)
    inputs.run_parts(
        "training",
        __doc__,
        {part.__name__: part for part in (waiting, learning, detection)},
        flags,
    )


if __name__ == "__main__":
    main()
