"""Refuse an op that does not fit the data. `ops.contract` has the rules that hold for any data."""

from loader_client import ops
from loader_client.ops.contract import Stage, count_of_values, name_of
from loader_client.ops.converted import HandOver, PythonStep
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import AS_RGB, BANDS, BOXES, NARROW, UNBOUNDED, Field, Schema
from loader_server import plugins
from loader_server.fields.mirror import Mirror
from loader_server.fields.points import Points
from loader_server.fields.table import ROLES, kind_of, num_points
from loader_server.pipeline.operations.geometry import template_of

# The first of these colour ops work on any bands, the next on any three, and the last on 8 bits.
_FOR_ANY = (ops.GaussianBlur, ops.Custom)
_CONVERSIONS = (ops.Grayscale, ops.ToBGR, ops.RandomGrayscale)
_ON_LEVELS = (ops.RandomPosterize, ops.RandomEqualize)


def refusal_of(step: PythonStep) -> LoaderError:
    return LoaderError(
        f"{step.name} is a Python step, and only a server that a dataset started runs those, for "
        "the clients on its private socket. Give ZmqDataset the data's path, with server_args "
        "unlike those of a server that was started by hand. Or put the step into a --plugin, and "
        "use ops.Custom."
    )


def check_pixels(op: ops.Op, field: Field, bands: int) -> None:
    """Refuse an op that has no meaning for a picture, which has so many bands where it stands."""
    name, key = name_of(op), printable(field.name, 60)
    if field.is_target and not isinstance(op, (ops.Normalize, *_CONVERSIONS[:2])):
        return
    if (count := count_of_values(op)) not in (1, bands):
        raise LoaderError(
            f"{name} has {count} values, and {key} has {bands} bands. Give one, or one for each."
        )
    is_wide = field.kind == BANDS and field.reading != NARROW
    if is_wide and op.quirk == "unscaled" and not isinstance(op, ops.Normalize):
        cure = "Wrap it as ops.Python(transform)."
        raise LoaderError(f"{name} counts in the numbers of {key}, not in grey levels. {cure}")
    if field.kind != BANDS or not op.effect.stage & Stage.COLOUR or isinstance(op, _FOR_ANY):
        return
    if bands != 3:
        why = f"needs red, green and blue, and {key} has {bands} bands"
    elif isinstance(op, _ON_LEVELS) or op.effect.stage & Stage.GEOMETRY:
        why = f"works on 256 levels, and {key} has more than 8 bits"
    elif field.reading == UNBOUNDED and not isinstance(op, _CONVERSIONS):
        why = f"needs values from 0 to 1, and those of {key} lie outside"
    else:
        return
    cure = "" if field.reading == UNBOUNDED else f" Or pass {AS_RGB} to read all as 8-bit RGB."
    raise LoaderError(f"{name} {why}. Leave it out.{cure}")


def check_levels(schema: Schema) -> None:
    """Refuse to serve deep pictures as uint8."""
    for field in schema.of_kind(BANDS):
        raise LoaderError(
            f"The batches would be uint8, which cannot hold the bands or the bits of "
            f"{printable(field.name, 60)}. They are so under that dtype, and after a recipe that "
            f"makes no floats. Pass dtype=torch.float32, or {AS_RGB} to read all as 8-bit RGB."
        )


def check_data(op: ops.Op, schema: Schema, mirror: Mirror) -> None:
    effect = op.effect
    if effect.stage is Stage.PYTHON and not isinstance(op, HandOver):
        raise LoaderError(f"{name_of(op)} can only come from a ZmqDataset's own transform.")
    has_stand_in = effect.needs == BOXES and schema.get("box")
    needed = schema.get(effect.needs)
    is_other = needed is None or needed.kind != ROLES[effect.needs].kind.name
    if effect.needs and is_other and not has_stand_in:
        raise LoaderError(
            f"{name_of(op)} needs {effect.needs}, and this data has only "
            f"{printable(', '.join(schema.names))}. `loader-server check --list FILE` shows how "
            "the list is read."
        )
    if isinstance(op, ops.InstanceMasks) and not any(field.has_masks for field in schema):
        raise LoaderError(
            "InstanceMasks needs a mask for each box, and none were read. They come from "
            "COCO's segmentation, YOLO's or CVAT's polygons, and build_store's box_masks. Where "
            "each object is a sample of its own, pass --per-image. Build an older store again."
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
    moved = [x.name for x in schema if kind_of(x).is_moved and x not in schema.inputs]
    if effect.is_mix and moved:
        raise LoaderError(
            f"{name_of(op)} blends classes, and cannot blend this data's other labels: "
            f"{printable(', '.join(moved))}. Leave those out of the store, as with "
            "--column NAME=skip."
        )
    if isinstance(op, ops.Custom) and op.name not in plugins.LOADED:
        raise LoaderError(
            f"The server has no plugin op {printable(op.name)} (it has: "
            f"{', '.join(plugins.LOADED) or 'none'}). Start it with --plugin FILE, or pass "
            'server_args=["--plugin", FILE].'
        )
