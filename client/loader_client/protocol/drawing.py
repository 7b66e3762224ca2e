"""Draw a batch's arrays as one picture. It needs no torch, so the server's preview uses it too."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from loader_client import ops
from loader_client.protocol import release1
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_client.protocol.messages import Opened

LEFT, RIGHT, MIDDLE, BOX = (0, 200, 255), (255, 70, 70), (255, 230, 0), (60, 255, 60)
_CELL, _CAPTION, _GAP, _MOST = 256, 18, 4, 64


@dataclass(frozen=True)
class Traits:
    """What one view's numbers mean. `affine` is the 3 factors and 3 offsets from grey levels."""

    affine: tuple[float, ...] = (1 / 255,) * 3 + (0.0,) * 3
    is_bgr: bool = False
    fractions: bool = False
    num_landmarks: int = 0
    mirror: tuple[int, ...] | None = None
    left: Sequence[int] = ()
    classes: Sequence[str] = ()
    attribute_names: Sequence[str] = ()
    schema: Schema = Schema()


def traits_of(chain: Sequence[ops.Op], greeting: Opened) -> list[Traits]:
    views = chain[0].views if chain and isinstance(chain[0], ops.Views) else [chain]
    info, mirror = greeting.info, greeting.mirror
    return [
        Traits(
            affine=tuple(affine),
            is_bgr=ops.ToBGR() in view,
            fractions=ops.NormalizeLandmarks() in view,
            num_landmarks=info.num_landmarks,
            mirror=tuple(mirror) if mirror else None,
            left=greeting.left,
            classes=info.classes,
            attribute_names=info.attribute_names,
            schema=release1.schema_of(greeting),
        )
        for view, affine in zip(views, greeting.affines, strict=False)
    ]


def draw(values: dict[str, np.ndarray | list[str]], traits: Traits) -> Image.Image:
    count = min(len(values["image"]), _MOST)
    return arrange(
        [cell({key: each[at] for key, each in values.items()}, traits) for at in range(count)]
    )


def arrange(cells: list[Image.Image]) -> Image.Image:
    width, height = (max(each.size[axis] for each in cells) + _GAP for axis in (0, 1))
    columns = math.ceil(math.sqrt(len(cells)))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(cells) / columns) * height), "#202020")
    for at, each in enumerate(cells):
        sheet.paste(each, (at % columns * width + _GAP // 2, at // columns * height + _GAP // 2))
    return sheet


def _levels(image: np.ndarray, traits: Traits) -> np.ndarray:
    pixels = image.transpose(1, 2, 0)
    if image.dtype != np.uint8:
        factors, offsets = np.reshape(traits.affine, (2, 3))[:, : len(image)]
        pixels = np.rint((pixels - offsets) / factors).clip(0, 255)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    return np.array(pixels[..., ::-1] if traits.is_bgr else pixels, np.uint8)


def _tint(pixels: np.ndarray, mask: np.ndarray) -> None:
    if mask.ndim == 3:
        mask = np.where(mask.any(axis=0), mask.argmax(axis=0), 255)
    for value in np.unique(mask[mask != 0]).tolist():
        hue = colorsys.hsv_to_rgb(value * 0.618 % 1, 0 if value == 255 else 1, 255)
        pixels[mask == value] = pixels[mask == value] * 0.5 + np.multiply(hue, 0.5)


def cell(sample: dict[str, Any], traits: Traits, name: str = "") -> Image.Image:
    """One sample, with any second image beside it and a caption below."""
    pixels = _levels(sample["image"], traits)
    height, width = pixels.shape[:2]
    if "mask" in sample:
        _tint(pixels, sample["mask"])
    if "target_image" in sample:
        pixels = np.hstack([pixels, _levels(sample["target_image"], traits)])
    zoom = _CELL / max(width, height)
    size = max(round(pixels.shape[1] * zoom), 1), max(round(height * zoom), 1)
    picture = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    if "box" in sample:
        left, top, right, bottom = (sample["box"] * zoom).tolist()
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=BOX)
    if "landmarks" in sample:
        points = sample["landmarks"]
        points = (points * (width, height) if traits.fractions else points + 0.5) * zoom
        for at, (x, y) in enumerate(points.clip(-1e4, 1e4).tolist()):
            partner = traits.mirror[at] if traits.mirror and at < len(traits.mirror) else at
            if "labelled" not in sample or sample["labelled"][at]:
                colour = MIDDLE if partner == at else LEFT if at in traits.left else RIGHT
                pen.ellipse((x - 2, y - 2, x + 2, y + 2), fill=colour)
    framed = Image.new("RGB", (size[0], size[1] + _CAPTION), "#202020")
    framed.paste(picture)
    caption = printable(f"{_caption(sample, traits)}  {name}".strip(), 200)
    ImageDraw.Draw(framed).text((2, size[1] + 2), caption, "white", ImageFont.load_default(12))
    return framed


def _caption(sample: dict[str, Any], traits: Traits) -> str:
    words = [f"#{sample['index']}"] if "index" in sample else []
    if "label" in sample:
        label = int(sample["label"].argmax() if sample["label"].ndim else sample["label"])
        words.append(str(traits.classes[label] if 0 <= label < len(traits.classes) else label))
    flags = sample.get("attributes", ())
    for name, value in zip(traits.attribute_names, flags, strict=False):
        words += [] if value == 0 else [str(name) if value == 1 else f"{name}={value:g}"]
    return " ".join(words)
