"""The pure function at the server's heart: store, ops, seed, epoch and positions give a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_client.protocol import hashing, limits, untyped
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.untyped import Array
from loader_server.kernels import frames
from loader_server.pipeline import outputs
from loader_server.pipeline.operations import table
from loader_server.pipeline.outputs import Shapes, Spec
from loader_server.pipeline.painter import Painter
from loader_server.pipeline.pixels import Pixels
from loader_server.pipeline.plan import Plan
from loader_server.pipeline.program import Data, compile_views
from loader_server.sources.mirror import Mirror
from loader_server.store import layout

_AUGMENTATION = 3
_TRIED, _PIECE = 256, 1 << 13


@dataclass(frozen=True)
class View:
    plan: Plan
    fences: np.ndarray
    stages: np.ndarray
    shapes: Shapes


@dataclass(frozen=True)
class Batch:
    """A batch that is planned, and whose blobs the kernel has been told of. `blobs` is by key."""

    indices: np.ndarray
    views: list[View]
    needs: np.ndarray
    blobs: dict[str, np.ndarray]
    arrays: list[Array]
    size: int
    notices: list[str]


class Renderer:
    """Renders for one `Spec`, and keeps nothing from one batch to the next."""

    def __init__(self, pixels: Pixels, mirror: Mirror, spec: Spec) -> None:
        self.pixels, self.store, self.spec = pixels, pixels.store, spec
        arrays = self.store.arrays
        count = arrays["labelled"].shape[1] if "labelled" in arrays else 0
        lowest = int(arrays["label"].min()) if "label" in arrays else 0
        labels = range(lowest, self.store.header["num_classes"])
        data = Data(outputs.data_keys(self.store), count, mirror, labels)
        self.programs = compile_views(spec.chain, data, spec.dtype)
        self._mirror = np.array(mirror.order or range(count), np.int64)
        self._shapes: dict[int, tuple[tuple[int, int], Shapes]] = {}
        keys = {tuple(self._shapes_of(view, (1, 1))) for view in range(len(self.programs))}
        if len(keys) > 1:
            raise LoaderError("Heatmaps must stand in every view of Views, or in none.")
        outputs.check_fields(spec, keys.pop())

    def _shapes_of(self, view: int, size: tuple[int, int]) -> Shapes:
        if view not in self._shapes or self._shapes[view][0] != size:
            shapes = outputs.sample_shapes(self.store, self.spec, self.programs[view], *size)
            self._shapes[view] = size, shapes
        return self._shapes[view][1]

    def _plans(
        self, seed: int, epoch: int, positions: np.ndarray, indices: np.ndarray, trial: bool = False
    ) -> list[Plan]:
        arrays, samples = self.store.arrays, self.store.samples.take(indices)
        labels = {key: arrays[key].take(indices, axis=0) for key in layout.LABELS if key in arrays}
        labels["index"] = indices
        originals = np.array([samples["width"], samples["height"]], np.float64)

        def name_of(sample: int) -> str:
            return self.store.name_of(indices[sample])

        plans = []
        for view, program in enumerate(self.programs):
            key = hashing.key(_AUGMENTATION, seed, epoch, view)
            plans.append(Plan(program, key, positions, originals, labels, name_of, trial))
            table.follow(program.chain, plans[-1], plans[-1].everyone)
        return plans

    def slot_bytes(self) -> int:
        """Room for nearly every batch, found by planning the largest images and some others."""
        spread = np.linspace(0, len(self.store) - 1, _TRIED).astype(np.int64)
        indices = np.concatenate([np.repeat(_extremes(self.store.samples), 16), spread])
        shapes, is_fixed = [], True
        for view, plan in enumerate(
            self._plans(0, 0, np.arange(len(indices)), indices, trial=True)
        ):
            ranked = np.argsort(plan.sizes.prod(axis=0))
            usual = plan.sizes[:, ranked[-1 if self.spec.batch_size == 1 else len(ranked) // 2]]
            is_fixed &= bool((usual == plan.sizes.T).all())
            width, height = np.minimum(usual, limits.OUTPUT_SIDE).astype(int).tolist()
            shapes.append(self._shapes_of(view, (width, height)))
        size = outputs.lay_out(self.spec, shapes, self.spec.batch_size)[1]
        if is_fixed:
            outputs.check_size(size)
        return min(size, limits.BATCH_BYTES)

    def prepare(self, seed: int, epoch: int, positions: np.ndarray, indices: np.ndarray) -> Batch:
        views, all_needs = [], []
        for number, plan in enumerate(self._plans(seed, epoch, positions, indices)):
            shapes = self._shapes_of(number, _one_size(plan))
            fences = plan.fences()
            stages = frames.to_stages(plan.matrices, fences)
            all_needs.append(frames.needs(stages, plan.sizes))
            # NaN fails this too. The kernels turn these numbers into addresses.
            if not (np.abs(stages).max() < 1e12 and np.abs(plan.matrices).max() < 1e12):
                extreme = ~(
                    np.abs(stages).max(axis=(1, 2)) + np.abs(plan.matrices).max(axis=1) < 1e12
                )
                plan.refuse(extreme, lambda _: "the ops scale it beyond reason. Check its labels.")
            views.append(View(plan, fences, stages, shapes))
        arrays, size = outputs.lay_out(self.spec, [view.shapes for view in views], len(indices))
        outputs.check_size(size)

        needs = all_needs[0]
        if len(views) > 1:
            needs = np.min(all_needs, axis=0)
            needs[:, 2:4] = np.max(all_needs, axis=0)[:, 2:4]
        samples = self.store.samples.take(indices)
        chosen, notices = self.pixels.choose(samples, needs)
        blobs = {"image": chosen, "target_image": samples["target"], "mask": samples["mask"]}
        every = self.spec.fields is None or any(each.has_plugins for each in self.programs)
        blobs = {
            key: numbers
            for key, numbers in blobs.items()
            if key in views[0].shapes and (every or key in (self.spec.fields or ()))
        }
        if blobs:
            self.pixels.announce(np.concatenate(list(blobs.values())))
        return Batch(indices, views, needs, blobs, arrays, size, notices)

    def render(self, batch: Batch, out: Any, progress: np.ndarray) -> None:
        """Fill the buffer `out`. `progress[0]` follows the place of the sample in hand."""
        for numbers in batch.blobs.values():
            self.pixels.verify(numbers, batch.indices)
        painters = []
        for number, view in enumerate(batch.views):
            own = (array for array in batch.arrays if array.view in (number, -1))
            final = {array.key: array.within(out) for array in own}
            painters.append(Painter(self.spec, view.plan, view.stages, view.shapes, final))
            painters[-1].start(view.fences, self._mirror)

        blobs, count = batch.blobs, len(batch.indices)
        sources = {
            key: self.pixels.sources(blobs[key]) for key in untyped.PIXEL_KEYS if key in blobs
        }
        is_raw = all(each["address"].all() for each in sources.values())
        at_once = is_raw and len(painters) == 1 and painters[0].is_direct
        if at_once:
            painters[0].draw(sources, 0, count, progress)
        if not at_once or "mask" in blobs:
            needs, threshold = batch.needs.tolist(), self.store.header["mask_threshold"]
            packed = {key: (each["address"] == 0).tolist() for key, each in sources.items()}
            for sample in range(count):
                progress[0] = sample
                for key, each in sources.items():
                    if packed[key][sample]:
                        each[sample] = self.pixels.load(key, blobs[key][sample], needs[sample])
                mask = self.pixels.mask(blobs["mask"][sample]) if "mask" in blobs else None
                for painter in painters:
                    if mask is not None:
                        painter.draw_mask(sample, mask, threshold)
                    if not at_once:
                        painter.draw(sources, sample, sample + 1, progress)
        for painter in painters:
            painter.finish()


def _extremes(samples: np.ndarray) -> list[int]:
    """The largest, the widest and the tallest. In pieces, so that a worker's memory stays flat."""
    best = [(0.0, 0)] * 3
    for start in range(0, len(samples), _PIECE):
        widths, heights = (
            samples[side][start : start + _PIECE] * 1.0 for side in ("width", "height")
        )
        for kind, sizes in enumerate((widths * heights, widths / heights, heights / widths)):
            best[kind] = max(best[kind], (float(sizes.max()), start + int(sizes.argmax())))
    return [index for _, index in best]


def _one_size(plan: Plan) -> tuple[int, int]:
    width, height = plan.sizes[:, 0].tolist()
    plan.refuse(
        (plan.sizes[0] != width) | (plan.sizes[1] != height),
        lambda sample: (
            f"the ops leave it at {plan.size_text(sample)}, and {plan.name_of(0)} at "
            f"{plan.size_text(0)}. A batch needs one size: end the geometry with CenterCrop, "
            "Resize((height, width)) or Letterbox, or use batch_size=1."
        ),
    )
    if max(width, height) > limits.OUTPUT_SIDE:
        raise LoaderError(
            f"{plan.name_of(0)}: the ops leave it at {plan.size_text(0)}, past the limit of "
            f"{limits.OUTPUT_SIDE} pixels for an output side. Resize it."
        )
    return int(width), int(height)
