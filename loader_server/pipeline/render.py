"""The pure function at the server's heart: store, ops, seed, epoch and positions give a batch."""

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from loader_client.ops import contract
from loader_client.protocol import hashing, limits
from loader_client.protocol.changes import Change
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_MASKS, PARTNERS, TEXT, Schema
from loader_server.codecs.table import are_bytes
from loader_server.fields.image import bands_of
from loader_server.fields.kind import Arrays, LabelKind, PixelKind
from loader_server.fields.mask import Mask
from loader_server.fields.mirror import Mirror
from loader_server.fields.objects import record_type
from loader_server.fields.table import IS_PADDING, OBJECTS, having, num_points
from loader_server.pipeline import arrangement, rules
from loader_server.pipeline.arrangement import Arrangement, Room, Size
from loader_server.pipeline.filters import Sampling
from loader_server.pipeline.objects import Scene
from loader_server.pipeline.operations.table import follow_all
from loader_server.pipeline.pixels import BlobReader, Inputs
from loader_server.pipeline.planner import Outputs, Planner
from loader_server.pipeline.program import compile_views
from loader_server.pipeline.results import ResultCache
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.view import View, joint_windows, one_size
from loader_server.pipeline.writers import ViewJob, ViewWriter
from loader_server.store.reader import StoredRows

_AUGMENTATION = 3
_TRIED = 256
Texts = dict[str, list[str]]


class PlannedBatch(NamedTuple):
    """A batch that is ready to be rendered, and whose blobs the system has begun to read.

    Rendering fills `changes` with what the client is to apply, by the number of each array.
    """

    inputs: Inputs
    texts: Texts
    views: list[View]
    arrangement: Arrangement
    changes: dict[int, list[Change]]


class Renderer:
    """Renders the batches of one `Spec`. No batch depends on an earlier one."""

    def __init__(self, reader: BlobReader, mirror: Mirror, spec: Spec) -> None:
        self.store, self.spec, store = reader.store, spec, reader.store
        fields = spec.taken(store.schema, store.description.blanks)
        self.blanks = [key for key in store.description.blanks if fields.get(key)]
        self.programs = programs = compile_views(spec.chain, fields, mirror, spec.dtype)
        self.schema = Schema([*programs[0].served, IS_PADDING])
        spec.check_fields(list(dict.fromkeys([*self.schema.names, *store.schema.names])))
        has_plugins = any(program.has_plugins for program in programs)
        # A plugin sees every field.
        self.read = read = Schema(x for x in fields if has_plugins or spec.wants(x.name))
        for program, field in itertools.product(programs, read.pictures):
            for op in contract.flatten(program.chain):
                rules.check_pixels(op, field, bands_of(field))
        if spec.dtype == "uint8":
            rules.check_levels(read)
        self._labels = list(having(fields, LabelKind))
        self._columns = {x.name for field, kind in self._labels for x in kind.columns(field)}
        # A crop around too few points takes the box, even where that is left out for its blanks.
        self._columns |= {"box"}.intersection(store.schema.names)
        self._texts = {field.name: store.layout.texts[field.name] for field in read.of_kind(TEXT)}
        self._mirror = np.array(mirror.order or range(num_points(fields)), np.int64)
        self._objects = fields.of_kind(OBJECTS.name)
        self._has_mosaic = contract.has_mosaic(spec.chain)
        # An output has at most so many boxes, and all views' records of them take so many bytes.
        self.most_boxes = sum(x.shape[0] for x in self._objects) * (1 + PARTNERS * self._has_mosaic)
        box_bytes = sum(record_type(field.shape[1]).itemsize for field in self._objects)
        self.most_box_bytes = box_bytes * self.most_boxes * len(programs)
        self.largest_scale = max([1, *(field.scale for field in read)])
        fills = [op_fills for program in programs for op_fills in program.fills.values()]
        # These masks are drawn as bytes in each batch whose stored planes are bytes too.
        self._narrow_masks = [
            field.name
            for field in (read.of_kind(Mask.name) if spec.is_narrow and not has_plugins else ())
            if all(0 <= op_fills.get(field.name, 0) <= 255 for op_fills in fills)
        ]
        pixel_fields = [field for field, _ in having(read, PixelKind)]
        may_approximate = all(program.may_approximate for program in programs)
        self._results = ResultCache(spec.cache_bytes)
        self._inputs = partial(Inputs, reader, self._results, pixel_fields, may_approximate)
        self._arrange = lru_cache(1)(partial(arrangement.arrange, spec, programs))

    def _scene(self, rows: StoredRows, with_masks: bool) -> Scene | None:
        """Return the samples' objects. With `InstanceMasks`, those without a mask are left out."""
        if not self._objects:
            return None
        stored, field = self.store.boxes(rows), self._objects[0]
        columns, owners = OBJECTS.columns(field, stored), stored.owners
        scene = Scene(OBJECTS.members(field), owners, owners, columns)
        if not (with_masks and self.programs[0].mask_stride):
            return scene
        columns[BOX_MASKS] = self.store.masks(rows)
        return scene.take(columns[BOX_MASKS].astype(bool))

    def plan(
        self,
        seed: int,
        epoch: int,
        positions: np.ndarray,
        indices: np.ndarray,
        partners: np.ndarray | None,
        is_trial: bool = False,
    ) -> tuple[list[Planner], StoredRows]:
        """Return each view's plan, and the samples' rows. A trial refuses nothing."""
        rows, others = self.store.rows(indices), None
        for key in () if is_trial else self.blanks:
            if (is_blank := self.store.is_blank(rows, key)).any():
                raise LoaderError(
                    f"{self.store.name_of(indices[is_blank.argmax()])} has a blank in "
                    f"{printable(key)}, which these ops or fields need. Leave that sample out, or "
                    "open a new dataset with them."
                )
        if self._has_mosaic:
            if partners is None:  # The next samples of the batch stand in.
                partners = np.stack([np.roll(indices, -1 - n) for n in range(PARTNERS)], axis=1)
            theirs = self.store.rows(partners.ravel())
            others = theirs.indices, _sizes(theirs), self._scene(theirs, not is_trial)
        labels = {name: rows.records["labels"][name].copy() for name in self._columns}
        scene, store, plans = self._scene(rows, not is_trial), self.store, []
        for view, program in enumerate(self.programs):
            planner = Planner(
                *(hashing.key(_AUGMENTATION, seed, epoch, view), positions, _sizes(rows), labels),
                mixed_classes=program.mixed_classes,
                final_channels=program.channels,
                name_of=None if is_trial else lambda sample: store.name_of(indices[sample]),
                mirror=self._mirror,
                scene=scene,
                partners=others,
                default=program.sampling,
                fills=program.fills,
            )
            if program.starts_stored:
                whole = rows.records["blobs"][:, 0]
                sizes = np.rint(planner.sizes * [whole["scale_x"], whole["scale_y"]])
                planner.resize(planner.everyone, sizes.clip(1), Sampling())
            follow_all(program.chain, planner, program.on_sources)
            plans.append(planner)
        return plans, rows

    def slot_bytes(self) -> int:
        """Return room for nearly every batch, by planning the largest images and some others."""
        spec, rooms, is_fixed = self.spec, [], True
        tried = min(_TRIED, max(limits.REQUEST_BYTES // self.store.layout.dtype.itemsize, 1))
        spread = np.linspace(0, len(self.store) - 1, tried).astype(np.int64)
        indices = np.append(np.repeat(self.store.description.extremes, tried // 16 or 1), spread)
        for plan in self.plan(0, 0, np.arange(len(indices)), indices, None, is_trial=True)[0]:
            ranked = np.argsort(plan.sizes.prod(axis=0))
            varies = spec.batch_size == 1 or spec.is_bucketed
            usual = plan.sizes[:, ranked[-1 if varies else len(ranked) // 2]]
            is_fixed &= bool((usual == plan.sizes.T).all()) and plan.unpadded is None
            width, height = np.minimum(usual, limits.OUTPUT_SIDE).astype(int).tolist()
            rooms.append(Room((width, height), self.most_boxes))
        if is_fixed and not spec.is_bucketed:
            least = tuple(Room(room.size) for room in rooms)
            arrangement.check_size(self._arrange(least, spec.batch_size, ()).size)
        return min(self._arrange(tuple(rooms), spec.batch_size, ()).size, limits.BATCH_BYTES)

    def prepare(
        self,
        seed: int,
        epoch: int,
        positions: np.ndarray,
        indices: np.ndarray,
        partners: np.ndarray | None = None,
    ) -> PlannedBatch:
        return self.prepare_plans(*self.plan(seed, epoch, positions, indices, partners))

    def prepare_plans(
        self, plans: list[Planner], rows: StoredRows, size: Size | None = None
    ) -> PlannedBatch:
        """Go on from `plan`. With a `size` to arrange the batch for, its samples may differ."""
        views = []
        for number, (program, plan) in enumerate(zip(self.programs, plans, strict=True), 1):
            read = partial(self._read_partners, number)
            views.append(View(program, plan, size or one_size(plan, self.largest_scale), read))
        inputs = self._inputs(rows, joint_windows(views))
        as_bytes = tuple(
            name
            for name in self._narrow_masks
            if all(are_bytes(x.blobs[name]["codec"]) for x in _all_inputs(inputs, views))
        )
        arranged = self._arrange(tuple(view.room for view in views), len(rows.indices), as_bytes)
        text_bytes = sum(np.diff(self.store.spans(rows, x)).sum() for x in self._texts.values())
        arrangement.check_size(arranged.size + text_bytes)
        texts = {
            name: [text.decode(errors="replace") for text in self.store.texts(rows, place)]
            for name, place in self._texts.items()
        }
        maskless = self.store.description.maskless if self.programs[0].mask_stride else ""
        arrangement.check_masks(arranged.arrays)
        inputs.notices += filter(None, [maskless, self._results.failure])
        return PlannedBatch(inputs, texts, views, arranged, {})

    def _read_partners(self, buffers: int, indices: np.ndarray, windows: np.ndarray) -> Inputs:
        return self._inputs(self.store.rows(indices), windows, buffers)

    def render(self, batch: PlannedBatch, out: np.ndarray, progress: np.ndarray) -> Texts:
        """Fill `out`, and return the wanted texts. `progress[0]` follows the sample in hand."""
        all_inputs, arrays = _all_inputs(batch.inputs, batch.views), batch.arrangement.arrays
        for inputs in all_inputs:
            inputs.verify()
        count, writers = len(batch.inputs.rows.indices), []
        for number, view in enumerate(batch.views):
            final = {array.key: array.within(out) for array in arrays if array.view in (number, -1)}
            work = arrangement.workspace(self.spec, view.program, view.room, count, final)
            writers.append(self.writer(batch, view, final, work, progress))
        # Several views take each sample in turn, so that it is decoded once.
        step = count if len(writers) == 1 else 1
        try:
            with self._results.reading():
                for start, writer in itertools.product(range(0, count, step), writers):
                    writer.write_pixels(range(start, start + step))
            deferred = [writer.finish() for writer in writers]
        finally:  # A changed shard may be why a decoder has failed.
            for inputs in all_inputs:
                inputs.confirm()
        for number, array in enumerate(arrays if any(deferred) else ()):
            if changes := deferred[max(array.view, 0)].get(array.key):
                batch.changes[number] = changes
        return {name: strings for name, strings in batch.texts.items() if self.spec.wants(name)}

    def writer(
        self, batch: PlannedBatch, view: View, final: Arrays, work: Arrays, progress: np.ndarray
    ) -> ViewWriter:
        """Return a view's writer, which has written the labels."""
        program, name_of = view.program, view.plan.name_of or str
        facts = view.size, program.band_terms, name_of, program.inputs, program.mask_stride
        outputs = Outputs(final, work, batch.texts, *facts)
        job = ViewJob(self.spec, view, batch.inputs, outputs, progress, self._results)
        return ViewWriter(job, self._labels)


def _sizes(rows: StoredRows) -> np.ndarray:
    return rows.records["size"].T.astype(np.float64, order="C")


def _all_inputs(inputs: Inputs, views: Sequence[View]) -> list[Inputs]:
    """Return the inputs of the samples themselves, and those of their partners in a mosaic."""
    return [inputs, *(view.composition.inputs for view in views if view.composition)]
