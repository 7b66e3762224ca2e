"""What holds for all batches of one view: worked out once, from its ops and the data."""

import itertools
from collections.abc import Sequence

from loader_client import ops
from loader_client.ops import contract
from loader_client.ops.contract import Stage, name_of
from loader_client.ops.converted import HandOver, TimmCrop, TimmResize
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE, Schema
from loader_server.fields.mirror import Mirror
from loader_server.fields.objects import MASKS
from loader_server.fields.table import AFFINE, IMAGE_SIZE, INDEX, kind_of
from loader_server.pipeline import fills, rules
from loader_server.pipeline.filters import default_of
from loader_server.pipeline.operations.labels import changed_fields

# These change the frame's size at random, so a resize after them has a random scale.
_RANDOM_FRAMES = ops.RandomIoUCrop, ops.RandomZoomOut
# Later ops join the resampling of these.
WINDOWS = ops.CropToLandmarks, ops.CropToBox, ops.AlignToLandmarks, ops.Mosaic


class Program:
    """One view's ops, checked against the data.

    Attributes:
        written: The batch's keys as the kinds write them.
        served: The same after the ops have changed or added some.
        shared: The keys that no op moves, which stand once for all views.
        on_floats: An op acts on the floats.
        pads_floats: `PadToBatch` follows `Normalize`, and so pads with zeros.
        level_terms: Three factors and three offsets that take grey levels to floats.
        band_terms: The same for all the bands that `normalize` has values for.
        inputs: The scale of each picture that is augmented, by its name.
        mask_stride: That of `InstanceMasks`, or 0 without it.
        on_sources: How many of the first ops can change the colours of the stored pixels.
        starts_stored: Python steps get the image at its stored size, and not at the original's.
        may_approximate: It resamples at a random scale or angle, so a store's quick copy will do.
    """

    def __init__(self, chain: Sequence[ops.Op], schema: Schema, mirror: Mirror, dtype: str) -> None:
        self.chain, flat = chain, contract.flatten(chain)
        contract.check_nesting(chain)
        for op in flat:
            rules.check_data(op, schema, mirror)
        handed = next((op for op in chain if isinstance(op, HandOver)), None)
        self.on_floats = contract.check_order(flat) or handed is not None and handed.as_floats
        normalize = next((op for op in chain if isinstance(op, ops.Normalize)), None)
        if dtype == "uint8" and (normalize or self.on_floats):
            raise LoaderError(
                "dtype=torch.uint8 cannot hold what Normalize, MixUp, CutMix or an erasing with "
                "floats gives. Leave those out, or use a float dtype."
            )
        self.mask_stride = next((x.stride for x in chain if isinstance(x, ops.InstanceMasks)), 0)
        self.mixed_classes = _mixed_classes(flat, schema)
        keys = [key for field in schema for key in kind_of(field).outputs(field)]
        keys = [key for key in keys if self.mask_stride or key != MASKS]
        keys += [IMAGE_SIZE for op in chain if isinstance(op, ops.PadToBatch)]
        self.written = Schema([*keys, INDEX, AFFINE])
        unmoved = (field.name for field in schema if not kind_of(field).is_moved)
        self.shared = frozenset([*unmoved, INDEX.name])
        changed = [x for op in flat for x in changed_fields(op, self.written, self.mixed_classes)]
        self.served = Schema({field.name: field for field in (*self.written, *changed)}.values())
        self.fills, self.sampling = fills.of_chain(flat, schema), default_of(flat)
        self.channels, self.pads_floats = contract.channels_of(chain), contract.pads_floats(flat)
        self.normalize = normalize = normalize or ops.Normalize(0, 1)
        self.level_terms = level_terms_of(normalize)
        self.band_terms = level_terms_of(normalize, max(contract.count_of_values(normalize), 3))
        self.inputs = {field.name: field.scale for field in schema.inputs}
        self.has_plugins = any(isinstance(op, ops.Custom) for op in flat)
        self.on_sources = _on_sources(chain) if [x.kind for x in schema.pictures] == [IMAGE] else 0
        self.starts_stored = handed is not None and all(map(_keeps_size, flat))
        self.may_approximate = bool(resamples_at_random(chain))


def compile_views(
    chain: Sequence[ops.Op], schema: Schema, mirror: Mirror, dtype: str
) -> list[Program]:
    if len(chain) != 1 or not isinstance(chain[0], ops.Views):
        return [Program(chain, schema, mirror, dtype)]
    if any(op.effect.is_mix for op in contract.flatten(chain)):
        raise LoaderError("MixUp and CutMix cannot stand in Views, whose views share a label.")
    programs = [Program(view, schema, mirror, dtype) for view in chain[0].views]
    if len({tuple(program.served.names) for program in programs}) > 1:
        raise LoaderError(
            "Heatmaps, InstanceMasks and PadToBatch must stand in every view of Views, or in none."
        )
    return programs


def _on_sources(chain: Sequence[ops.Op]) -> int:
    """Return how many ops stand before the first geometry, if they only mirror and change colours.

    Those changes must hold at any resolution, since a store may have a smaller copy.
    """
    for count, op in enumerate(chain):
        effects = [part.effect for part in contract.flatten([op]) if not part.effect.is_mirror]
        if any(x.is_local or x.stage not in (Stage.COLOUR, Stage.CHOICE) for x in effects):
            return count if contract.has_stage([op], Stage.GEOMETRY) else 0
    return 0


def _keeps_size(op: ops.Op) -> bool:
    effect = op.effect
    stays_in_frame = effect.is_mirror or effect.can_rotate and not effect.needs
    return stays_in_frame or not effect.stage & Stage.GEOMETRY


def level_terms_of(op: ops.Normalize, bands: int = 3) -> tuple[float, ...]:
    mean, std = (list(itertools.islice(itertools.cycle(x), bands)) for x in (op.mean, op.std))
    offsets = [0.0 - centre / spread for centre, spread in zip(mean, std, strict=True)]
    return *(op.scale / 255 / spread for spread in std), *offsets


def _mixed_classes(flat: list[ops.Op], schema: Schema) -> int:
    mixes = [op for op in flat if op.effect.is_mix]
    label = schema.get(mixes[0].effect.needs) if mixes else None
    if label is None:
        return 0
    lowest, stop = label.span
    counts: set[int] = {count for op in mixes if (count := vars(op)["num_classes"])} or {stop}
    if len(counts) > 1 or min(counts) < stop or lowest < 0:
        raise LoaderError(
            f"{name_of(mixes[0])} needs one num_classes and classes from 0 up to it. The "
            f"data's run from {lowest} to {stop - 1}."
            + (" If only other splits have -1, give this one alone." if lowest < 0 else "")
        )
    return min(counts)


def _drawn_ranges(op: ops.Op) -> list[Sequence[float] | None]:
    """Return the ranges that an op draws its scale and angle from, if it resamples."""
    match op:
        case ops.RandomResizedCrop() | TimmCrop():
            return [op.scale, op.ratio]
        case ops.RandomAffine():
            return [op.degrees, op.scale, (op.shear or ())[:2], (op.shear or ())[2:]]
        case ops.RandomResize():
            return [(op.min_size, op.max_size - 1)]
        case ops.RandomRotation(degrees=x) | ops.ScaleJitter(scale_range=x):
            return [x]
        case ops.RandomShortestSize():
            return [op.min_size]
    return [None] if isinstance(op, ops.Resize | ops.Letterbox | TimmResize) else []


def _is_random(op: ops.Op) -> bool:
    return any(bounds and min(bounds) < max(bounds) for bounds in _drawn_ranges(op))


def resamples_at_random(chain: Sequence[ops.Op]) -> bool | None:
    """Return whether each sample's first resampling is random, or None if some get none."""
    has_random_frame = False
    for start, op in enumerate(chain):
        if isinstance(op, WINDOWS):
            return any(map(_is_random, contract.flatten(chain[start:])))
        if _drawn_ranges(op):
            return has_random_frame or _is_random(op)
        has_random_frame |= any(isinstance(part, _RANDOM_FRAMES) for part in contract.flatten([op]))
        found = {resamples_at_random(branch) for branch in op.branches()}
        if False in found and not has_random_frame:
            return False
        if found == {True} and (not isinstance(op, ops.RandomApply) or op.p == 1):
            return True
    return None
