"""Which kernels a stream will use, so that they are compiled side by side before its first batch.

One that is missing here is compiled when a sample first needs it.
"""

from collections.abc import Iterator, Sequence

from loader_client import ops
from loader_client.ops.contract import Stage, walk
from loader_server.fields.boxes import Boxes
from loader_server.fields.image import Bands, Raster
from loader_server.fields.mask import Depth, Mask
from loader_server.fields.objects import Objects
from loader_server.fields.points import Points
from loader_server.pipeline.program import Program
from loader_server.pipeline.render import Renderer
from loader_server.pipeline.steps.renderer import SteppedRenderer

_ALWAYS = (
    *("resample.draw", "frames.to_stages", "frames.needs", "crops.choose", "emit.emit_row"),
    *("frames.uniform", "frames.follow", "crops.describe", "frames.to_affine"),
)
_BY_ENCODING = {"blocks": ["blocks.decode"], "jpeg": ["tiles.join_tiles"]}
_BY_KIND = {
    Points.name: ["frames.move_landmarks", "frames.bounds"],
    Boxes.name: ["frames.move_boxes"],
    **{name: ["planes.draw_plane"] for name in (Mask.name, Depth.name)},
    **{name: ["bands.draw", "bands.filter_axes"] for name in (Bands.name, Raster.name)},
    Objects.name: ["frames.move_boxes"],
}


def _of_program(program: Program) -> Iterator[str]:
    flat = [op for op, _ in walk(program.chain)]
    if any(Stage.COLOUR in op._effect.stage for op in flat):
        yield from ("colour.adjust", "emit.emit", "canvases.to_source")
    if program.mask_stride:
        yield from ("instances.draw", "instances.runs_of", "instances.bounds")
    if program.on_sources:
        yield "canvases.from_source"
    if any(isinstance(op, ops.Mosaic) for op in flat):
        yield from ("boxes.covered", "patches.compose", "emit.emit_band", "emit.emit")
    if any(isinstance(op, ops.RandomIoUCrop) for op in flat):
        yield "boxes.iou_windows"
    if any(isinstance(op, ops.GaussianBlur) for op in flat):
        yield "blur.blur"
    if any(op._effect.can_rotate for op in flat):
        yield "rotated.draw"
    if not _always_rotates(program.chain):
        yield "precise.draw" if program.sampling.arguments[0].shape[1] > 1 else "bilinear.draw"
        yield from (
            "taps.fill_table",
            "resample.filter_axes",
            "resample.draw_upright",
            "resample.draw_cut",
        )


def _always_rotates(chain: Sequence[ops.Op]) -> bool:
    """Whether every sample's first pass is rotated."""
    windows = ops.CropToLandmarks | ops.CropToBox | ops.Mosaic
    op = next((op for op in chain if not isinstance(op, windows)), None)
    return isinstance(op, ops.RandomAffine | ops.RandomRotation) and op.degrees[0] < op.degrees[1]


def kernels_of(renderer: Renderer | SteppedRenderer) -> list[str]:
    """Roughly the slowest to compile first."""
    if isinstance(renderer, SteppedRenderer):
        return list(dict.fromkeys([*kernels_of(renderer.start), "emit.emit"]))
    encoding, names = renderer.store.description.settings.encoding, list[str]()
    names += [name for program in renderer.programs for name in _of_program(program)]
    names += _BY_ENCODING.get(encoding, [])
    names += [name for field in renderer.store.schema for name in _BY_KIND.get(field.kind, [])]
    return list(dict.fromkeys([*names, *_ALWAYS]))
