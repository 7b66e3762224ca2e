"""A class for each pixel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.codecs.codec import Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding, Settings
from loader_server.fields.kind import Arrays, Doubt, Facts, PlaneKind, fitted, flags_of

if TYPE_CHECKING:
    from loader_server.codecs.images import Header

# A settled field's reading, and the value from which a pixel is class 1. 0 keeps the values.
THRESHOLDS = {"index": 0, "nonzero": 1, "binary": 128}
# Binary, where some masks have 1 for class 1, and others 255.
MIXED = "mixed"
# Up to this share of a mask's white, other values are strays.
_STRAYS = 1 / 50
# Palettes that are made for each file differ in their first indices already.
_COMPARED, _WHITE = 4, 0xFFFFFF
_COUNTS = ("ones", "low", "high", "white")


class Mask(PlaneKind):
    name = "mask"
    mask_values = ("index", "binary")
    bytes_a_pixel, dtype, channels = 1, "int64", ()

    def mask_value(self, field: Field) -> str:
        return "index" if field.reading == "index" else "binary"

    def encode(
        self, field: Field, file: bytes, image: "Header", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images, renditions

        mask, facts = read(file, field.reading, settings.decoding)
        orientation = images.read_header(file, settings.decoding).orientation
        mask, rotation = fitted(field, mask, orientation, image)
        return renditions.of_plane(mask, image.size, settings), facts | rotation

    def sort_of(self, facts: Facts) -> object:
        count, white = _count(facts), facts["white"]
        shares = (
            facts["high"] <= max(white * _STRAYS, 1),
            count - white <= white * _STRAYS,
            2 * facts["ones"] > count,
        )
        return facts | {name: facts[name] > 0 for name in _COUNTS}, shares

    def settled(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> Field:
        white, ones, others = _sorts(facts)
        # As many masks of other values outvote the white ones, unless they hold white too.
        votes = (ones | others).sum() + (others & ~flags_of(facts, "white")).any()
        seems_binary = white.sum() >= votes or white.any() and not others.any()
        is_binary = field.reading == "binary" or field.reading == "auto" and seems_binary
        if not is_binary:
            return replace(field, reading="index")
        if not (flags_of(facts, "white") | flags_of(facts, "high")).any():
            return replace(field, reading="nonzero" if field.reading == "binary" else "binary")
        has_ones = any(2 * each["ones"] > _count(each) for each in facts)
        return replace(field, reading=MIXED if has_ones else "binary")

    def doubts(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> list[Doubt]:
        doubts = super().doubts(field, columns, facts) + [
            Doubt(
                flags_of(facts, "alpha_read"),
                "has a mask of one colour, so its alpha channel is read",
                "alpha=mask",
            ),
            Doubt(
                flags_of(facts, "alpha_dropped"),
                "has a mask whose alpha channel differs from its colours, which are read",
                "alpha=drop",
            ),
        ]
        if field.reading != "auto":
            return doubts
        is_large = flags_of(facts, "large")
        text = (
            "has a mask with only values past 255, which are read as class numbers. Pass "
            "--mask-values index if that is right, or else --mask-values binary or depth"
        )
        all_large = is_large.sum() == sum(_count(each) > 0 for each in facts)
        doubts += [_palette_doubt(facts), Doubt(is_large & all_large, text)]
        is_nearly = np.array([0 < _count(x) - x["white"] <= x["white"] * _STRAYS for x in facts])
        if self.settled(field, columns, facts).reading == "index":
            is_white = is_nearly | _sorts(facts)[0]
            text = (
                "has a mask of almost only 0 and 255, but others have more values, so 255 stays "
                "255. Pass --mask-values index if that is right, or else --mask-values binary"
            )
            return [*doubts, Doubt(is_white & (is_white.mean() >= 0.5), text)]
        text = (
            "has a mask with other values than 0 and 255, unlike the rest. All are read as black "
            "and white, for the classes 0 and 1. Pass --mask-values binary if that is right, or "
            "else --mask-values index"
        )
        return [*doubts, Doubt(np.array([_count(x) > x["white"] for x in facts]), text)]

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        reading = field.reading
        if reading == MIXED:
            has_ones = 2 * np.count_nonzero(plane == 1) > np.count_nonzero(plane)
            reading = "nonzero" if has_ones else "binary"
        kernels.planes.draw_plane(plane, stages, out, fill, THRESHOLDS[reading])


def read(file: bytes, reading: str, decoding: Decoding) -> tuple[np.ndarray, Facts]:
    """The values, and how many are 1, `low`, `high` from 128 on, and `white`."""
    from loader_server.codecs import images

    mask = images.decode_mask(file, 1 if reading == "index" else 255, decoding)
    facts: Facts = {}
    mode = images.read_header(file).mode
    if mode == "P":
        mask, facts = _by_palette(mask, images.palette_of(file), reading)
    if mode in ("RGBA", "LA") and decoding.alpha != "drop":
        alpha = images.decode_alpha(file, decoding)
        is_set = mask.any(axis=2) if mask.ndim == 3 else mask != 0
        if decoding.alpha == "mask" or alpha.min() < 255 and (mask == mask[0, 0]).all():
            mask, facts = alpha, {"alpha_read": 1}
        elif alpha.min() < 255 and (is_set != (alpha != 0)).any():
            facts = {"alpha_dropped": 1}
    if mask.ndim == 3 and reading != "binary":
        raise BadImage(
            "bad mask",
            "holds colours, not class indices. Save it with a palette or in grey, or pass "
            "--mask-values image."
            + " For its alpha channel, pass --assume alpha=mask."
            * bool(facts),
        )
    mask = mask.max(axis=2) if mask.ndim == 3 else mask
    ones, bright, white = (int(np.count_nonzero(x)) for x in (mask == 1, mask >= 128, mask == 255))
    low = int(np.count_nonzero(mask)) - ones - bright
    if mask.dtype != np.uint8 and bright and not ((mask > 0) & (mask < 256)).any():
        facts["large"] = 1
    return mask, facts | {"ones": ones, "low": low, "high": bright - white, "white": white}


def _by_palette(mask: np.ndarray, palette: np.ndarray, reading: str) -> tuple[np.ndarray, Facts]:
    """`binary` goes by the colours where those are black and white. The facts name the first."""
    used = np.flatnonzero(np.bincount(mask.ravel()))
    colours = palette[used].tolist()
    is_plain = sorted(colours) in ([0], [_WHITE], [0, _WHITE])
    if is_plain and reading == "binary" and palette.any():
        return np.where(palette == _WHITE, 255, 0).astype(np.uint8)[mask], {"recoloured": 1}
    facts = {f"colour {at}": int(palette[at]) for at in used[used < _COMPARED].tolist()}
    return mask, facts | ({"inverted": 1} if is_plain and colours == [_WHITE, 0] else {})


def _palette_doubt(facts: Sequence[Facts]) -> Doubt:
    differs = flags_of(facts, "inverted")
    for key in (f"colour {at}" for at in range(_COMPARED)):
        colours = np.array([each.get(key, -1) for each in facts])
        if (known := colours[colours >= 0]).size:
            differs = differs | (colours >= 0) & (colours != known[0])
    text = (
        "has a mask whose palette gives an index another colour than other masks do, or starts "
        "with white. The indices are read. Pass --mask-values index if that is right, or else "
        "--mask-values binary for black and white. Save other masks as grey PNG"
    )
    return Doubt(differs, text)


def _count(facts: Facts) -> int:
    return facts["ones"] + facts["low"] + facts["high"] + facts["white"]


def _sorts(facts: Sequence[Facts]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each mask, whether it is of 0 and 255, of 0 and 1, or of other values. Or it is empty."""
    ones, low, high, white = (
        np.array([[each[name] for name in _COUNTS] for each in facts]).reshape(-1, 4).T
    )
    is_white = (white > 0) & (ones + low == 0) & (high <= np.maximum(white * _STRAYS, 1))
    is_ones = (ones > 0) & (low + high + white == 0)
    return is_white, is_ones, (ones + low + high + white > 0) & ~is_white & ~is_ones
