"""`loader-server preview`: render some samples as a trainer would get them, and draw them."""

import contextlib
import dataclasses
import io
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from loader_client import ops
from loader_client.delivery import drawing
from loader_client.ops.contract import from_plain
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import PARTNERS, Schema
from loader_server import plugins
from loader_server.cli.build import store_of
from loader_server.fields.objects import Boxes
from loader_server.fields.points import Points
from loader_server.fields.table import INDEX
from loader_server.messages import say
from loader_server.pipeline.pixels import BlobReader
from loader_server.pipeline.render import Renderer
from loader_server.pipeline.spec import Spec
from loader_server.service.catalogue import Catalogue
from loader_server.service.options import DataOptions
from loader_server.sources.samples import spread
from loader_server.storage import snapshot
from loader_server.storage.texts import read_json
from loader_server.store import ensure
from loader_server.store.build import build
from loader_server.store.pool import local_builder
from loader_server.store.reader import Store

_SHOWN, _BUILT = 16, 64
_SOFTWARE = "loader-server preview"


@snapshot.taken()
def run(flags: Namespace) -> None:
    if flags.out.exists() and not _is_ours(flags.out):
        raise LoaderError(f"{printable(flags.out)} exists and is no preview. Give another --out.")
    chain = None
    if flags.pipeline:
        written = read_json(flags.pipeline)
        try:
            chain = from_plain(written)
        except LoaderError as error:
            raise LoaderError(f"{printable(flags.pipeline)}: {error}") from None
    found = plugins.find_all(flags.plugin)
    for plugin in found:
        plugins.load(plugin)
    with _some_samples(flags.data) as store:
        catalogue = Catalogue(store, flags.data.scheme_override, found)
        cells = _cells(catalogue, _showing_subject(store.schema) if chain is None else chain)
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
def _some_samples(data: DataOptions) -> Iterator[Store]:
    """Give the store, or a small one from all over the list, or from the start of its shards."""
    if data.store or not data.source:
        with store_of(data) as store:
            yield store
        return
    ensure.require_lists(data.source)
    source = ensure.open_source(data.source, data.options)
    rows = np.flatnonzero(source.samples.is_usable | data.strict)
    some = dataclasses.replace(source.samples.select(spread(rows, _BUILT)), problems=[])
    source = dataclasses.replace(source, samples=some, start=None)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()), local_builder(data.worker_count) as builder:
            store, _ = build(source, data.options, Path(folder), builder, data.strict)
        with store:
            yield store


def _showing_subject(schema: Schema) -> Sequence[ops.Op]:
    side = max(256 // max(field.scale for field in schema), 32)
    if schema.of_kind(Points.name):
        return [ops.CropToLandmarks(side, scale=1.8)]
    if schema.of_kind(Boxes.name):
        return [ops.CropToBox(side, scale=1.8)]
    masks = [ops.InstanceMasks()] if any(field.has_masks for field in schema) else []
    return [ops.Resize(None, max_size=side), *masks]


def _cells(catalogue: Catalogue, chain: Sequence[ops.Op]) -> list[Image.Image]:
    store, mirror = catalogue.store, catalogue.mirror
    renderer = Renderer(BlobReader(store), mirror, Spec(chain, _SHOWN))
    # A sample's number in a small store would mislead.
    schema = Schema(field for field in renderer.schema if field != INDEX)
    common = drawing.Traits(schema, mirror=tuple(mirror.order or ()), left=catalogue.facts.left)
    traits = drawing.for_views(common, chain, [view.level_terms for view in renderer.programs])
    is_blank = np.any([np.zeros(len(store), bool), *map(store.blanks_in, renderer.blanks)], axis=0)
    if not len(filled := np.flatnonzero(~is_blank)):
        note = store.description.blanks[renderer.blanks[0]]
        raise LoaderError(f"Each sample has a blank, as at {note} Pass --column NAME=skip for it.")
    if is_blank.any():
        say(f"Samples with a blank in {printable(' or '.join(renderer.blanks))} are not shown.")
    chosen = spread(filled, _SHOWN)
    # One at a time, they may differ in size. Only mixing needs them together.
    mixes = renderer.programs[0].mixed_classes
    cells, generator = [], np.random.default_rng(0)
    for indices in [chosen] if mixes else np.split(chosen, len(chosen)):
        partners = generator.choice(filled, (len(indices), PARTNERS))
        batch = renderer.prepare(0, 0, indices, indices, partners)
        out = np.zeros(batch.arrangement.size, np.uint8)
        texts = renderer.render(batch, out, np.zeros(1, np.int64))
        for place, index in enumerate(indices.tolist()):
            for view, of_view in enumerate(traits):
                arrays = (array for array in batch.arrangement.arrays if array.view in (view, -1))
                sample = {array.key: array.values(out)[place] for array in arrays}
                sample |= {name: np.asarray(strings[place]) for name, strings in texts.items()}
                cells.append(drawing.cell(sample, of_view, Path(store.name_of(index)).name))
    return cells
