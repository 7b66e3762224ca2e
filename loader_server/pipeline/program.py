"""What holds for all batches of one view: worked out once, from its ops and the data."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops.contract import Stage, name_of
from loader_client.ops.converted import HandOver
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE, Schema
from loader_server.fields.mirror import Mirror
from loader_server.fields.objects import MASKS
from loader_server.fields.table import AFFINE, IMAGE_SIZE, INDEX, kind_of
from loader_server.pipeline import chance, fills, rules
from loader_server.pipeline.filters import Sampling, default_of
from loader_server.pipeline.operations.table import OUTPUTS


@dataclass(frozen=True)
class Program:
    """One view's ops, checked.

    Attributes:
        written: The batch's keys as the kinds write them.
        served: The same after the ops have changed or added some.
        fills: What stands outside a frame, for each op by its `id`.
        sampling: That of the ops which name no filter.
        on_sources: How many of its first ops can change the colours of the stored pixels.
        pads_floats: `PadToBatch` follows `Normalize`, and so pads with zeros.
        normalize: The op that gives the floats their scale.
        inputs: The scale of each picture that is augmented, by its name.
        mask_stride: That of `InstanceMasks`, or 0 without it.
        on_floats: An op acts on the floats, so they cannot be left to the client.
        may_approximate: It resamples at a random scale or angle, so a store's quick copy will do.
        starts_stored: The first frame is the stored image's, and not the original's.
    """

    chain: Sequence[ops.Op]
    written: Schema
    served: Schema
    fills: dict[int, fills.Fills]
    sampling: Sampling
    on_sources: int
    pads_floats: bool
    channels: int
    normalize: ops.Normalize
    inputs: dict[str, int]
    mask_stride: int
    on_floats: bool
    mixed_classes: int
    has_plugins: bool
    starts_stored: bool
    may_approximate: bool

    @functools.cached_property
    def level_terms(self) -> tuple[float, ...]:
        """Three factors and three offsets that take grey levels to floats."""
        return level_terms_of(self.normalize, 3)

    @functools.cached_property
    def band_terms(self) -> tuple[float, ...]:
        """The same for all the bands that `normalize` has values for."""
        return level_terms_of(self.normalize, max(_rules.count_of_values(self.normalize), 3))


def compile_views(
    chain: Sequence[ops.Op], schema: Schema, mirror: Mirror, dtype: str
) -> list[Program]:
    if len(chain) != 1 or not isinstance(chain[0], ops.Views):
        return [_compile(chain, schema, mirror, dtype)]
    views = chain[0].views
    if any(op._effect.is_mix for op in _rules.flatten(chain)):
        raise LoaderError("MixUp and CutMix cannot stand in Views, whose views share a label.")
    programs = [_compile(view, schema, mirror, dtype) for view in views]
    if len({tuple(program.served.names) for program in programs}) > 1:
        raise LoaderError(
            "Heatmaps, InstanceMasks and PadToBatch must stand in every view of Views, or in none."
        )
    return programs


def _compile(chain: Sequence[ops.Op], schema: Schema, mirror: Mirror, dtype: str) -> Program:
    flat = _rules.flatten(chain)
    _rules.check_nesting(chain)
    for op in flat:
        rules.check_data(op, schema, mirror)
    handed = next((op for op in chain if isinstance(op, HandOver)), None)
    on_floats = _rules.check_order(flat) or handed is not None and handed.as_floats
    normalize = next((op for op in chain if isinstance(op, ops.Normalize)), None)
    if dtype == "uint8" and (normalize or on_floats):
        raise LoaderError(
            "dtype=torch.uint8 cannot hold what Normalize, MixUp, CutMix or an erasing with "
            "floats gives. Leave those out, or use a float dtype."
        )
    keys = [key for each in schema for key in kind_of(each).outputs(each)]
    stride = next((op.stride for op in chain if isinstance(op, ops.InstanceMasks)), 0)
    keys = [key for key in keys if stride or key != MASKS]
    keys += [IMAGE_SIZE for op in chain if isinstance(op, ops.PadToBatch)]
    written = Schema([*keys, INDEX, AFFINE])
    mixed_classes = _mixed_classes(flat, schema)
    return Program(
        chain=chain,
        written=written,
        served=_served(written, flat, mixed_classes),
        fills=fills.of_chain(flat, schema),
        sampling=default_of(flat),
        on_sources=_on_sources(chain) if [x.kind for x in schema.pictures] == [IMAGE] else 0,
        pads_floats=_rules.pads_floats(flat),
        channels=_rules.channels_of(chain),
        normalize=normalize or ops.Normalize(0, 1),
        inputs={field.name: field.scale for field in schema.inputs},
        mask_stride=stride,
        on_floats=on_floats,
        mixed_classes=mixed_classes,
        has_plugins=any(isinstance(op, ops.Custom) for op in flat),
        starts_stored=handed is not None and all(map(_keeps_size, flat)),
        may_approximate=chance.resamples_at_random(chain),
    )


def _on_sources(chain: Sequence[ops.Op]) -> int:
    """Return how many ops stand before the first geometry, if they only mirror and change colours.

    Those changes must hold at any resolution, since a store may have a smaller copy.
    """
    for at, op in enumerate(chain):
        effects = [each._effect for each in _rules.flatten([op]) if not each._effect.is_mirror]
        if any(each.is_local or each.stage not in (Stage.COLOUR, Stage.CHOICE) for each in effects):
            return at if _rules.has_stage([op], Stage.GEOMETRY) else 0
    return 0


def _keeps_size(op: ops.Op) -> bool:
    effect = op._effect
    stays_in_frame = effect.is_mirror or effect.can_rotate and not effect.needs
    return stays_in_frame or not effect.stage & Stage.GEOMETRY


def _served(written: Schema, flat: list[ops.Op], mixed_classes: int) -> Schema:
    fields = {field.name: field for field in written}
    for op in flat:
        if output := OUTPUTS.get(type(op)):
            fields |= {field.name: field for field in output(op, fields[op._effect.needs])}
        elif op._effect.is_mix:
            label = fields[op._effect.needs]
            fields[label.name] = replace(label, dtype="float32", shape=(mixed_classes,))
    return Schema(fields.values())


def level_terms_of(op: ops.Normalize, bands: int = 3) -> tuple[float, ...]:
    mean, std = (list(itertools.islice(itertools.cycle(x), bands)) for x in (op.mean, op.std))
    factors = [op.scale / 255 / each for each in std]
    return *factors, *(0.0 - centre / each for centre, each in zip(mean, std, strict=True))


def _mixed_classes(flat: list[ops.Op], schema: Schema) -> int:
    mixes = [op for op in flat if op._effect.is_mix]
    label = schema.get(mixes[0]._effect.needs) if mixes else None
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
