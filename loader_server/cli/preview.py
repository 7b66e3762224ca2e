"""`loader-server preview`: render some samples as a trainer would get them, and draw them."""

import argparse
import contextlib
import functools
import io
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, PngImagePlugin

from loader_client import ops
from loader_client.ops._base import from_plain
from loader_client.protocol import drawing
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Opened
from loader_server import plugins
from loader_server.cli.build import store_of
from loader_server.cli.flags import options_of, plugins_of, source_of, workers_of
from loader_server.messages import say
from loader_server.service.catalogue import Catalogue
from loader_server.sources import coco, read
from loader_server.sources.watch import Watch
from loader_server.store import build, pool, survey
from loader_server.store.reader import Store

_SHOWN, _BUILT = 16, 64
_SOFTWARE = "loader-server preview"


def run(flags: argparse.Namespace) -> None:
    if flags.out.exists() and not _is_ours(flags.out):
        raise LoaderError(f"{printable(flags.out)} exists and is no preview. Give another --out.")
    chain = None
    if flags.pipeline:
        written = coco.read_json(flags.pipeline)
        try:
            chain = from_plain(written)
        except LoaderError as error:
            raise LoaderError(f"{printable(flags.pipeline)}: {error}") from None
    found = plugins_of(flags)
    for plugin in found:
        plugins.load(plugin)
    with _some_samples(flags) as store:
        catalogue = Catalogue(store, None if flags.list else flags.landmark_scheme, found)
        cells = _cells(catalogue, _showing_subject(store) if chain is None else chain)
    marks = PngImagePlugin.PngInfo()
    marks.add_text("Software", _SOFTWARE)
    try:
        drawing.arrange(cells).save(flags.out, "PNG", pnginfo=marks)
    except OSError as error:
        raise LoaderError(f"{printable(flags.out)} cannot be written: {error.strerror}.") from None
    say(f"Wrote {printable(flags.out)}.")


def _is_ours(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return image.info.get("Software") == _SOFTWARE
    except (OSError, Image.DecompressionBombError):
        return file.is_file() and not file.stat().st_size


@contextlib.contextmanager
def _some_samples(flags: argparse.Namespace) -> Iterator[Store]:
    """The store, or a small one from all over the list."""
    if flags.store:
        with store_of(flags) as store:
            yield store
        return
    table = read.read_source(source_of(flags), Watch())
    some = table.select(survey.spread(len(table), _BUILT))
    some.problems = some.problems if flags.strict else []
    encoder = functools.partial(pool.encode_locally, workers_of(flags))
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()):
            store = build.build(
                some, Watch(), options_of(flags), Path(folder), encoder, strict=flags.strict
            )
        with store:
            for note in store.header["notes"]:
                say(note)
            yield store


def _showing_subject(store: Store) -> Sequence[ops.Op]:
    if "landmarks" in store.arrays:
        return [ops.CropToLandmarks(256, scale=1.8)]
    return [
        ops.CropToBox(256, scale=1.8) if "box" in store.arrays else ops.Resize(None, max_size=256)
    ]


def _cells(catalogue: Catalogue, chain: Sequence[ops.Op]) -> list[Image.Image]:
    from loader_server.pipeline.outputs import Spec
    from loader_server.pipeline.pixels import Pixels
    from loader_server.pipeline.render import Renderer

    store = catalogue.store
    pixels = Pixels(store, np.zeros(len(store.blobs), np.uint8))
    renderer = Renderer(pixels, catalogue.mirror, Spec(chain, _SHOWN))
    affines = [program.affine for program in renderer.programs]
    stream = dict.fromkeys(("version", "workers", "window", "slots", "slot_bytes"), 1)
    greeting = catalogue.greeting | stream | {"affines": affines, "shared": False}
    traits = drawing.traits_of(chain, msgspec.convert(greeting, Opened))
    chosen = np.array(survey.spread(len(store), _SHOWN), np.int64)
    # One at a time, they may differ in size. Only mixing needs them together.
    mixes = renderer.programs[0].mixed_classes
    cells = []
    for indices in [chosen] if mixes else np.split(chosen, len(chosen)):
        batch = renderer.prepare(0, 0, indices, indices)
        out = np.zeros(batch.size, np.uint8)
        renderer.render(batch, out, np.zeros(1, np.int64))
        for at, index in enumerate(indices.tolist()):
            for view, own in enumerate(traits):
                arrays = [array for array in batch.arrays if array.view in (view, -1)]
                sample = {array.key: array.within(out)[at] for array in arrays}
                del sample["index"]
                cells.append(drawing.cell(sample, own, Path(store.name_of(index)).name))
    return cells
