"""Refuse a chain of ops that does not fit the data, or would run otherwise than it is written."""

from collections.abc import Sequence

from loader_client import ops
from loader_client.ops._base import walk
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Schema
from loader_server import plugins
from loader_server.fields.points import Points
from loader_server.fields.table import kind_of
from loader_server.pipeline.operations.patches import erases_floats
from loader_server.pipeline.operations.table import OPERATIONS, Stage
from loader_server.sources.mirror import Mirror


def name_of(op: ops.Op) -> str:
    return type(op).__name__


def check_nesting(chain: Sequence[ops.Op]) -> None:
    if any(isinstance(op, ops.Views) for op, _ in walk(chain)):
        raise LoaderError("Views must be the only op. Put the other ops into each view.")
    for op, depth in walk(chain):
        is_once = OPERATIONS[type(op)].is_once
        narrows = isinstance(op, ops.Grayscale) and op.num_output_channels == 1
        if depth > 1 and (is_once or narrows):
            raise LoaderError(
                f"{name_of(op)} must apply to every sample. Move it out of RandomApply and "
                "RandomChoice."
            )
        if is_once and sum(type(other) is type(op) for other in chain) > 1:
            raise LoaderError(f"{name_of(op)} stands twice in the ops. Keep one.")
        inner = [each for each, _ in walk([op]) if not each._branches()]
        if len({OPERATIONS[type(each)].is_mix for each in inner}) > 1:
            raise LoaderError(
                f"{name_of(op)} draws MixUp and CutMix for a whole batch, and other ops for each "
                "sample. Give each kind a choice of its own."
            )


def check_data(op: ops.Op, schema: Schema, mirror: Mirror) -> None:
    operation = OPERATIONS[type(op)]
    if operation.needs and schema.get(operation.needs) is None:
        raise LoaderError(
            f"{name_of(op)} needs {operation.needs}, and this data has only "
            f"{printable(', '.join(schema.names))}. `loader-server check --list FILE` shows how "
            "the list is read."
        )
    for points in schema.of_kind(Points.name):
        if operation.is_mirror and vars(op)["p"] and mirror.order is None:
            raise LoaderError(
                f"{name_of(op)} needs to know which of the {points.shape[0]} landmarks swap. Start "
                "the server with --landmark-scheme FILE (a pair a line) or --landmark-scheme none. "
                f"{mirror.note}".strip()
            )
    if operation.is_mix and any(kind_of(field).is_moved for field in schema[1:]):
        raise LoaderError(
            f"{name_of(op)} blends classes, and cannot blend this data's other labels."
        )
    if isinstance(op, ops.Custom) and op.name not in plugins.LOADED:
        raise LoaderError(
            f"The server has no plugin op {printable(op.name)} (it has: "
            f"{', '.join(plugins.LOADED) or 'none'}). Start it with --plugin FILE, or pass "
            'server_args=["--plugin", FILE].'
        )


def check_order(flat: Sequence[ops.Op]) -> bool:
    """True if an op needs the images as floats."""
    custom: ops.Op | None = None
    local: ops.Op | None = None
    floats: ops.Op | None = None
    is_late = on_floats = False
    for op in flat:
        operation = OPERATIONS[type(op)]
        blocker = custom or (None if operation.is_mirror else local)
        if operation.stage & Stage.GEOMETRY and blocker:
            raise LoaderError(
                f"Geometry runs first, so write {name_of(op)} before {name_of(blocker)}."
            )
        if operation.stage & Stage.COLOUR and floats:
            raise LoaderError(
                f"{name_of(op)} acts on the uint8 pixels, so write it before {name_of(floats)}."
            )
        custom = op if isinstance(op, ops.Custom) else custom
        local = op if operation.is_local else local
        if isinstance(op, ops.RandomErasing):  # It stays on the grey levels where it can.
            if erases_floats(op, is_late):
                on_floats, floats = True, floats or op
        elif operation.stage & Stage.FLOATS:
            is_late, floats = True, floats or op
            on_floats |= not isinstance(op, ops.Normalize)
    return on_floats


def check_channels(flat: Sequence[ops.Op], channels: int) -> None:
    for op in flat if channels == 1 else ():
        if any(len(vars(op)[name]) == 3 for name in OPERATIONS[type(op)].per_channel):
            raise LoaderError(
                f"{name_of(op)} has 3 values, and Grayscale leaves 1 channel. Give 1."
            )
