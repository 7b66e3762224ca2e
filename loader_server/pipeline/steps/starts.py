"""Draw the native start of a chain with Python steps. Its samples need not have one size."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import BANDS, DTYPES, IMAGE, MIXED, NARROW, WIDE, Field
from loader_server.codecs.codec import Buffer
from loader_server.codecs.table import CODECS
from loader_server.fields.image import Raster
from loader_server.pipeline.arrangement import Size, shape_of, type_of, workspace
from loader_server.pipeline.render import PlannedBatch, Renderer
from loader_server.pipeline.steps.sample import Turn

# A batch of more is drawn one sample at a time.
_MOST_PIXELS = 1 << 24
_ROOM = Buffer()


class StartedView(NamedTuple):
    """One view of one sample. Its arrays last until the next sample is asked for.

    `tops` has, for each deep picture of unsigned files, the number that stands for 1.
    """

    values: dict[str, Any]
    size: Size
    tops: dict[str, float]


class Starts(Renderer):
    """A renderer that gives a batch sample by sample."""

    def samples(
        self, turn: Turn, indices: np.ndarray, progress: np.ndarray
    ) -> Iterator[list[StartedView]]:
        """Yield each sample's views."""
        planned = self.plan(turn.seed, turn.epoch, turn.positions, indices, turn.partners)
        sizes, first = np.array([plan.sizes for plan in planned[0]]), planned[0][0]
        is_small = sizes.prod(axis=1).sum() <= _MOST_PIXELS or first.unpadded is not None
        if (sizes == sizes[..., :1]).all() and is_small:
            yield from self._together(self.prepare_plans(*planned), turn, progress)
            return
        is_plain = not (first.float_steps or first.further_layers or self.programs[0].mask_stride)
        is_plain &= not any(field.kind in (BANDS, Raster.name) for field in self.read)
        is_plain &= len(self.programs) == 1 and not self.programs[0].has_plugins
        if is_plain and sizes.max() * self.largest_scale <= limits.OUTPUT_SIDE:
            yield from self._ragged(self.prepare_plans(*planned, (0, 0)), turn, progress)
            return
        partners = [None] * len(indices) if turn.partners is None else turn.partners[:, None]
        singles = zip(turn.positions[:, None], indices[:, None], partners, strict=True)
        for place, batch in enumerate([self.prepare(turn.seed, turn.epoch, *x) for x in singles]):
            progress[0] = place
            yield from self._together(batch, turn, progress.copy())

    def _together(
        self, batch: PlannedBatch, turn: Turn, progress: np.ndarray
    ) -> Iterator[list[StartedView]]:
        room, arrays = _ROOM.get(batch.arrangement.size + 64), batch.arrangement.arrays
        out = room[-room.ctypes.data % 64 :]
        texts = self.render(batch, out, progress)
        turn.notices += batch.inputs.notices
        views = [
            ({x.key: x.within(out) for x in arrays if x.view in (-1, number)}, view.size)
            for number, view in enumerate(batch.views)
        ]
        unsigned = [x for x in self.read.of_kind(BANDS) if x.reading in (NARROW, WIDE, MIXED)]
        for sample in range(len(batch.inputs.rows.indices)):
            strings = {key: column[sample] for key, column in texts.items()}
            tops = {field.name: batch.inputs.white(field, sample) for field in unsigned}
            yield [
                StartedView(
                    {key: x[sample, ...] for key, x in values.items()} | strings, size, tops
                )
                for values, size in views
            ]

    def _ragged(
        self, batch: PlannedBatch, turn: Turn, progress: np.ndarray
    ) -> Iterator[list[StartedView]]:
        """Draw one view from one plan, as a batch for each sample would be slow."""
        (view,), inputs, spec = batch.views, batch.inputs, self.spec
        inputs.verify()
        turn.notices += inputs.notices
        sizes = [(width, height) for width, height in view.plan.sizes.T.astype(int).tolist()]
        work: dict[str, Any] = workspace(spec, view.program, view.room, len(sizes), {})
        for field in inputs.fields:
            shapes = [shape_of(field, spec, view.program, size) for size in sizes]
            room = np.empty(max(map(math.prod, shapes)), DTYPES[type_of(field, spec, view.program)])
            work[field.name] = [np.ndarray(shape, room.dtype, room) for shape in shapes]
        view.is_fixed = False  # Whole images would soon fill the image cache.
        writers = self.writer(batch, view, work, work, progress).writers
        wanted = [name for name in view.program.written.names if spec.wants(name)]
        for sample, size in enumerate(sizes):
            values = {key: x[sample, ...] for key, x in work.items() if not isinstance(x, list)}
            values |= {key: column[sample] for key, column in batch.texts.items()}
            for writer in writers:
                progress[0], field = sample, writer.field
                values[field.name] = self._as_decoded(batch, field, sample, writer.out[sample])
                if values[field.name] is writer.out[sample]:
                    writer.write(range(sample, sample + 1))
            inputs.confirm(slice(sample, sample + 1))
            yield [StartedView({name: values[name] for name in wanted}, size, {})]

    def _as_decoded(
        self, batch: PlannedBatch, field: Field, sample: int, out: np.ndarray
    ) -> np.ndarray:
        """Return a whole decoded file if that is the result already, and else `out`."""
        is_bare = len(self.programs[0].chain) == 1 and self.spec.channels_last
        codec = CODECS[batch.inputs.blobs[field.name]["codec"][sample]]
        if is_bare and field.kind == IMAGE and out.itemsize == 1 and codec.decode:
            pixels, placement, _ = batch.inputs.decode(field, sample)
            return pixels if pixels.shape == out.shape and placement == (1, 1, 0, 0) else out
        return out
