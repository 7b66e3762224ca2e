"""Put labels into the pixels of their image as it is served, or refuse those that do not fit it.

Labels were made on a frame: the image as it is shown or as it is stored, at its own size or at a
stated one, or in fractions of it.
"""

import enum
from collections.abc import Mapping

import numpy as np

from loader_client.protocol.fields import BOX_LANDMARKS, BOXES
from loader_server.codecs.settings import Size
from loader_server.fields import instances
from loader_server.fields.objects import Boxes
from loader_server.problems import Problem
from loader_server.sources.samples import LARGEST_FRACTION, Samples
from loader_server.sources.spec import ambiguous

# An image's stated width and height, or zeros, and the largest x and y of its labels.
Evidence = tuple[float, float, float, float]
# Labels still fit a frame if they reach this far past it.
_SLACK = 1.05


class Exif(enum.IntEnum):
    """How an image with an EXIF rotation was labelled."""

    NO_MATTER, SHOWN, STORED, UNCLEAR = range(4)


def judge_exif(shown: Size, orientation: int, evidence: Evidence | None) -> Exif:
    """Tell how an image was labelled. Only a quarter turn of an oblong leaves any evidence."""
    if orientation <= 1 or evidence is None:
        return Exif.NO_MATTER
    (width, height), (stated_width, stated_height, x, y) = shown, evidence
    if orientation <= 4 or width == height:
        return Exif.UNCLEAR
    if stated_width and stated_height and stated_width != stated_height:
        return Exif.SHOWN if (stated_width > stated_height) == (width > height) else Exif.STORED
    fits_shown = x <= width * _SLACK and y <= height * _SLACK
    fits_stored = x <= height * _SLACK and y <= width * _SLACK
    return Exif.UNCLEAR if fits_shown == fits_stored else Exif.SHOWN if fits_shown else Exif.STORED


def _owners(samples: Samples, key: str) -> np.ndarray:
    if samples.boxes and key in (BOXES, BOX_LANDMARKS):
        return samples.boxes.owners
    return np.arange(len(samples))


def _pairs(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), int(np.prod(values.shape[1:])) // 2, 2)


def reach_of(samples: Samples) -> np.ndarray:
    """Return the largest x and y of each sample's labels in pixels, or NaN if it has no labels."""
    reach = np.full((len(samples), 2), np.nan)
    for key, values in samples.coordinates().items():
        largest = _pairs(values).max(axis=1, initial=0) * (key not in samples.units)
        np.fmax.at(reach, _owners(samples, key), largest)
    return reach


def stated_frames(samples: Samples, key: str, assumed: Mapping[str, str]) -> np.ndarray:
    """Return the numbers that span each sample's image in these coordinates, or 0 for pixels."""
    if key in samples.units:
        return np.full((len(samples), 2), samples.units[key])
    if samples.stated_sizes is None or assumed.get("coordinates") == "pixels":
        return np.zeros((len(samples), 2))
    return samples.stated_sizes * samples.stated_sizes.all(axis=1, keepdims=True)


def place(samples: Samples, sizes: np.ndarray, assumed: Mapping[str, str]) -> None:
    """Turn the coordinates into pixels of images of these sizes, in place, and check them."""
    reach = np.nan_to_num(reach_of(samples))
    for key, values in samples.coordinates().items():
        frames = stated_frames(samples, key, assumed)
        frames = np.where(frames > 0, frames, sizes)
        if key not in samples.units:
            is_turned = np.diff(frames)[:, 0] * np.diff(sizes)[:, 0] < 0
            is_past = (frames != sizes).any(axis=1) & (reach > frames * _SLACK + 1).any(axis=1)
            doubt = "is not of the size that its labels state, and they do not fit by scaling"
            _refuse(samples, (is_turned | is_past) & reach.any(axis=1), doubt, "pixels")
        scales = (sizes / frames)[_owners(samples, key)]
        values[...] = (_pairs(values) * scales[:, None]).reshape(values.shape)
    if "coordinates" not in assumed:
        doubt = "has labels mostly outside it, as if their axes, scale or form of box were others"
        unit = "fractions" if samples.units else "pixels"
        _refuse(samples, _lie_outside(samples, sizes), doubt, unit)
        is_tiny = reach.any(axis=1) & (reach <= LARGEST_FRACTION).all(axis=1)
        is_tiny &= sizes.min(axis=1) > 2
        _refuse(samples, is_tiny, "has all its labels within one pixel, as fractions are", "pixels")


def place_masks(samples: Samples, sizes: np.ndarray, assumed: Mapping[str, str]) -> list[Problem]:
    """Turn the boxes' masks into those of a store, in place. Return the problems of bad ones."""
    if not samples.boxes or (masks := samples.boxes.masks) is None:
        return []
    frames = stated_frames(samples, BOXES, assumed)
    pairs = list(zip(sizes.tolist(), np.where(frames > 0, frames, sizes).tolist(), strict=True))
    problems = []
    for box, row in enumerate(samples.boxes.owners.tolist()):
        try:
            masks[box] = masks[box] and instances.stored(masks[box], *pairs[row])
        except ValueError as error:
            masks[box], fault = None, instances.fault_of(samples.names[row], str(error))
            problems.append(samples.problem(row, fault))
    return problems


def _lie_outside(samples: Samples, sizes: np.ndarray) -> np.ndarray:
    """Return for each sample whether over half of its points, or of its boxes' area, is off it."""
    found = np.zeros(len(samples), bool)
    for key, values in samples.coordinates().items():
        owners = _owners(samples, key)
        if key in ("box", BOXES):
            lost, counts = 1 - Boxes.shares(values, sizes[owners]), np.ones(len(values))
        else:  # A missing point is 0, 0.
            lost = ((values < -1) | (values > sizes[owners, None])).any(axis=2).sum(axis=1)
            counts = values.any(axis=2).sum(axis=1)
        found |= np.bincount(owners, 2 * lost - counts, len(samples)) > 0
    return found


def _refuse(samples: Samples, holds: np.ndarray, doubt: str, unit: str) -> None:
    if holds.any():
        raise ambiguous(f"{samples.where(int(holds.argmax()))} {doubt}", "coordinates", unit)
