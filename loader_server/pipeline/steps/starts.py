"""Draw the native start of a chain with Python steps. Its samples need not have one size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import DTYPES, TEXT
from loader_server.codecs.codec import Buffer
from loader_server.fields.image import MIXED, NARROW, WIDE
from loader_server.fields.kind import Arrays
from loader_server.pipeline.arrangement import Size, pixel_type, shape_of
from loader_server.pipeline.images import UNWATCHED, ImageWriter
from loader_server.pipeline.pixels import Inputs, as_source
from loader_server.pipeline.plan import Outputs, Plan
from loader_server.pipeline.render import Batch, Renderer, joint_windows
from loader_server.pipeline.steps.sample import Turn
from loader_server.pipeline.view import View, ViewWriter, write_plane
from loader_server.store.reader import StoredRows

# A batch of more is drawn one sample at a time.
_MOST_PIXELS = 1 << 24
_ROOM = Buffer()


class Started(NamedTuple):
    """One view of one sample. Its arrays last until the next sample is asked for.

    `tops` has, for each deep picture of unsigned files, the number that stands for 1.
    """

    values: dict[str, Any]
    size: Size
    tops: dict[str, float]


class Starts(Renderer):
    def each(
        self, turn: Turn, indices: np.ndarray, progress: np.ndarray
    ) -> Iterator[list[Started]]:
        """Each sample's views."""
        plans, rows, labels = self._plans(
            turn.seed, turn.epoch, turn.positions, indices, turn.partners
        )
        sizes, first = np.array([plan.sizes for plan in plans]), plans[0]
        is_small = sizes.prod(axis=1).sum() <= _MOST_PIXELS or first.unpadded is not None
        if (sizes == sizes[..., :1]).all() and is_small:
            yield from self._together(self.prepare_plans(plans, rows, labels), turn, progress)
            return
        is_plain = not (first.canvas_steps or first.float_steps) and first.layers is None
        is_plain &= not (self._of_bands or first.routes)
        if len(plans) == 1 and is_plain and sizes.max() * self._largest_scale <= limits.OUTPUT_SIDE:
            yield from self._ragged(first, rows, labels, turn, progress)
            return
        partners = [None] * len(indices) if turn.partners is None else turn.partners[:, None]
        each = zip(turn.positions[:, None], indices[:, None], partners, strict=True)
        for place, batch in enumerate([self.prepare(turn.seed, turn.epoch, *one) for one in each]):
            progress[0] = place
            yield from self._together(batch, turn, progress.copy())

    def _together(self, batch: Batch, turn: Turn, progress: np.ndarray) -> Iterator[list[Started]]:
        room = _ROOM.get(batch.arrangement.size + 64)
        out = room[-room.ctypes.data % 64 :]
        texts = self.render(batch, out, progress)
        turn.notices += batch.inputs.notices
        views = [
            {
                each.key: each.within(out)
                for each in batch.arrangement.arrays
                if each.view in (-1, number)
            }
            for number in range(len(batch.views))
        ]
        unsigned = [x for x in self._of_bands if x.reading in (NARROW, WIDE, MIXED)]
        for at in range(len(batch.inputs.rows.indices)):
            strings = {key: each[at] for key, each in texts.items()}
            tops = {x.name: self.pixels.top_of(batch.inputs, x, at) for x in unsigned}
            yield [
                Started({key: x[at, ...] for key, x in arrays.items()} | strings, view.size, tops)
                for arrays, view in zip(views, batch.views, strict=True)
            ]

    def _ragged(
        self, plan: Plan, rows: StoredRows, labels: Arrays, turn: Turn, progress: np.ndarray
    ) -> Iterator[list[Started]]:
        """One view without steps: planned once, where a batch for each sample would be slow."""
        (program,), count, name_of = self.programs, len(rows.indices), self._namer(rows)
        view = self._view(program, plan, (0, 0), name_of)
        windows = joint_windows([view])
        inputs = self.pixels.choose(rows, windows, self._pixel_fields, self._may_approximate)
        self.pixels.verify(inputs)
        turn.notices += inputs.notices
        small = [field for field in program.written if not field.scale and field.kind != TEXT]
        shapes = {each: shape_of(each, self.spec, program, *view.room) for each in small}
        work = {each.name: np.empty((count, *shapes[each]), DTYPES[each.dtype]) for each in small}
        texts = self._texts_of(rows)
        outputs = Outputs(
            work, work, texts, view.size, program.level_terms, name_of, program.inputs
        )
        ViewWriter(self.spec, view, [], outputs).write_labels(self._labels, labels)
        wanted = [field for field in program.written if self.spec.wants(field.name)]
        writers = [
            ImageWriter(
                field, self.spec, program, plan, np.zeros(count, np.int64), np.dtype(np.uint8)
            )
            for field in self._images
        ]
        for at, (width, height) in enumerate(plan.sizes.T.astype(int).tolist()):
            progress[0], size = at, (width, height)
            own: dict[str, Any] = {key: strings[at] for key, strings in texts.items()}
            own |= {key: array[at, ...] for key, array in work.items()}
            for writer in writers:
                own[writer.field.name] = self._image(writer, view, inputs, at, size)
            for field, kind in self._planes:
                own[field.name] = np.empty(shape_of(field, self.spec, program, size), field.dtype)
                plane = self.pixels.decode(inputs, field, at).pixels
                write_plane(view, field, kind, plane, at, own[field.name])
            self.pixels.confirm(inputs, slice(at, at + 1))
            yield [Started({field.name: own[field.name] for field in wanted}, size, {})]

    def _image(
        self, writer: ImageWriter, view: View, inputs: Inputs, at: int, size: Size
    ) -> np.ndarray:
        program, field = view.program, writer.field
        shape, dtype = shape_of(field, self.spec, program, size), pixel_type(self.spec, program)
        sources = self.pixels.sources(inputs.blobs[field.name], field)
        if not sources["address"][at]:
            decoded = self.pixels.decode(inputs, field, at)
            # With no op but the hand-over, a whole decoded file is the result.
            is_whole = decoded.pixels.shape == shape and decoded.placement == (1, 1, 0, 0)
            if (
                is_whole
                and len(program.chain) == 1
                and dtype == "uint8"
                and self.spec.channels_last
            ):
                return decoded.pixels
            sources[at] = as_source(decoded)
        out = np.empty(shape, dtype)
        writer.targets["address"][at] = out.ctypes.data
        writer.draw(sources, at, at + 1, UNWATCHED)
        return out
