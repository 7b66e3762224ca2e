"""The pure function at the server's heart: store, ops, seed, epoch and positions give a batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.ops import _rules
from loader_client.protocol import hashing, limits
from loader_client.protocol.changes import Change
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BANDS, BOX_MASKS, IMAGE, PARTNERS, TEXT, Field, Schema
from loader_server.codecs import planes
from loader_server.codecs.codec import Decoded
from loader_server.fields.image import Raster, bands_of
from loader_server.fields.kind import Arrays, LabelKind, PixelKind, PlaneKind
from loader_server.fields.mask import Mask
from loader_server.fields.mirror import Mirror
from loader_server.fields.objects import record_type
from loader_server.fields.table import IS_PADDING, OBJECTS, having, num_points
from loader_server.kernels import frames
from loader_server.pipeline import arrangement, boxes, results, rules, workspace
from loader_server.pipeline.arrangement import Arrangement, Room, Size
from loader_server.pipeline.composition import Composition
from loader_server.pipeline.filters import Sampling
from loader_server.pipeline.images import need_whole
from loader_server.pipeline.operations.table import follow_all
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.pixels import Inputs, Pixels, as_source
from loader_server.pipeline.plan import Outputs, Plan
from loader_server.pipeline.planner import Partners, Planner
from loader_server.pipeline.program import Program, compile_views
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.view import View, ViewWriter
from loader_server.store.reader import StoredRows

_AUGMENTATION = 3
_TRIED = 256
Texts = dict[str, list[str]]


class Batch(NamedTuple):
    """A batch that is planned, and whose blobs the kernel has been told of.

    Rendering fills `changes` with what the client is to apply, by the number of each array.
    """

    inputs: Inputs
    labels: Arrays
    views: list[View]
    arrangement: Arrangement
    changes: dict[int, list[Change]]


class Renderer:
    """Renders for one `Spec`. No batch depends on an earlier one."""

    def __init__(self, pixels: Pixels, mirror: Mirror, spec: Spec) -> None:
        self.pixels, self.store, self.spec = pixels, pixels.store, spec
        fields = spec.taken(self.store.schema, self.store.description.blanks)
        self.blanks = [key for key in self.store.description.blanks if fields.get(key)]
        self.programs = compile_views(spec.chain, fields, mirror, spec.dtype)
        self.schema = Schema([*self.programs[0].served, IS_PADDING])
        spec.check_fields(list(dict.fromkeys([*self.schema.names, *self.store.schema.names])))
        self._mirror = np.array(mirror.order or range(num_points(fields)), np.int64)
        self._has_mosaic, self._objects = (
            _rules.has_mosaic(spec.chain),
            fields.of_kind(OBJECTS.name),
        )
        self._shared = arrangement.shared_keys(fields, self.programs[0])
        self._labels = list(having(fields, LabelKind))
        self._columns = [each.name for field, kind in self._labels for each in kind.columns(field)]
        # A crop around too few points takes the box, even where that is left out for its blanks.
        if self.store.schema.get("box") and not fields.get("box"):
            self._columns.append("box")
        # A plugin sees every field.
        has_plugins = any(program.has_plugins for program in self.programs)
        read = Schema(field for field in fields if has_plugins or spec.wants(field.name))
        self._pixel_fields = [field for field, _ in having(read, PixelKind)]
        self._images, self._planes = read.of_kind(IMAGE), list(having(read, PlaneKind))
        self._of_bands = read.of_kind(BANDS) + read.of_kind(Raster.name)
        self._check_pixels(read)
        self._texts = {
            field.name: self.store.layout.texts[field.name] for field in read.of_kind(TEXT)
        }
        self._may_approximate = all(program.may_approximate for program in self.programs)
        self._largest_scale = max([1, *(field.scale for field in read)])
        self._kept: results.ResultCache | None = None
        fills = [each for program in self.programs for each in program.fills.values()]
        self._narrow_masks = [
            field.name
            for field in (read.of_kind(Mask.name) if spec.is_narrow and not has_plugins else ())
            if all(0 <= each.get(field.name, 0) <= 255 for each in fills)
        ]
        self._arranged: tuple[object, Arrangement] | None = None

    def _check_pixels(self, read: Schema) -> None:
        for program, field in itertools.product(self.programs, read.pictures):
            for op in _rules.flatten(program.chain):
                rules.check_pixels(op, field, bands_of(field))
        if self.spec.dtype == "uint8":
            rules.check_levels(read)

    def _arrange(self, rooms: list[Room], count: int, as_bytes: Sequence[str] = ()) -> Arrangement:
        asked = rooms, count, as_bytes
        if self._arranged is None or self._arranged[0] != asked:
            made = arrangement.arrange(self.spec, self._shared, self.programs, *asked)
            self._arranged = asked, made
        return self._arranged[1]

    def _masks_in_bytes(self, read: list[Inputs]) -> list[str]:
        """Return the masks that can be drawn as uint8: their planes and their fills all fit."""
        return [
            name
            for name in self._narrow_masks
            if all(planes.are_bytes(inputs.blobs[name]["codec"]) for inputs in read)
        ]

    @property
    def most_boxes(self) -> int:
        """That any output can have."""
        return sum(field.shape[0] for field in self._objects) * (1 + PARTNERS * self._has_mosaic)

    @property
    def most_box_bytes(self) -> int:
        """That all views of one sample can need."""
        each = sum(record_type(field.shape[1]).itemsize for field in self._objects)
        return each * self.most_boxes * len(self.programs)

    def _scene_of(self, rows: StoredRows, is_trial: bool) -> boxes.Scene | None:
        """With `InstanceMasks`, it lacks the boxes that have no mask."""
        if not self._objects:
            return None
        stored, field = self.store.boxes(rows), self._objects[0]
        columns, owners = OBJECTS.columns(field, stored), stored.owners
        scene = boxes.Scene(OBJECTS.members(field), owners, owners, columns)
        if is_trial or not self.programs[0].mask_stride:
            return scene
        columns[BOX_MASKS] = self.store.masks(rows)
        return scene.take(columns[BOX_MASKS].astype(bool))

    def _partners_of(
        self, rows: StoredRows, asked: np.ndarray | None, is_trial: bool
    ) -> Partners | None:
        """Where nobody has chosen any, they are the next samples of the batch."""
        if not self._has_mosaic:
            return None
        if asked is None:
            asked = np.stack([np.roll(rows.indices, -1 - at) for at in range(PARTNERS)], axis=1)
        theirs = self.store.rows(asked.ravel())
        sizes = theirs.records["size"].T.astype(np.float64, order="C")
        return Partners(theirs.indices, sizes, self._scene_of(theirs, is_trial))

    def _filled_rows(self, indices: np.ndarray) -> StoredRows:
        rows = self.store.rows(indices)
        for key in self.blanks:
            if (is_blank := self.store.is_blank(rows, key)).any():
                name = self.store.name_of(indices[is_blank.argmax()])
                raise LoaderError(
                    f"{name} has a blank in {printable(key)}, which these ops or fields need. "
                    "Leave that sample out, or open a new dataset with them."
                )
        return rows

    def _namer(self, rows: StoredRows) -> Callable[[int], str]:
        return lambda sample: self.store.name_of(rows.indices[sample])

    def _labels_of(self, rows: StoredRows) -> Arrays:
        stored = rows.records["labels"]
        return {name: stored[name].copy() for name in self._columns}

    def _planners(
        self,
        seed: int,
        epoch: int,
        positions: np.ndarray,
        rows: StoredRows,
        labels: Arrays,
        is_trial: bool,
        partners: np.ndarray | None = None,
    ) -> list[Planner]:
        originals = rows.records["size"].T.astype(np.float64, order="C")
        name_of, planners = None if is_trial else self._namer(rows), []
        scene, others = self._scene_of(rows, is_trial), self._partners_of(rows, partners, is_trial)
        for view, program in enumerate(self.programs):
            key = hashing.key(_AUGMENTATION, seed, epoch, view)
            forms = program.mixed_classes, program.channels
            planner = Planner(
                key,
                positions,
                originals,
                labels,
                *forms,
                name_of,
                self._mirror,
                scene=scene,
                partners=others,
                default=program.sampling,
                fills=program.fills,
            )
            if program.starts_stored:
                _shrink_as_stored(planner, rows)
            follow_all(program.chain, planner, program.on_sources)
            planners.append(planner)
        return planners

    def slot_bytes(self) -> int:
        """Room for nearly every batch, found by planning the largest images and some others."""
        tried = min(_TRIED, max(limits.REQUEST_BYTES // self.store.layout.dtype.itemsize, 1))
        spread = np.linspace(0, len(self.store) - 1, tried).astype(np.int64)
        extremes = np.repeat(self.store.description.extremes, max(tried // 16, 1))
        rows = self.store.rows(np.concatenate([extremes, spread]))
        positions, rooms, is_fixed = np.arange(len(rows.indices)), [], True
        for plan in self._planners(0, 0, positions, rows, self._labels_of(rows), is_trial=True):
            ranked = np.argsort(plan.sizes.prod(axis=0))
            varies = self.spec.batch_size == 1 or self.spec.is_bucketed
            usual = plan.sizes[:, ranked[-1 if varies else len(ranked) // 2]]
            is_fixed &= bool((usual == plan.sizes.T).all()) and plan.unpadded is None
            width, height = np.minimum(usual, limits.OUTPUT_SIDE).astype(int).tolist()
            rooms.append(Room((width, height), self.most_boxes))
        size = self._arrange(rooms, self.spec.batch_size).size
        if is_fixed and not self.spec.is_bucketed:
            least = [room._replace(boxes=0) for room in rooms]
            arrangement.check_size(self._arrange(least, self.spec.batch_size).size)
        return min(size, limits.BATCH_BYTES)

    def prepare(
        self,
        seed: int,
        epoch: int,
        positions: np.ndarray,
        indices: np.ndarray,
        partners: np.ndarray | None = None,
    ) -> Batch:
        return self.prepare_plans(*self._plans(seed, epoch, positions, indices, partners))

    def _plans(
        self,
        seed: int,
        epoch: int,
        positions: np.ndarray,
        indices: np.ndarray,
        partners: np.ndarray | None,
    ) -> tuple[list[Plan], StoredRows, Arrays]:
        rows = self._filled_rows(indices)
        labels = self._labels_of(rows)
        planners = self._planners(seed, epoch, positions, rows, labels, False, partners)
        return [planner.finish(indices) for planner in planners], rows, labels

    def prepare_plans(self, plans: list[Plan], rows: StoredRows, labels: Arrays) -> Batch:
        """A plan for each view. `rows` and `labels` are those of the outputs' own samples."""
        count, name_of = len(rows.indices), self._namer(rows)
        views = [
            self._view(program, plan, _one_size(plan, self._largest_scale, name_of), name_of)
            for program, plan in zip(self.programs, plans, strict=True)
        ]
        windows = joint_windows(views)
        inputs = self.pixels.choose(rows, windows, self._pixel_fields, self._may_approximate)
        as_bytes = self._masks_in_bytes(_all_inputs(inputs, views))
        arranged = self._arrange([view.room for view in views], count, as_bytes)
        spans = (self.store.spans(rows, place) for place in self._texts.values())
        arrangement.check_size(arranged.size + sum(int(np.diff(each).sum()) for each in spans))
        if self.programs[0].mask_stride:
            arrangement.check_masks(arranged.arrays)
            inputs.notices.extend(filter(None, [self.store.description.maskless]))
        if self._kept and self._kept.failure:
            inputs.notices.append(self._kept.failure)
        return Batch(inputs, labels, views, arranged, {})

    def _view(
        self, program: Program, plan: Plan, size: Size, name_of: Callable[[int], str]
    ) -> View:
        for each in (plan.first, *plan.later):
            _check_reason(each, name_of)
        composition = None
        if plan.layers is not None:
            composition = Composition(
                self.pixels, plan.first, plan.layers, self._pixel_fields, self._may_approximate
            )
        placed = boxes.place(plan.scene, plan.geometry, plan.routes) if plan.scene else None
        return View(program, plan, size, composition, placed)

    def render(self, batch: Batch, out: np.ndarray, progress: np.ndarray) -> Texts:
        """Fill `out`, and return the wanted texts. `progress[0]` follows the sample in hand."""
        rows, read = batch.inputs.rows, _all_inputs(batch.inputs, batch.views)
        for inputs in read:
            self.pixels.verify(inputs)
        texts = self._texts_of(rows)
        writers = [self._writer(batch, view, out, texts) for view in range(len(batch.views))]
        try:
            if self._is_kept(batch):
                self._write_kept(batch.inputs, writers, progress)
            else:
                self._write_pixels(batch.inputs, writers, progress)
            deferred = [writer.finish() for writer in writers]
        finally:  # A changed shard may be why a decoder has failed.
            for inputs in read:
                self.pixels.confirm(inputs)
        for number, array in enumerate(batch.arrangement.arrays if any(deferred) else ()):
            if changes := deferred[max(array.view, 0)].get(array.key):
                batch.changes[number] = changes
        return {name: strings for name, strings in texts.items() if self.spec.wants(name)}

    def _texts_of(self, rows: StoredRows) -> Texts:
        return {
            name: [text.decode(errors="replace") for text in self.store.texts(rows, place)]
            for name, place in self._texts.items()
        }

    def _writer(self, batch: Batch, number: int, out: np.ndarray, texts: Texts) -> ViewWriter:
        view, rows = batch.views[number], batch.inputs.rows
        own = (array for array in batch.arrangement.arrays if array.view in (number, -1))
        final = {array.key: array.within(out) for array in own}
        work = workspace.allocate(self.spec, view.program, view.room, len(rows.indices), final)
        program = view.program
        forms = program.band_terms, self._namer(rows), program.inputs, program.mask_stride
        outputs = Outputs(final, work, texts, view.size, *forms)
        writer = ViewWriter(self.spec, view, self._images + self._of_bands, outputs, number)
        writer.write_labels(self._labels, batch.labels)
        return writer

    def _write_pixels(
        self, inputs: Inputs, writers: list[ViewWriter], progress: np.ndarray
    ) -> None:
        """Each sample is decoded once, for all views."""
        pixels, count = self.pixels, len(inputs.rows.indices)
        sources = {
            each.name: pixels.sources(inputs.blobs[each.name], each) for each in self._images
        }
        addresses = [each["address"] for each in sources.values()]
        # Samples that the kernels read in place are drawn in runs, with no Python for each.
        is_direct, start = len(writers) == 1 and writers[0].is_direct, 0
        for sample in _packed(addresses) if is_direct else range(count):
            if start < sample:
                writers[0].write_images(sources, start, sample, progress, {})
            progress[0], start = sample, sample + 1
            for field, own in zip(self._images, addresses, strict=True):
                if not own[sample]:
                    sources[field.name][sample] = as_source(pixels.decode(inputs, field, sample))
            decoded = {} if is_direct else self._write_planes(inputs, writers, sample)
            for writer in writers:
                writer.write_images(sources, sample, start, progress, decoded)
        if start < count:
            writers[0].write_images(sources, start, count, progress, {})
        for sample in range(count) if is_direct and (self._planes or self._of_bands) else ():
            progress[0] = sample
            self._write_planes(inputs, writers, sample)

    def _is_kept(self, batch: Batch) -> bool:
        if self.spec.cache_bytes == 0 or self._of_bands or not self._images:
            return False
        blobs = batch.inputs.blobs[self._images[0].name]
        return all(
            view.plan.is_fixed and results.are_worth_keeping(blobs, view.plan.first.sizes).any()
            for view in batch.views
        )

    def _write_kept(self, inputs: Inputs, writers: list[ViewWriter], progress: np.ndarray) -> None:
        def read(field: Field) -> np.ndarray:
            sources = self.pixels.sources(inputs.blobs[field.name], field)
            if not sources["address"][sample]:
                sources[sample] = as_source(self.pixels.decode(inputs, field, sample))
            self.pixels.confirm(inputs, slice(sample, sample + 1))
            return sources

        self._kept = kept = self._kept or results.ResultCache(self.spec.cache_bytes)
        with kept.reading():
            for sample in range(len(inputs.rows.indices)):
                progress[0] = sample
                self._write_planes(inputs, writers, sample)
                for writer in writers:
                    writer.write_kept(kept, inputs, sample, read)

    def _write_planes(
        self, inputs: Inputs, writers: list[ViewWriter], sample: int
    ) -> dict[str, Decoded]:
        """Write all pixels that need no canvas of levels, and return the sample's bands."""
        for field, kind in self._planes:
            plane = self.pixels.decode(inputs, field, sample).pixels
            for writer in writers:
                writer.write_plane(field, kind, plane, sample)
        decoded = {x.name: self.pixels.decode_bands(inputs, x, sample) for x in self._of_bands}
        for writer in writers if decoded else ():
            writer.write_bands(decoded, sample)
        return decoded


def _all_inputs(inputs: Inputs, views: list[View]) -> list[Inputs]:
    """Return the inputs of the samples themselves, and those of their partners in a mosaic."""
    return [inputs, *(view.composition.inputs for view in views if view.composition)]


def _shrink_as_stored(plan: Planner, rows: StoredRows) -> None:
    whole = rows.records["blobs"][:, 0]
    size = np.maximum(np.rint(plan.sizes * [whole["scale_x"], whole["scale_y"]]), 1)
    across, down = size / plan.sizes
    plan.resize((size != plan.sizes).any(axis=0), Sampling(), ~plan.everyone)
    plan.move(plan.everyone, (across, 0, 0, 0, down, 0), size)


def _packed(addresses: list[np.ndarray]) -> list[int]:
    """The samples that have an image to decode."""
    return sorted({at for each in addresses for at in (each == 0).nonzero()[0].tolist()})


def _check_reason(own: Pass, name_of: Callable[[int], str]) -> None:
    """The kernels turn a pass's numbers into addresses. NaN fails these checks too."""
    stages, pixels = np.abs(own.stages()), own.sizes[0] * own.sizes[1]
    if (
        stages.max() < 1e12
        and np.abs(own.matrices).max() < 1e12
        and pixels.max() <= limits.IMAGE_PIXELS
    ):
        return
    largest = stages.max(axis=(1, 2)) + np.abs(own.matrices).max(axis=1)
    if not (largest < 1e12).all():
        sample = name_of(int((largest < 1e12).argmin()))
        raise LoaderError(f"{sample}: the ops scale it beyond reason. Check its labels.")
    width, height = own.sizes[:, pixels.argmax()]
    raise LoaderError(
        f"{name_of(int(pixels.argmax()))}: the ops make it {width:.0f} x {height:.0f} on the way, "
        "past the limit of 200 megapixels. Shrink it earlier."
    )


def _windows(plan: Plan) -> np.ndarray:
    first = plan.first
    windows = frames.needs(first.stages(), first.sizes, first.samplings[0].support)
    samplings = first.samplings[:1] if first.is_uniform else first.samplings
    if len(samplings) > 1:
        windows[:, 6] = [each.support for each in samplings]
    # A filter that does not average reads single pixels, which no shrunk copy has.
    if any(picks := [each.filter_from == np.inf for each in samplings]):
        np.minimum(windows[:, 4:6], 1, out=windows[:, 4:6], where=np.array(picks)[:, None])
    if plan.of_sources is not None:
        is_whole = need_whole(plan.of_sources)
        windows[is_whole, :2], windows[is_whole, 2:4] = 0, plan.first.clips[is_whole, -1, 6:8]
    return windows


def joint_windows(views: list[View]) -> np.ndarray:
    """For each sample, a window that serves all views."""
    each = [_windows(view.plan) for view in views]
    if len(views) == 1:
        return each[0]
    windows, most = np.min(each, axis=0), np.max(each, axis=0)
    windows[:, 2:4] = most[:, 2:4]
    windows[:, 6] = most[:, 6] * (most[:, 4:6] / windows[:, 4:6]).max(axis=1)
    return windows


def _one_size(plan: Plan, scale: int, name_of: Callable[[int], str]) -> Size:
    width, height = plan.sizes[:, 0].tolist()
    differs = (plan.sizes[0] != width) | (plan.sizes[1] != height)
    if differs.any():
        other = int(differs.argmax())
        raise LoaderError(
            f"{name_of(other)}: the ops leave it at {plan.sizes[0, other]:.0f} x "
            f"{plan.sizes[1, other]:.0f}, and {name_of(0)} at {width:.0f} x {height:.0f}. A batch "
            "needs one size: end the geometry with CenterCrop, Resize((height, width)), "
            "Letterbox or PadToBatch, or use batch_size=1."
        )
    if max(width, height) * scale > limits.OUTPUT_SIDE:
        target = f" and its target at {scale} times that" * (scale > 1)
        raise LoaderError(
            f"{name_of(0)}: the ops leave it at {width:.0f} x {height:.0f}{target}, past the limit "
            f"of {limits.OUTPUT_SIDE} pixels for an output side. Resize it."
        )
    return int(width), int(height)
