"""Whole commands and first batches, each in a new process, beside a script that does the like."""

import functools
import sys
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.costs import data
from benchmarks.costs.meter import Meter, Row, command_cost, cost_of, run

_DECODE = """
import pathlib, sys
from PIL import Image
for file in sorted(pathlib.Path(sys.argv[1]).glob("*.jpg"))[: int(sys.argv[2])]:
    Image.open(file).load()
"""
_FIRST_BATCH = """
import pathlib, sys, torch
from PIL import Image, ImageOps
from torchvision import transforms as T
chain = [T.RandomResizedCrop(59), T.ToTensor()]
class Files(torch.utils.data.Dataset):
    files = sorted(pathlib.Path(sys.argv[1]).glob("*.jpg"))
    def __len__(self): return len(self.files)
    def __getitem__(self, index): return T.Compose(chain)(Image.open(self.files[index]))
import loader_client
next(iter({}))
"""
_ZMQ = "loader_client.ZmqDataset(sys.argv[2], {}, batch_size=13, server_args=['--workers=1'])"
_LOADERS = {
    "ZmqDataset": _ZMQ.format("chain"),
    "a Python step": _ZMQ.format("[chain[0], ImageOps.invert, chain[1]]"),
    "DataLoader": "loader_client.DataLoader(Files(), 13, num_workers=1)",
}
_TORCH = "torch.utils.data.DataLoader(Files(), 13, num_workers=1)"


def _script_cost(script: str, *arguments: object) -> float:
    return cost_of(lambda: run(sys.executable, "-c", script, *arguments))


def _rows(meter: Meter, size: data.Size) -> Iterator[Row]:
    store = meter.folder / f"commands-{size.name}.store"

    def source() -> tuple:
        return "--list", data.jpegs(meter.folder, size)[0].with_name("train.txt")

    def build() -> tuple:
        return "build", *source(), "--store", store, "--workers=1"

    def built() -> tuple:
        if not store.exists():
            run(*inputs.COMMAND, *build())
        return "--store", store

    def command(name: str, words, images: int) -> Row:
        """Return a row whose baseline is a script that decodes this many of the images."""

        def decoding() -> dict[str, float]:
            return {"Pillow": _script_cost(_DECODE, source()[1].parent, images)}

        return Row(f"{name}/{size.name}", lambda: command_cost(*words()), decoding, "run", True)

    yield command("build", build, size.count)
    yield command("build again", lambda: ("build", *source(), *built()), 0)
    yield command("check a list", lambda: ("check", *source()), size.count)
    yield command("check a store", lambda: ("check", *built()), size.count)
    yield command("preview", lambda: ("preview", *source(), "--out", meter.folder / "a.png"), 16)
    if size is not data.SIZES[0]:
        return
    yield command("compile again", lambda: ("compile", "--workers=1"), 0)
    yield command("version", lambda: ("--version",), 0)

    def first_batch(loader: str) -> float:
        # A server that an earlier row left would be shared, so each row has a store of its own.
        copy = meter.folder / f"first-{len(list(meter.folder.glob('first-*')))}.store"
        run("cp", "-r", built()[1], copy)
        return _script_cost(_FIRST_BATCH.format(loader), source()[1].parent, copy)

    torch_cost = functools.cache(lambda: {"torch": first_batch(_TORCH)})
    for name, loader in _LOADERS.items():
        ours = functools.partial(first_batch, loader)
        yield Row(f"first batch of {name}/{size.name}", ours, torch_cost, "run", True)


def rows(meter: Meter) -> Iterator[Row]:
    for size in data.SIZES:
        yield from _rows(meter, size)
