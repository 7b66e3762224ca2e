"""Refuse an op that does not fit the data. `ops._rules` has the rules that hold for any data."""

from loader_client import ops
from loader_client.ops._base import name_of
from loader_client.ops._effects import Stage
from loader_client.ops._python import HandOver, PythonStep
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, Schema
from loader_server import plugins
from loader_server.fields.mirror import Mirror
from loader_server.fields.points import Points
from loader_server.fields.table import kind_of, num_points
from loader_server.pipeline.operations.geometry import template_of


def refusal_of(step: PythonStep) -> LoaderError:
    return LoaderError(
        f"{step.name} is a Python step, and only a server that a dataset started runs those, for "
        "the clients on its private socket. Give ZmqDataset the data's path, with server_args "
        "unlike those of a server that was started by hand. Or put the step into a --plugin, and "
        "use ops.Custom."
    )


def check_data(op: ops.Op, schema: Schema, mirror: Mirror) -> None:
    effect = op._effect
    if effect.stage is Stage.PYTHON and not isinstance(op, HandOver):
        raise LoaderError(f"{name_of(op)} can only come from a ZmqDataset's own transform.")
    has_stand_in = effect.needs == BOXES and schema.get("box")
    if effect.needs and schema.get(effect.needs) is None and not has_stand_in:
        raise LoaderError(
            f"{name_of(op)} needs {effect.needs}, and this data has only "
            f"{printable(', '.join(schema.names))}. `loader-server check --list FILE` shows how "
            "the list is read."
        )
    if effect.is_mirror and vars(op)["p"] and mirror.order is None and num_points(schema):
        raise LoaderError(
            f"{name_of(op)} needs to know which of the {num_points(schema)} landmarks swap. Start "
            "the server with --landmark-scheme FILE (a pair a line) or --landmark-scheme none. "
            f"{mirror.note}".strip()
        )
    for points in schema.of_kind(Points.name):
        if isinstance(op, ops.AlignToLandmarks) and len(template_of(op)) != points.shape[0]:
            raise LoaderError(
                f"AlignToLandmarks has a template of {len(template_of(op))} points, and the data "
                f"has {points.shape[0]} landmarks. Give an (x, y) for each of them."
            )
    if effect.is_mix and any(kind_of(field).is_moved for field in schema[1:]):
        raise LoaderError(
            f"{name_of(op)} blends classes, and cannot blend this data's other labels. "
            "Leave those out of the store, as with --column NAME=skip."
        )
    if isinstance(op, ops.Custom) and op.name not in plugins.LOADED:
        raise LoaderError(
            f"The server has no plugin op {printable(op.name)} (it has: "
            f"{', '.join(plugins.LOADED) or 'none'}). Start it with --plugin FILE, or pass "
            'server_args=["--plugin", FILE].'
        )
