"""What holds for all batches of one view: worked out once, from its ops and the data."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loader_client import ops
from loader_client.ops._arguments import FILL_KEYS
from loader_client.ops._base import walk
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE, Field, Schema
from loader_server.fields.kind import PixelKind
from loader_server.fields.table import AFFINE, INDEX, having, kind_of
from loader_server.pipeline import rules
from loader_server.pipeline.filters import Sampling, sampling_of
from loader_server.pipeline.operations.table import OPERATIONS
from loader_server.sources.mirror import Mirror


@dataclass(frozen=True)
class Program:
    """One view's ops, checked.

    Attributes:
        written: The batch's keys as the kinds write them.
        served: The same after the ops have changed or added some.
        fills: What stands outside the image, for each pixel field. A colour is packed as RGBX.
        level_terms: Three factors and three offsets that take grey levels to floats.
        on_floats: An op acts on the floats, so they cannot be left to the client.
    """

    chain: Sequence[ops.Op]
    written: Schema
    served: Schema
    fills: dict[str, int]
    sampling: Sampling
    channels: int
    level_terms: tuple[float, ...]
    on_floats: bool
    mixed_classes: int
    has_plugins: bool


def compile_views(
    chain: Sequence[ops.Op], schema: Schema, mirror: Mirror, dtype: str
) -> list[Program]:
    if len(chain) != 1 or not isinstance(chain[0], ops.Views):
        return [_compile(chain, schema, mirror, dtype)]
    views = chain[0].views
    if any(type(op) in OPERATIONS and OPERATIONS[type(op)].is_mix for op, _ in walk(chain)):
        raise LoaderError("MixUp and CutMix cannot stand in Views, whose views share a label.")
    programs = [_compile(view, schema, mirror, dtype) for view in views]
    if len({tuple(program.served.names) for program in programs}) > 1:
        raise LoaderError("Heatmaps must stand in every view of Views, or in none.")
    return programs


def _compile(chain: Sequence[ops.Op], schema: Schema, mirror: Mirror, dtype: str) -> Program:
    flat = [op for op, _ in walk(chain)]
    rules.check_nesting(chain)
    for op in flat:
        rules.check_data(op, schema, mirror)
    on_floats = rules.check_order(flat)
    greys = [op.num_output_channels for op in chain if isinstance(op, ops.Grayscale)]
    channels = greys[-1] if greys else 3
    normalize = next((op for op in chain if isinstance(op, ops.Normalize)), None)
    if dtype == "uint8" and (normalize or on_floats):
        raise LoaderError(
            "dtype=torch.uint8 cannot hold what Normalize, MixUp, CutMix or an erasing with "
            "floats gives. Leave those out, or use a float dtype."
        )
    rules.check_channels(flat, channels)
    written = Schema(
        [*(key for each in schema for key in kind_of(each).outputs(each)), INDEX, AFFINE]
    )
    mixed_classes = _mixed_classes(flat, schema)
    return Program(
        chain=chain,
        written=written,
        served=_served(written, flat, mixed_classes),
        fills={field.name: _fill(flat, field) for field, _ in having(schema, PixelKind)},
        sampling=sampling_of(flat),
        channels=channels,
        level_terms=_level_terms(normalize or ops.Normalize(0, 1)),
        on_floats=on_floats,
        mixed_classes=mixed_classes,
        has_plugins=any(isinstance(op, ops.Custom) for op in flat),
    )


def _served(written: Schema, flat: list[ops.Op], mixed_classes: int) -> Schema:
    fields = {field.name: field for field in written}
    for op in flat:
        operation = OPERATIONS[type(op)]
        if operation.output:
            field = operation.output(op, fields[operation.needs])
            fields[field.name] = field
        elif operation.is_mix:
            label = fields[operation.needs]
            fields[label.name] = replace(label, dtype="float32", shape=(mixed_classes,))
    return Schema(fields.values())


def _level_terms(op: ops.Normalize) -> tuple[float, ...]:
    mean, std = (values * (3 // len(values)) for values in (op.mean, op.std))
    factors = [op.scale / 255 / each for each in std]
    return *factors, *(0.0 - centre / each for centre, each in zip(mean, std, strict=True))


def _fill(flat: list[ops.Op], field: Field) -> int:
    """The one value that stands outside the image. It is 0 for a field that `fill` cannot name."""
    chosen: dict[int | tuple[int, ...], str] = {}
    is_image = field.kind == IMAGE
    for op in flat if field.name in FILL_KEYS else ():
        fill = getattr(op, "fill", None)
        pads = not isinstance(op, ops.RandomCrop) or op.padding or op.pad_if_needed
        if not pads or getattr(op, "padding_mode", "constant") != "constant":
            continue
        if isinstance(fill, dict):
            fill = fill.get(field.name, fill.get("image") if is_image else None)
        if isinstance(fill, int):
            chosen.setdefault((fill,) * 3 if is_image else fill, rules.name_of(op))
        elif fill is not None and is_image:
            chosen.setdefault(fill, rules.name_of(op))
    if len(chosen) > 1:
        found = " and ".join(f"{name} with {fill}" for fill, name in chosen.items())
        raise LoaderError(
            f"The {field.name} is sampled once, so it has one fill, but these conflict: {found}. "
            "Give them the same fill."
        )
    value = next(iter(chosen), 0)
    return value if isinstance(value, int) else value[0] | value[1] << 8 | value[2] << 16


def _mixed_classes(flat: list[ops.Op], schema: Schema) -> int:
    mixes = [op for op in flat if OPERATIONS[type(op)].is_mix]
    label = schema.get(OPERATIONS[type(mixes[0])].needs) if mixes else None
    if label is None:
        return 0
    lowest, stop = label.span
    counts: set[int] = {count for op in mixes if (count := vars(op)["num_classes"])} or {stop}
    if len(counts) > 1 or min(counts) < stop or lowest < 0:
        raise LoaderError(
            f"{rules.name_of(mixes[0])} needs one num_classes and classes from 0 up to it. The "
            f"data's run from {lowest} to {stop - 1}."
        )
    return min(counts)
