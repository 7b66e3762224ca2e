"""Which kernels a stream will use, so that they are compiled side by side before its first batch.

One that is missing here is compiled when a sample first needs it.
"""

from collections.abc import Iterator

from loader_client import ops
from loader_client.ops.contract import Stage, flatten
from loader_server.pipeline.program import WINDOWS, Program
from loader_server.pipeline.render import Renderer
from loader_server.pipeline.steps.renderer import SteppedRenderer

_ALWAYS = (
    *("resample.draw", "frames.to_stages", "frames.needs", "crops.choose", "emit.emit_run"),
    *("frames.uniform", "frames.follow", "crops.describe", "frames.to_affine"),
)
_UPRIGHT = "taps.fill_table", "resample.filter_axes", "resample.draw_upright", "resample.draw_cut"
_COLOUR = "colour.adjust", "emit.emit", "canvases.to_source", "resample.draw_adjusted"
# These are needed by an op's class, a store's encoding, or a field's kind.
_NEEDED: dict[type | str, list[str]] = {
    ops.InstanceMasks: ["instances.draw", "instances.runs_of", "instances.bounds", "planes.locate"],
    ops.Mosaic: ["boxes.covered", "canvases.compose", "emit.emit"],
    ops.RandomIoUCrop: ["boxes.iou_windows"],
    ops.GaussianBlur: ["blur.blur"],
    "blocks": ["blocks.decode"],
    "jpeg": ["tiles.join_tiles"],
    "points": ["frames.move_landmarks", "frames.bounds"],
    **dict.fromkeys(("boxes", "objects"), ["frames.move_boxes"]),
    **dict.fromkeys(("mask", "depth"), ["planes.draw_plane", "planes.locate"]),
    **dict.fromkeys(("bands", "raster"), ["bands.draw", "bands.filter_axes"]),
}


def _of_program(program: Program) -> Iterator[str]:
    for op in flatten(program.chain):
        if Stage.COLOUR in op.effect.stage:
            yield from _COLOUR
        if op.effect.can_rotate:
            yield "rotated.draw"
        yield from _NEEDED.get(type(op), [])
    if program.on_sources:
        yield "canvases.from_source"
    first = next((op for op in program.chain if not isinstance(op, WINDOWS)), None)
    turns = first.degrees if isinstance(first, ops.RandomAffine | ops.RandomRotation) else (0, 0)
    if turns[0] == turns[1]:  # Otherwise every sample's first pass is rotated.
        yield "precise.draw" if program.sampling.arguments[0].shape[1] > 1 else "bilinear.draw"
        yield from _UPRIGHT


def kernels_of(renderer: Renderer | SteppedRenderer) -> list[str]:
    """Return the kernels' names, roughly with the slowest to compile first."""
    if isinstance(renderer, SteppedRenderer):
        return list(dict.fromkeys([*kernels_of(renderer.start), "emit.emit"]))
    names = [name for program in renderer.programs for name in _of_program(program)]
    traits = renderer.store.description.settings.encoding, *(x.kind for x in renderer.store.schema)
    names += [name for trait in traits for name in _NEEDED.get(trait, [])]
    return list(dict.fromkeys([*names, *_ALWAYS]))
