"""Draw a batch's values as one picture. It needs no torch, so the server's preview uses it too.

Each field names the style that it is drawn in.
"""

import colorsys
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from loader_client import ops
from loader_client.ops.contract import BoxForm
from loader_client.protocol import fields
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LABELS, IMAGE, Field, Schema
from loader_client.protocol.messages import Opened

LEFT, RIGHT, MIDDLE, BOX = (0, 200, 255), (255, 70, 70), (255, 230, 0), (60, 255, 60)
_font = functools.cache(ImageFont.load_default)
_CELL, _CAPTION, _GAP, _MOST = 256, 18, 4, 64
# One sample's values by batch key. A text is an array with no dimensions.
Sample = Mapping[str, np.ndarray]
# These keys are drawn even if the data lacks them, as users put their predictions there.
USUAL_FIELDS = Schema(
    [
        Field("image", IMAGE, scale=1, drawn="picture"),
        Field("target_image", IMAGE, scale=1, drawn="beside"),
        Field("landmarks", "points", drawn="dots"),
        Field("labelled", "numbers"),
        Field("visible", "numbers"),
        Field("label", "class", drawn="class"),
        Field("attributes", "numbers", drawn="flags"),
        Field("box", "boxes", drawn="outline"),
        Field("mask", "mask", scale=1, drawn="tint"),
        Field("index", "numbers", drawn="number"),
    ]
)


@dataclass(frozen=True)
class Traits:
    """What one view's numbers mean.

    Attributes:
        level_terms: Three factors and three offsets that took grey levels to floats.
        fractions: Points are fractions of the output.
        box_form: What label ops have made of the boxes.
        left: The points that belong on the image's left.
        has_box_class_0: Some box of the source is of class 0.
    """

    schema: Schema = USUAL_FIELDS
    level_terms: tuple[float, ...] = (1 / 255,) * 3 + (0.0,) * 3
    is_bgr: bool = False
    fractions: bool = False
    box_form: BoxForm = BoxForm()
    num_landmarks: int = 0
    mirror: tuple[int, ...] | None = None
    left: Sequence[int] = ()
    has_box_class_0: bool = False


def traits_of(chain: Sequence[ops.Op], greeting: Opened) -> list[Traits]:
    common = Traits(
        schema=Schema(greeting.schema),
        num_landmarks=greeting.info.num_landmarks,
        mirror=tuple(greeting.mirror) if greeting.mirror else None,
        left=greeting.left,
        has_box_class_0=greeting.has_box_class_0,
    )
    return for_views(common, chain, greeting.affines)


def for_views(
    common: Traits, chain: Sequence[ops.Op], level_terms: Sequence[Sequence[float]]
) -> list[Traits]:
    views = chain[0].views if chain and isinstance(chain[0], ops.Views) else [chain]
    return [
        dataclasses.replace(
            common,
            level_terms=tuple(terms),
            is_bgr=ops.ToBGR() in view,
            fractions=ops.NormalizeLandmarks() in view,
            box_form=BoxForm.of(view),
        )
        for view, terms in zip(views, level_terms, strict=False)
    ]


class _Cell:
    """The parts of one sample's picture. `panels` stand in a row, and the first gets the marks."""

    def __init__(self, sample: Sample, traits: Traits) -> None:
        self.sample, self.traits = sample, traits
        self.panels: list[np.ndarray] = []
        self.boxes: list[tuple[np.ndarray, str, tuple[int, ...]]] = []
        self.dots: list[tuple[np.ndarray, tuple[int, int, int]]] = []
        self.words: list[str] = []


def _colours(image: np.ndarray, traits: Traits) -> np.ndarray:
    pixels = image.transpose(1, 2, 0)
    if image.dtype != np.uint8:
        factors, offsets = np.reshape(traits.level_terms, (2, 3))[:, : len(image)]
        pixels = np.rint((pixels - offsets) / factors)
        low, high = pixels.min(), pixels.max()
        if traits.schema.is_open_ended and (low < -64 or high > 320):  # A step has normalised it.
            pixels = (pixels - low) * (255 / ((high - low) or 1))
        pixels = pixels.clip(0, 255)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    return np.array(pixels[..., ::-1] if traits.is_bgr else pixels, np.uint8)


def _stretched(planes: np.ndarray) -> np.ndarray:
    """Draw three bands, or else the first, from the lowest finite value to the highest."""
    planes = planes.reshape(-1, *planes.shape[-2:])
    values = planes[: 3 if len(planes) > 2 else 1].transpose(1, 2, 0).astype(np.float64)
    is_finite = np.isfinite(values)
    low, high = (values[is_finite].min(), values[is_finite].max()) if is_finite.any() else (0, 0)
    levels = (np.where(is_finite, values, low) - low) * (255 / ((high - low) or 1))
    return np.rint(levels).astype(np.uint8).repeat(3 // values.shape[2], axis=2)


def _panel(cell: _Cell, field: Field, value: np.ndarray) -> None:
    cell.panels.append(_colours(value, cell.traits) if field.kind == IMAGE else _stretched(value))


def _paint(pixels: np.ndarray, region: np.ndarray, number: int) -> None:
    """Tint a region. It is stretched if a model's output of another size has replaced the image."""
    if region.shape != pixels.shape[:2]:
        region = np.asarray(Image.fromarray(region).resize(pixels.shape[1::-1], 0))
    hue = colorsys.hsv_to_rgb(number * 0.618 % 1, 0 if number == 255 else 1, 255)
    pixels[region] = pixels[region] * 0.5 + np.multiply(hue, 0.5)


def _tint(cell: _Cell, field: Field, classes: np.ndarray, panel: int = 0) -> None:
    if classes.ndim == 3:
        classes = np.where(classes.any(axis=0), classes.argmax(axis=0), 255)
    for value in np.unique(classes[classes != 0]).tolist():
        _paint(cell.panels[panel], classes == value, value)


def _tinted(cell: _Cell, field: Field, classes: np.ndarray) -> None:
    cell.panels.append(np.zeros_like(cell.panels[0]))
    _tint(cell, field, classes, -1)


def _tints(cell: _Cell, field: Field, masks: np.ndarray) -> None:
    for number, mask in enumerate(masks, 1):
        _paint(cell.panels[0], mask > 0.5, number)


def _corners(cell: _Cell, boxes: np.ndarray) -> np.ndarray:
    height, width = cell.sample.get("image_size", cell.panels[0].shape[:2])
    cell.traits.box_form.undo(corners := boxes.astype(np.float64), np.array([width, height]))
    return corners


def _outlines(cell: _Cell, field: Field, boxes: np.ndarray) -> None:
    """Outline each box in its class's colour, with its name and its points."""
    sample, classes = cell.sample, cell.traits.schema.get(BOX_LABELS)
    names, labels = classes.names if classes else (), sample.get(BOX_LABELS, ())
    points, visible = sample.get(fields.BOX_LANDMARKS, ()), sample.get(fields.BOX_VISIBLE, ())
    for index, box in enumerate(_corners(cell, boxes)):
        label = int(labels[index]) if len(labels) == len(boxes) else None
        if not (box[2:] > box[:2]).all() or label == -1:
            continue
        name = "" if label is None else fields.class_name(names, label)
        colour = colorsys.hsv_to_rgb((1 / 3 + (label or 0) * 0.618) % 1, 0.75, 255)
        cell.boxes.append((box, name, tuple(map(round, colour))))
        if len(points) == len(visible) == len(boxes):
            _add_dots(cell, points[index] + 0.5, visible[index])


def _dots(cell: _Cell, field: Field, points: np.ndarray) -> None:
    points = points * cell.panels[0].shape[1::-1] if cell.traits.fractions else points + 0.5
    _add_dots(cell, points, cell.sample.get("labelled"))


def _add_dots(cell: _Cell, points: np.ndarray, labelled: np.ndarray | None) -> None:
    traits = cell.traits
    for index, point in enumerate(points):
        partner = traits.mirror[index] if traits.mirror and index < len(traits.mirror) else index
        if labelled is None or labelled[index]:
            colour = MIDDLE if partner == index else LEFT if index in traits.left else RIGHT
            cell.dots.append((point, colour))


def _class(cell: _Cell, field: Field, value: np.ndarray) -> None:
    label = int(value.argmax() if value.ndim else value)
    cell.words.append(fields.class_name(field.names, label))


def _flags(cell: _Cell, field: Field, flags: np.ndarray) -> None:
    for name, value in zip(field.names, flags, strict=False):
        if value != 0:
            cell.words.append(name if value == 1 else f"{name}={value:g}")


STYLES: dict[str, Callable[[_Cell, Field, np.ndarray], None]] = {
    "picture": _panel,
    "beside": _panel,
    "tint": _tint,
    "tinted": _tinted,
    "tints": _tints,
    "outline": lambda cell, field, box: cell.boxes.append((_corners(cell, box), "", BOX)),
    "outlines": _outlines,
    "dots": _dots,
    "number": lambda cell, field, value: cell.words.insert(0, f"#{value}"),
    "class": _class,
    "flags": _flags,
    "words": lambda cell, field, text: cell.words.append(str(text)),
}


def draw(values: Mapping[str, np.ndarray | list[str]], traits: Traits) -> Image.Image:
    count = min(len(values[traits.schema[0].name]), _MOST)
    samples = ({key: np.asarray(values[key][row]) for key in values} for row in range(count))
    return arrange([cell(sample, traits) for sample in samples])


def arrange(cells: list[Image.Image]) -> Image.Image:
    width, height = (max(image.size[axis] for image in cells) + _GAP for axis in (0, 1))
    columns = math.ceil(math.sqrt(len(cells)))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(cells) / columns) * height), "#202020")
    for index, image in enumerate(cells):
        row, column = divmod(index, columns)
        sheet.paste(image, (column * width + _GAP // 2, row * height + _GAP // 2))
    return sheet


def cell(sample: Sample, traits: Traits, name: str = "") -> Image.Image:
    """Draw one sample, with its other pictures beside it and a caption below."""
    drawn = _Cell(sample, traits)
    for field in traits.schema:
        if field.name in sample and field.drawn in STYLES:
            STYLES[field.drawn](drawn, field, sample[field.name])
    height, width = drawn.panels[0].shape[:2]
    zoom = _CELL / max(width, height)
    size = max(round(width * zoom), 1), max(round(height * zoom), 1)
    picture = Image.new("RGB", (size[0] * len(drawn.panels), size[1]))
    for index, panel in enumerate(drawn.panels):
        resized = Image.fromarray(panel).resize(size, Image.Resampling.BILINEAR)
        picture.paste(resized, (index * size[0], 0))
    pen = ImageDraw.Draw(picture)
    for box, label, outline in drawn.boxes:
        left, top, right, bottom = (box * zoom).tolist()
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=outline)
        text = printable(label, 40)
        pen.text((left + 2, top), text, outline, _font(10), stroke_width=1, stroke_fill="black")
    for point, colour in drawn.dots:
        x, y = (point * zoom).clip(-1e4, 1e4).tolist()
        pen.ellipse((x - 2, y - 2, x + 2, y + 2), fill=colour)
    framed = Image.new("RGB", (picture.width, size[1] + _CAPTION), "#202020")
    framed.paste(picture)
    caption = printable(f"{' '.join(drawn.words)}  {name}".strip(), 200)
    ImageDraw.Draw(framed).text((2, size[1] + 2), caption, "white", _font(12))
    return framed
