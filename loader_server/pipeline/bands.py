"""Write one field of deep pictures or of rasters for one view, in floats."""

import numpy as np

from loader_client import ops
from loader_client.protocol.fields import Field
from loader_server.codecs.codec import Decoded, Placement
from loader_server.fields.image import bands_of
from loader_server.kernels import bands
from loader_server.kernels.records import BAND_TYPES
from loader_server.pipeline.composition import Composition
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.plan import Plan


class BandWriter:
    """`out` is `[B, C, H, W]`, or a view of it in that shape. A canvas is an H x W x C view."""

    def __init__(
        self,
        field: Field,
        plan: Plan,
        composition: Composition | None,
        normalize: ops.Normalize | None,
        out: np.ndarray,
    ) -> None:
        self.field, self._plan, self._composition, self._out = field, plan, composition, out
        self._normalize, self._scale = normalize or ops.Normalize(0, 1), 1.0
        self._is_unsigned = False
        self._plain = np.ones((bands_of(field), bands.STD + 1), np.float32)
        self._plain[:, bands.MEAN] = 0
        self._final = final = self._plain[: out.shape[1]].copy()
        final[:, bands.MEAN], final[:, bands.STD] = self._normalize.mean, self._normalize.std

    def write(self, source: Decoded, sample: int) -> None:
        """Make all passes, where no step acts on the field."""
        plan, out = self._plan, self._out[sample]
        later = [each for each in plan.later if each.active[sample]]
        if not (later or self._composition) and out.flags.c_contiguous:
            self._note_type(source)
            self._draw(source, plan.first, sample, out, is_final=True)
            return
        canvas = self.first_pass(source, sample)
        for each in later:
            canvas = self.redraw(each, canvas, sample)
        self.emit(canvas, sample)

    def _note_type(self, source: Decoded) -> None:
        """A library's floats that were not scaled hold the file's own numbers."""
        is_unscaled = self._normalize._quirk == "unscaled"
        self._scale = source.top if is_unscaled else self._normalize.scale
        self._is_unsigned = source.top != 1

    def first_pass(self, source: Decoded, sample: int) -> np.ndarray:
        first, composition = self._plan.first, self._composition
        self._note_type(source)
        planes = self._draw(source, first, sample, self._room(first, sample))
        if composition is not None:
            for layer, stages, above in composition.overlays(planes, sample, self.field.scale):
                theirs = composition.pixels.decode_bands(composition.inputs, self.field, layer, 1)
                self._draw(theirs, first, sample, above, stages=stages)
        return planes.transpose(1, 2, 0)

    def redraw(self, own: Pass, canvas: np.ndarray, sample: int) -> np.ndarray:
        source = Decoded(canvas.transpose(2, 0, 1), Placement(), top=1.0)
        return self._draw(source, own, sample, self._room(own, sample)).transpose(1, 2, 0)

    def emit(self, canvas: np.ndarray, sample: int) -> None:
        out = self._out[sample]
        planes, terms = canvas.transpose(2, 0, 1)[: len(out)], self._final.T[..., None, None]
        if self._scale != 1:
            planes *= np.float32(self._scale)
        planes -= terms[bands.MEAN]
        np.divide(planes, terms[bands.STD], out=out)

    def _room(self, own: Pass, sample: int) -> np.ndarray:
        width, height = own.sizes[:, sample].astype(int) * self.field.scale
        return np.empty((bands_of(self.field), height, width), np.float32)

    def _draw(
        self,
        source: Decoded,
        own: Pass,
        sample: int,
        out: np.ndarray,
        is_final: bool = False,
        stages: np.ndarray | None = None,
    ) -> np.ndarray:
        terms, scale = (self._final, self._scale) if is_final else (self._plain, 1.0)
        fill, sampling = own.fills[sample].get(self.field.name, (0,)), own.samplings[sample]
        # A sharp filter overshoots, and unsigned values must stay from 0 to 1.
        is_clamped = self._is_unsigned and sampling.support > 1
        low, high = (min(0, *fill), max(1, *fill)) if is_clamped else (-np.inf, np.inf)
        terms[:, : bands.MEAN] = source.top / scale, 0, low * scale, high * scale
        terms[:, bands.FILL] = np.multiply(fill[: len(terms)], scale)
        planes = source.pixels
        count, height, width = planes.shape
        bands.draw(
            planes.reshape(-1).view(np.uint8),
            (BAND_TYPES.index(planes.dtype), count, height, width),
            own.stages(self.field.scale)[sample] if stages is None else stages,
            *sampling.arguments,
            terms,
            out,
        )
        return out
