"""Masks and depth maps, which have one exact value for each pixel."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.codecs.codec import BadImage
from loader_server.codecs.settings import Decoding
from loader_server.fields.kind import Doubt, Facts, PlaneKind, Sort, count_of, with_any

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader

# For each reading of a built field, a pixel is class 1 from this value on. 0 keeps the values.
THRESHOLDS = {"index": 0, "nonzero": 1, "binary": 128}
# This reading is binary, where some masks have 1 for class 1, and others 255.
MIXED = "mixed"
# This reading is binary too, where only `--like` says so. A build settles it, as it does `auto`.
_LIKE_BINARY = "like binary"
# Palettes that are made for each file differ in their first indices already.
_COMPARED, _WHITE = 4, 0xFFFFFF
_PLAIN = [0], [_WHITE], [0, _WHITE]
_NOT_WHITE = ("ones", "unclear", "classes")
_CHOICE = "Pass --mask-values binary for the classes 0 and 1, or --mask-values index to keep values"
_COLOURS = (
    "holds colours, not class indices. Save it with a palette or in grey, or pass --mask-values "
    "binary or --mask-values image"
)


class Mask(PlaneKind):
    """A class for each pixel. Unless a mask is empty, one of four facts tells its values.

    `white` is 0 and 255, and `ones` is 0 and 1. `unclear` is nearly `white`, or from a lossy file,
    or only values past 255. `classes` is all else.
    """

    name = "mask"
    mask_values = ("index", "binary")
    dtype, channels = "int64", ()

    def mask_value(self, field: Field) -> str:
        return "index" if field.reading == "index" else "binary"

    def raw_bytes(self, header: "ImageHeader") -> int:
        return 1

    def read(self, field: Field, file: bytes, decoding: Decoding) -> tuple[np.ndarray, int, Facts]:
        from loader_server.codecs import bands, images

        header = images.read_header(file, decoding)
        mask = images.decode_mask(file, 1 if field.reading == "index" else 255)
        facts: Facts = {}
        if header.mode == "P":
            mask, facts = _by_palette(mask, images.palette_of(file), field.reading)
        if header.alphas and decoding.alpha != "drop":
            alpha = bands.as_rgb(images.decode_bands(file, decoding)[..., -1:])[..., 0]
            is_set = np.atleast_3d(mask).any(axis=2)
            if decoding.alpha == "mask":
                mask = alpha
            elif alpha.min() < 255 and (is_set.all() or (is_set != (alpha != 0)).any()):
                facts["alpha"] = 1
        if mask.ndim == 3:
            if field.reading == "index" and not facts:
                raise BadImage("bad mask", f"{_COLOURS}.")
            mask, facts["colours"] = mask.max(axis=2), 1
        return mask, header.orientation, facts | _describe(mask, header.lossy)

    def settled(self, field: Field, sorts: Sequence[Sort]) -> Field:
        if field.reading in ("index", "auto"):
            is_index = field.reading == "index" or with_any(sorts, *_NOT_WHITE)
            return replace(field, reading="index" if is_index else "binary")
        if not with_any(sorts, "bright"):
            return replace(field, reading="nonzero")
        return replace(field, reading=MIXED if with_any(sorts, "mostly_ones") else "binary")

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        yield from super().doubts(field, sorts)
        text = (
            "has a mask that could lie in its alpha channel or in its colours. Pass --assume "
            "alpha=mask for the first, or --assume alpha=drop for the second"
        )
        yield with_any(sorts, "alpha"), text, "alpha"
        classes = with_any(sorts, "classes")
        if field.reading == _LIKE_BINARY:
            text = "has a mask that seems to hold classes, unlike the masks of --like"
            yield classes, f"{text}. {_CHOICE}", ""
        if field.reading != "auto":
            return
        yield with_any(sorts, "colours"), f"has a mask that {_COLOURS}", ""
        text = "has a mask whose palette starts with white, or differs from those of other masks"
        yield _with_odd_palettes(sorts), f"{text}. {_CHOICE}", ""
        # Among class numbers, 255 marks what to ignore, and a few masks may hold little else.
        bright, others = with_any(sorts, "white", "unclear"), with_any(sorts, "ones", "classes")
        if bright and (not classes or count_of(bright) >= count_of(others)):
            text = "has a mask that is not just 0 and 255, in a set that could be black and white"
            yield with_any(sorts, *_NOT_WHITE), f"{text}. {_CHOICE}", ""

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        reading = field.reading
        if reading == MIXED:
            has_ones = 2 * np.count_nonzero(plane == 1) > np.count_nonzero(plane)
            reading = "nonzero" if has_ones else "binary"
        kernels.planes.draw_plane(plane, stages, out, fill, THRESHOLDS[reading])


class Depth(PlaneKind):
    """A measurement for each pixel. Its float32 is handled as bits, so that it arrives exactly."""

    name = "depth"
    mask_values = ("depth",)
    dtype, channels = "float32", (1,)

    def raw_bytes(self, header: "ImageHeader") -> int:
        return 4

    def read(self, field: Field, file: bytes, decoding: Decoding) -> tuple[np.ndarray, int, Facts]:
        from loader_server.codecs import images

        header = images.read_header(file, decoding)
        if header.bands > 1 or header.mode == "1":
            raise BadImage(
                "bad depth",
                "has colours or several channels, not one measurement for each pixel. Save one "
                "channel as a 16-bit PNG, a TIFF, a PFM or a .npy, or pass --mask-values image.",
            )
        with np.errstate(over="ignore"):
            values = images.decode_values(file, 1).astype(np.float32, copy=False)
        if decoding.holes == "zero":
            values = np.nan_to_num(values, posinf=0, neginf=0)
        return values.view(np.int32), header.orientation, {}

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        kernels.planes.draw_plane(plane, stages, out[0].view(np.int32), fill, 0)


def reading_of(flag: str, liked: Field | None) -> str:
    """Return how masks are read: as `--mask-values` says, or else as those of `--like` are."""
    if flag in Mask.mask_values:
        return flag
    if liked is None:
        return "auto"
    return "index" if liked.reading == "index" else _LIKE_BINARY


def look_of(values: np.ndarray, header: "ImageHeader") -> Literal["classes", "picture", "unclear"]:
    """Return what a file plainly holds. Class numbers have few levels, or flat areas."""
    sample = values[:: len(values) // 256 + 1, :: values.shape[1] // 256 + 1]
    is_flat = values.shape[1] == 1 or (values[:, 1:] == values[:, :-1]).mean() > 0.8
    if values.ndim == 3:
        if values.shape[2] != 3:
            return "unclear"
        has_few_colours = len(np.unique(sample @ (1, 256, 65536))) <= 64
        return "unclear" if has_few_colours and is_flat and not header.lossy else "picture"
    if header.lossy:
        return "unclear" if ((sample < 16) | (sample > 239)).mean() > 0.9 else "picture"
    if values.dtype.kind == "f" and (sample != np.rint(sample)).any():
        return "picture"
    levels = len(np.unique(sample))
    if levels <= 32 or is_flat and (header.mode == "P" or levels <= 100):
        return "classes"
    return "unclear" if is_flat else "picture"


def _describe(mask: np.ndarray, is_lossy: bool) -> Facts:
    count, ones, bright, white = map(np.count_nonzero, (mask, mask == 1, mask >= 128, mask == 255))
    if not count:
        return {}
    strays = count - white
    has_soft_edges = bright > white > 0 and strays <= mask.size / 10
    is_large = mask.dtype != np.uint8 and np.count_nonzero(mask > 255) == count
    if count in (white, ones):
        values = "white" if white else "ones"
    elif is_lossy or is_large or has_soft_edges or strays <= white / 50:
        values = "unclear"
    else:
        values = "classes"
    return {values: 1, "bright": int(bright > 0), "mostly_ones": int(2 * ones > count)}


def _by_palette(mask: np.ndarray, palette: np.ndarray, reading: str) -> tuple[np.ndarray, Facts]:
    """Apply a palette of black and white for `binary`. Else note its first colours."""
    used = np.flatnonzero(np.bincount(mask.ravel()))
    colours = palette[used].tolist()
    if reading in ("binary", _LIKE_BINARY) and sorted(colours) in _PLAIN and palette.any():
        return np.where(palette == _WHITE, 255, 0).astype(np.uint8)[mask], {}
    facts = {f"colour {index}": int(palette[index]) for index in used[used < _COMPARED].tolist()}
    return mask, facts | {"inverted": int(colours == [_WHITE, 0])}


def _with_odd_palettes(sorts: Sequence[Sort]) -> list[Sort]:
    """Return the files whose palettes start with white, or differ from the first file's."""
    keys = [f"colour {index}" for index in range(_COMPARED)]
    first = {key: value for sort in reversed(sorts) for key, value in sort.facts.items()}
    return with_any(sorts, "inverted") + [
        sort for sort in sorts if any(sort.facts[x] != first[x] for x in keys if x in sort.facts)
    ]
