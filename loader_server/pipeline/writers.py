"""Carry out one view's plan: each field's writer fills its array, and then batch steps run."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from loader_client import ops
from loader_client.protocol.changes import Change, Erase, Patch, Rectangle
from loader_client.protocol.fields import IMAGE, PIXEL_TYPES, Field
from loader_server.codecs.codec import Buffer, Decoded, Placement
from loader_server.fields.image import bands_of
from loader_server.fields.kind import Arrays, LabelKind, PlaneKind
from loader_server.fields.table import AFFINE, IMAGE_SIZE, INDEX, kind_of
from loader_server.kernels import bands, canvases, colour, emit, frames, planes, resample
from loader_server.kernels.records import BAND_TYPES, SLACK, SOURCE
from loader_server.kernels.stages import MODE, OPEN
from loader_server.pipeline.operations import labels
from loader_server.pipeline.operations.colour import Adjust
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.pixels import Inputs, as_source
from loader_server.pipeline.planner import Outputs
from loader_server.pipeline.results import ResultCache
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.view import View

_SMALL_PIXELS = 128 * 128
_CANVASES: dict[str, Buffer] = defaultdict(Buffer)
_SOURCE, _PATCHES = Buffer(), Buffer()
_UNWATCHED, _NO_EDITS = np.zeros(1, np.int64), (np.zeros((0, 1), np.int64), np.zeros((0, 1)))


@dataclass
class ViewJob:
    """What one view of one batch is written from, and to. `progress[0]` is the sample in hand."""

    spec: Spec
    view: View
    inputs: Inputs
    outputs: Outputs
    progress: np.ndarray
    results: ResultCache

    def planar(self, name: str) -> np.ndarray:
        """Return a picture's array as `[B, C, H, W]`."""
        images = self.outputs.work[name]
        return images.transpose(0, 3, 1, 2) if self.spec.channels_last else images


class FieldWriter:
    """Writes one field's pixels. A canvas holds one sample between its passes and steps."""

    def __init__(self, job: ViewJob, field: Field) -> None:
        self.job, self.field, self.view = job, field, job.view
        self.out, self.composition = job.outputs.work[field.name], job.view.composition
        self.steps = job.view.steps if field.is_picture else job.view.passes[1:]

    def write(self, samples: range) -> None:
        for sample in samples:
            self.job.progress[0] = sample
            self.emit(_run_steps([self], sample)[self.field.name], sample)

    def first_pass(self, sample: int) -> np.ndarray:
        raise NotImplementedError

    def redraw(self, later: Pass, canvas: np.ndarray, sample: int) -> np.ndarray:
        """Make a later pass from the canvas, and return the new one."""
        raise NotImplementedError

    def emit(self, canvas: np.ndarray, sample: int) -> None:
        """Copy the canvas into the array. numpy skips that if the canvas is the array."""
        self.out[sample][...] = canvas

    def shape_after(self, drawing: Pass, sample: int) -> list[int]:
        return (drawing.sizes[::-1, sample].astype(int) * self.field.scale).tolist()


def _run_steps(writers: Sequence[FieldWriter], sample: int) -> Arrays:
    """Return a sample's finished canvases, for fields that have the same steps."""
    drawn = {writer.field.name: writer.first_pass(sample) for writer in writers}
    for step in writers[0].steps:
        if not isinstance(step, Pass):
            step.apply(drawn, sample, writers[0].job.outputs)
        elif step.active[sample]:
            drawn = {x.field.name: x.redraw(step, drawn[x.field.name], sample) for x in writers}
    return drawn


class PlaneWriter(FieldWriter):
    """Takes a mask or a depth map through the same passes as its image."""

    def __init__(self, job: ViewJob, field: Field) -> None:
        super().__init__(job, field)
        self._kind = cast(PlaneKind, kind_of(field))
        self._stages = self.view.first.stages(field.scale, for_masks=True)

    def write(self, samples: range) -> None:
        if self.steps:
            return super().write(samples)
        for sample in samples:
            self.job.progress[0] = sample
            self.first_pass(sample)

    def first_pass(self, sample: int) -> np.ndarray:
        field, first, kind = self.field, self.view.first, self._kind
        plane = self.job.inputs.decode(field, sample).pixels
        out = self._canvas(first, sample) if self.steps else self.out[sample]
        kind.write(field, plane, self._stages[sample], first.fills[sample].get(field.name, 0), out)
        if (mosaic := self.composition) is not None:
            for layer, stages, above in mosaic.overlays(out, sample, field.scale):
                kind.write(field, mosaic.inputs.decode(field, layer).pixels, stages, 0, above)
        return out

    def _canvas(self, drawing: Pass, sample: int) -> np.ndarray:
        shape = *self.field.shape[:-2], *self.shape_after(drawing, sample)
        return np.empty(shape, self.out[sample].dtype)

    def redraw(self, later: Pass, canvas: np.ndarray, sample: int) -> np.ndarray:
        drawn, fill = self._canvas(later, sample), later.fills[sample].get(self.field.name, 0)
        # A depth map has one channel of floats, which the kernel moves as their bits.
        source, out = (x[0].view(np.int32) if x.ndim == 3 else x for x in (canvas, drawn))
        stages = later.stages(self.field.scale, for_masks=True)[sample]
        planes.draw_plane(source.astype(np.int32), stages, out, fill, 0)
        return drawn


class BandWriter(FieldWriter):
    """Writes deep pictures or rasters, in floats. A canvas is an H x W x C view of planes."""

    def __init__(self, job: ViewJob, field: Field) -> None:
        super().__init__(job, field)
        self.out = job.planar(field.name) if field.is_picture else self.out
        self._normalize = job.view.program.normalize if field.is_picture else ops.Normalize(0, 1)
        self._plain = np.ones((bands_of(field), bands.STD + 1), np.float32)
        self._plain[:, bands.MEAN] = 0
        self._final = final = self._plain[: self.out.shape[1]].copy()
        final[:, bands.MEAN], final[:, bands.STD] = self._normalize.mean, self._normalize.std

    def write(self, samples: range) -> None:
        if self.steps or self.composition or not self.out.flags.c_contiguous:
            return super().write(samples)
        for sample in samples:
            self.job.progress[0] = sample
            self._draw(self._source(sample), self.view.first, sample, self.out[sample], None, True)

    def _source(self, sample: int) -> Decoded:
        source = self.job.inputs.decode_bands(self.field, sample)
        # A library's floats that were not scaled hold the file's own numbers.
        self._scale = source.top if self._normalize.quirk == "unscaled" else self._normalize.scale
        self._is_unsigned = source.top != 1
        return source

    def first_pass(self, sample: int) -> np.ndarray:
        first, field = self.view.first, self.field
        drawn = self._draw(self._source(sample), first, sample)
        if (mosaic := self.composition) is not None:
            for layer, stages, above in mosaic.overlays(drawn, sample, field.scale):
                self._draw(mosaic.inputs.decode_bands(field, layer), first, sample, above, stages)
        return drawn.transpose(1, 2, 0)

    def redraw(self, later: Pass, canvas: np.ndarray, sample: int) -> np.ndarray:
        source = Decoded(canvas.transpose(2, 0, 1), Placement(), top=1.0)
        return self._draw(source, later, sample).transpose(1, 2, 0)

    def emit(self, canvas: np.ndarray, sample: int) -> None:
        out = self.out[sample]
        values, terms = canvas.transpose(2, 0, 1)[: len(out)], self._final.T[..., None, None]
        if self._scale != 1:
            values *= np.float32(self._scale)
        values -= terms[bands.MEAN]
        np.divide(values, terms[bands.STD], out=out)

    def _draw(
        self,
        source: Decoded,
        drawing: Pass,
        sample: int,
        out: np.ndarray | None = None,
        stages: np.ndarray | None = None,
        is_final: bool = False,
    ) -> np.ndarray:
        field, sampling, values = self.field, drawing.samplings[sample], source.pixels
        if out is None:
            out = np.empty((bands_of(field), *self.shape_after(drawing, sample)), np.float32)
        terms, scale = (self._final, self._scale) if is_final else (self._plain, 1.0)
        fill = drawing.fills[sample].get(field.name, (0,))
        # A sharp filter overshoots, and unsigned values must stay from 0 to 1.
        is_clamped = self._is_unsigned and sampling.support > 1
        low, high = (min(0, *fill), max(1, *fill)) if is_clamped else (-np.inf, np.inf)
        terms[:, : bands.MEAN] = source.top / scale, 0, low * scale, high * scale
        terms[:, bands.FILL] = np.multiply(fill[: len(terms)], scale)
        stages = drawing.stages(field.scale)[sample] if stages is None else stages
        form = BAND_TYPES.index(values.dtype), len(values), values.shape[1], values.shape[2]
        bands.draw(values.reshape(-1).view(np.uint8), form, stages, *sampling.arguments, terms, out)
        return out


class ImageWriter(FieldWriter):
    """Writes 8-bit pictures. A canvas holds RGBX levels, and each field has only one.

    Its `out` may also be a list of arrays of different sizes.
    """

    def __init__(self, job: ViewJob, field: Field) -> None:
        super().__init__(job, field)
        view, out, count = self.view, self.out, len(self.out)
        dtype = {1: "uint8", 4: "float32"}.get(out[0].itemsize, job.spec.dtype)
        form = PIXEL_TYPES.index(dtype), job.spec.channels_last, view.program.level_terms
        self._targets = targets = np.empty(count, emit.TARGET)
        targets[:] = 0, 0, 0, view.program.channels, *form
        if isinstance(out, list):
            targets["address"] = [image.ctypes.data for image in out]
        else:
            targets["address"] = np.arange(count) * out.strides[0] + out.ctypes.data
        targets["width"], targets["height"] = view.plan.sizes * field.scale
        self._drawn = {id(view.first): targets}
        for drawing in view.passes if view.passes[1:] else ():
            drawn = self._drawn[id(drawing)] = targets.copy()
            drawn["width"], drawn["height"] = drawing.sizes * field.scale
        self._sources, self._changes = job.inputs.sources(field), view.plan.of_sources
        # These lie apart from the sources, since drawing looks ahead to the next sample's.
        self._copies, self._canvases = np.zeros((2, count), SOURCE)
        self._is_packed = is_packed = self._sources["address"] == 0
        self._is_kept = is_packed & view.is_fixed
        if self._is_kept.any():
            sizes = view.first.sizes * field.scale
            self._is_kept = job.results.keeps(job.inputs.blobs[field.name], sizes)
        self._needs_python = (is_packed | bool(self._changes or not view.first.is_uniform)).tolist()
        # Rows of floats that fill no whole cache lines are written sooner from a canvas.
        width, height = view.size
        is_uneven = width % 16 and width * height > _SMALL_PIXELS and dtype == "float32"
        self._edits = _NO_EDITS if is_uneven else None
        steps = [x for x in self.steps if type(x) is not Adjust or x.of_targets == field.is_target]
        if len(steps) == 1 and isinstance(steps[0], Adjust):  # One kernel makes it for the batch.
            self._edits, steps = (steps[0].changes, steps[0].amounts), []
        self._needs_canvas = bool(steps or self._is_kept.any())

    def write(self, samples: range) -> None:
        if self._needs_canvas:
            return super().write(samples)
        for needs_python, group in itertools.groupby(samples, self._needs_python.__getitem__):
            if needs_python:
                for sample in group:
                    self._draw_first(sample, canvas=0)
            else:
                run = list(group)
                self._draw(self.view.first, self._sources, run[0], run[-1] + 1, canvas=0)

    def _draw(self, drawing: Pass, sources: np.ndarray, start: int, stop: int, canvas: int) -> None:
        """Draw into the array or, for one sample, onto the canvas at an address."""
        arrays = sources, drawing.stages(self.field.scale), self._drawn[id(drawing)]
        fill, how = drawing.fills[start].get(self.field.name, 0), drawing.samplings[start].arguments
        if self._edits and not canvas:
            resample.draw_adjusted(arrays, start, stop, fill, how, self.job.progress, self._edits)
        else:
            resample.draw(*arrays, start, stop, canvas, fill, *how, self.job.progress)

    def _draw_first(self, sample: int, canvas: int) -> None:
        """Decode a sample's source and change its colours, if need be, and draw it."""
        self.job.progress[0], first, sources = sample, self.view.first, self._sources
        if self._is_packed[sample]:
            sources[sample] = as_source(self.job.inputs.decode(self.field, sample))
        if self._changes and any(self._changes[0][:, sample].tolist()):
            self._copies[sample : sample + 2], sources = sources[sample : sample + 2], self._copies
            _, width, height, *_ = sources.item(sample)
            address = _SOURCE.get(width * height * 4).ctypes.data
            arrays = sources, first.stages(), self._drawn[id(first)]
            part = first.samplings[sample].support, int(self.view.needs_whole[sample])
            width, height = canvases.from_source(*arrays, sample, *part, address)
            pixels = _SOURCE.get(width * height * 4).reshape(height, width, 4)
            colour.adjust(pixels, *self._changes, sample)
            canvases.to_source(address, address, width * height)
        self._draw(first, sources, sample, sample + 1, canvas)

    def _canvas(self, drawing: Pass, sample: int) -> np.ndarray:
        _, width, height, *_ = self._drawn[id(drawing)].item(sample)
        return _CANVASES[self.field.name].get(height * width * 4).reshape(height, width, 4)

    def first_pass(self, sample: int) -> np.ndarray:
        canvas, job = self._canvas(self.view.first, sample), self.job
        if not self._is_kept[sample]:
            self._draw_first(sample, canvas.ctypes.data)
        elif not job.results.load(recipe := self._recipe(sample, canvas.shape), canvas):
            self._draw_first(sample, canvas.ctypes.data)
            job.inputs.confirm(slice(sample, sample + 1))
            job.results.save(recipe, canvas)
        return canvas

    def _recipe(self, sample: int, shape: tuple[int, ...]) -> bytes:
        """Return all that a sample's first pass depends on, without its blob's offset or shard."""
        first, name = self.view.first, self.field.name
        blob = self.job.inputs.blobs[name].item(sample)
        stages = first.stages(self.field.scale)[sample]
        changes = [part[:, sample].tolist() for part in self._changes or ()]
        facts = blob[1:-1], shape, first.samplings[sample], first.fills[sample].get(name), changes
        return repr(facts).encode() + stages[stages[:, MODE] != OPEN].tobytes()

    def redraw(self, later: Pass, canvas: np.ndarray, sample: int) -> np.ndarray:
        (height, width, _), scale = canvas.shape, self.field.scale
        address = _SOURCE.get(width * height * 3).ctypes.data
        canvases.to_source(address, canvas.ctypes.data, width * height)
        self._canvases[sample] = address, width, height, 3 * width, 0, 0, scale, scale, 0, 0
        canvas = self._canvas(later, sample)
        self._draw(later, self._canvases, sample, sample + 1, canvas.ctypes.data)
        return canvas

    def emit(self, canvas: np.ndarray, sample: int) -> None:
        emit.emit(self._targets, sample, canvas.ctypes.data)


class MosaicWriter(ImageWriter):
    """Draws each layer only where it is seen, and puts the outputs together from those patches."""

    def __init__(self, job: ViewJob, field: Field) -> None:
        super().__init__(job, field)
        assert job.view.composition is not None
        self._mosaic = mosaic = job.view.composition
        self._fill = self.view.first.fills[0].get(field.name, 0)
        # `canvases.compose` takes each place with its offset, and an output's patches end to end.
        places = mosaic.places * field.scale
        sizes = places[:, 2] * places[:, 3] * 4 + SLACK
        offsets = sizes.cumsum() - sizes
        offsets -= offsets[np.take(mosaic.starts, mosaic.outputs)]
        self._places = np.column_stack([places, offsets])
        self._room = int((offsets + sizes).max(initial=0))
        sources, targets = self._sources[mosaic.outputs], np.zeros(len(places), emit.TARGET)
        sources[mosaic.origins >= 0] = mosaic.inputs.sources(field)
        targets["width"], targets["height"] = places.T[2:]
        self._arrays = sources, mosaic.stages(field.scale), targets
        self._patches = np.column_stack([mosaic.origins, sources["address"] == 0, offsets]).tolist()
        self._needs_canvas = True

    def first_pass(self, sample: int) -> np.ndarray:
        canvas = self._canvas(self.view.first, sample)
        address = _PATCHES.get(self._room).ctypes.data
        start, stop = self._mosaic.starts[sample : sample + 2]
        sampling = self.view.first.samplings[0].arguments
        for patch, (origin, is_packed, offset) in enumerate(self._patches[start:stop], start):
            if is_packed:
                inputs = self.job.inputs if origin < 0 else self._mosaic.inputs
                decoded = inputs.decode(self.field, sample if origin < 0 else origin)
                self._arrays[0][patch] = as_source(decoded)
            place = patch, patch + 1, address + offset
            resample.draw(*self._arrays, *place, canvases.NOTHING, *sampling, _UNWATCHED)
        canvases.compose(canvas, self._fill, self._places[start:stop], address)
        return canvas


def _writer_of(job: ViewJob, field: Field) -> FieldWriter:
    if field.kind == IMAGE:
        return MosaicWriter(job, field) if job.view.composition else ImageWriter(job, field)
    return (PlaneWriter if isinstance(kind_of(field), PlaneKind) else BandWriter)(job, field)


class ViewWriter:
    """Writes all arrays of one view: its labels at once, then its pixels, and then the rest."""

    def __init__(self, job: ViewJob, label_fields: Sequence[tuple[Field, LabelKind]]) -> None:
        self._job, self._view, self._work = job, job.view, job.outputs.work
        self.writers = [_writer_of(job, x) for x in job.inputs.fields if x.name in self._work]
        self._pictures = [writer for writer in self.writers if writer.field.is_picture]
        # A plugin gets a sample's pictures together, when all its other fields are written.
        self._together = self._pictures if job.view.program.has_plugins else []
        view, work, indices = job.view, self._work, job.inputs.rows.indices
        geometry = view.geometry.take(slice(len(indices))) if view.composition else view.geometry
        work[INDEX.name][:] = indices
        frames.to_affine(geometry.matrices, work[AFFINE.name])
        if view.plan.unpadded is not None:
            work[IMAGE_SIZE.name][:] = view.plan.unpadded[::-1].T
        if view.objects:
            view.objects.write(work, view.program.mask_stride)
        for field, kind in label_fields:
            kind.write(field, view.plan.labels, geometry, work)

    def write_pixels(self, samples: range) -> None:
        for writer in self.writers:
            if writer not in self._together:
                writer.write(samples)
        program = self._view.program
        for sample in samples if self._together else ():
            self._job.progress[0] = sample
            drawn = _run_steps(self._together, sample)
            for writer, (name, canvas) in zip(self._together, drawn.items(), strict=True):
                # The plugin and the steps after it have acted on the padding too.
                for pad in (op for op in program.chain if isinstance(op, ops.PadToBatch)):
                    rows = canvas.view(np.int32) if canvas.itemsize == 1 else canvas
                    for left, top, right, bottom in self._padding(writer.field, sample):
                        rows[top:bottom, left:right] = program.fills[id(pad)].get(name, 0)
                writer.emit(canvas, sample)

    def _padding(self, field: Field, sample: int) -> list[Rectangle]:
        """Return what `PadToBatch` has added below a picture, and to its right."""
        assert self._view.plan.unpadded is not None
        sizes = np.array([self._view.plan.unpadded[:, sample], self._view.size], int)
        (width, height), (right, bottom) = (sizes * field.scale).tolist()
        sides = (0, height, right, bottom), (width, 0, right, height)
        return [side for side in sides if side[0] < side[2] and side[1] < side[3]]

    def finish(self) -> dict[str, list[Change]]:
        """Run the steps for the whole batch, and return the changes that are left to the client."""
        job, program, outputs = self._job, self._view.program, self._job.outputs
        fields, samples = [x.field for x in self._pictures], range(len(job.inputs.rows.indices))
        for field in fields if program.pads_floats else ():
            padding = [Patch(x, side) for x in samples for side in self._padding(field, x)]
            outputs.change(field.name, job.planar(field.name), Erase(padding, offsets=(0.0,)))
        for step in self._view.plan.float_steps:
            images = {x.name: job.planar(x.name) for x in fields if x.name in program.inputs}
            step.apply(images, outputs)
        for field in fields:
            floats, dtype = self._work[field.name], PIXEL_TYPES.index(job.spec.dtype)
            if (halves := outputs.final.get(field.name, floats)) is not floats:
                emit.to_half(halves.ctypes.data, floats.ctypes.data, halves.size, dtype)
        labels.finish(program.chain, outputs)
        return outputs.deferred
