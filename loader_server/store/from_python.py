"""`build_store`: samples from Python are spooled to a file, and then built like any list."""

import dataclasses
import functools
import io
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from PIL import Image, ImageOps

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.untyped import SPLITS
from loader_server import machine
from loader_server.sources import classes
from loader_server.sources.mirror import SCHEMES
from loader_server.sources.table import Collector, Table
from loader_server.sources.watch import Watch
from loader_server.store import build, pool
from loader_server.store import folder as folders
from loader_server.store.options import Options

_PIXELS = ("image", "mask", "target_image")
_KEYS = (*_PIXELS, "landmarks", "labelled", "label", "attributes", "values", "box", "split", "path")
_NAMES = ("classes", "attribute_names", "value_names")


def build_store(samples: Any, path: str | os.PathLike[str], **options: Any) -> Path:
    """Build a store at `path` from any iterable or torch `Dataset`, and return its folder.

    A sample is an `(image, label)` pair or a dict by batch key. An image is a path, a file's
    bytes, an array or a PIL image. `options` are the build flags, with underscores.
    """
    folder = Path(path).resolve()
    workers = options.pop("workers", None) or machine.usable_cores()
    strict = bool(options.pop("strict", False))
    names = {key: options.pop(key) for key in _NAMES if options.get(key) is not None}
    chosen = _options(options)
    if folders.is_read_only(folder):
        raise LoaderError(f"{printable(folder)} is read-only. Give a path that you can write to.")
    watch = Watch()
    known = names.pop("classes", None)
    if isinstance(known, str | os.PathLike):
        known = classes.read_class_names(os.fspath(known), watch)
    with (
        folders.locked(folder, lambda: None),
        tempfile.TemporaryFile(dir=folder) if os.path.isdir("/proc/self/fd") else
        tempfile.NamedTemporaryFile(dir=folder) as file,
    ):  # fmt: skip
        table, second = _collect(samples, _Spool(file))
        table = classes.number_classes(table, None if known is None else list(map(str, known)))
        for key, given in names.items():
            if len(given) != len(table.names.get(key, ())):
                raise LoaderError(f"{key} must name each of the samples' {key[:-6]}s.")
            table.names[key] = list(map(str, given))
        if second == "target_image":
            chosen = dataclasses.replace(chosen, mask_values="image")
        encoder = functools.partial(pool.encode_locally, workers)
        build.build(table, watch, chosen, folder, encoder, strict=strict).close()
    return folder


def _options(given: dict[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    if unknown := set(given) - {*names, *_NAMES}:
        known = ", ".join([*names, *_NAMES, "strict", "workers"])
        raise LoaderError(f"build_store has no option {printable(min(unknown))}. It has {known}.")
    scheme = given.get("landmark_scheme")
    if scheme is not None and scheme not in (*SCHEMES, "none"):
        given["landmark_scheme"] = os.path.abspath(scheme)
    return Options(**{key: value for key, value in given.items() if key in names})


class _Spool:
    """One file for all images that have none. It has no name where workers can reach it without."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        unnamed = isinstance(file.name, int)
        self._path = f"/proc/{os.getpid()}/fd/{file.fileno()}" if unnamed else file.name

    def locate(self, pixels: Any, is_mask: bool) -> Any:
        if isinstance(pixels, str | os.PathLike):
            return os.path.abspath(pixels)
        data = bytes(pixels) if isinstance(pixels, bytes | bytearray | memoryview) else None
        if data is None:
            data = _lossless(pixels, is_mask)
        offset = self.file.tell()
        self.file.write(data)
        # A later build must not take another spool's image at the same place for this one.
        return self._path, offset, len(data), xxhash.xxh3_128_digest(data)


def _lossless(pixels: Any, is_mask: bool) -> bytes:
    if not isinstance(pixels, Image.Image):
        pixels = Image.fromarray(_mask_array(pixels) if is_mask else _image_array(pixels))
    else:
        pixels = ImageOps.exif_transpose(pixels)
    out = io.BytesIO()
    if pixels.mode in ("1", "L", "P", "RGB", "RGBA", "LA"):
        pixels.save(out, "PNG", compress_level=1)
    else:
        pixels.save(out, "TIFF", compression="tiff_adobe_deflate")
    return out.getvalue()


def _mask_array(given: Any) -> np.ndarray:
    array = np.asarray(given)
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2 or array.dtype.kind not in "biu" or not array.size:
        raise ValueError(f"a mask must be H x W whole numbers, not {array.shape} {array.dtype}")
    return array.astype(np.uint8 if array.min() >= 0 and array.max() < 256 else np.int32)


def _image_array(given: Any) -> np.ndarray:
    array = np.asarray(given)
    is_tensor = not isinstance(given, np.ndarray)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise ValueError(f"an image must be H x W, H x W x C or C x H x W, not {array.shape}")
    if array.dtype == np.uint16:
        return np.rint(array / 257).astype(np.uint8)
    if array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
        return np.rint(array * 255.0).astype(np.uint8)
    if array.dtype != np.uint8:
        raise ValueError("an image must be uint8, uint16, or floats from 0 to 1 (not normalised)")
    return array


def _each(samples: Any) -> Iterator[Any]:
    if hasattr(samples, "__iter__"):
        return iter(samples)
    if hasattr(samples, "__len__") and hasattr(samples, "__getitem__"):
        return (samples[at] for at in range(len(samples)))
    raise LoaderError("build_store needs an iterable or a torch Dataset of samples.")


def _labels(sample: Mapping[str, Any]) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    for key in ("landmarks", "labelled", "attributes", "values", "box"):
        if key in sample:
            labels[key] = np.asarray(sample[key], np.float32).ravel()
    if "landmarks" in labels:
        shape = np.shape(sample["landmarks"])
        if not shape or not shape[0] or shape[1:] != (2,) and (shape[1:] or shape[0] % 2):
            raise ValueError(f"landmarks must be K x 2, not {shape}")
        known = labels.setdefault("labelled", np.ones(labels["landmarks"].size // 2))
        if known.size * 2 != labels["landmarks"].size:
            raise ValueError("labelled must have a flag for each landmark")
        labels["landmarks"] = np.where(np.repeat(known, 2), labels["landmarks"], 0)
    elif "labelled" in labels:
        raise ValueError("labelled needs landmarks")
    if "box" in labels and labels["box"].size != 4:
        raise ValueError("box must be x1, y1, x2, y2")
    if "label" in sample:
        label = np.asarray(sample["label"])
        if (
            label.size != 1
            or label.dtype.kind not in "Ubiuf"
            or label.dtype.kind == "f"
            and label % 1
        ):
            raise ValueError("label must be one whole number or name. Other numbers go in 'values'")
        if label.dtype.kind == "U":
            labels["class"] = label.item()
        else:
            labels["label"] = int(label.item())
    if "split" in sample:
        if sample["split"] not in SPLITS:
            raise ValueError("split must be train, val or test")
        labels["split"] = SPLITS.index(sample["split"])
    return labels


def _collect(samples: Any, spool: _Spool) -> tuple[Table, str | None]:
    found = Collector("samples", "python")
    files: dict[int, tuple[Any, Any]] = {}
    seconds = set()
    for line, sample in enumerate(_each(samples), 1):
        try:
            if isinstance(sample, tuple | list) and len(sample) == 2:
                sample = {"image": sample[0], "label": sample[1]}
            if not isinstance(sample, Mapping) or "image" not in sample:
                raise ValueError("it must be an (image, label) pair, or a dict with 'image'")
            if unknown := [key for key in sample if key not in _KEYS]:
                raise ValueError(f"{unknown[0]!r} is none of the keys {', '.join(_KEYS)}")
            labels = _labels(sample)
            own = {
                key: spool.locate(sample[key], key == "mask") for key in _PIXELS if key in sample
            }
            image = own.pop("image")
            seconds |= set(own)
            if len(seconds) > 1:
                raise ValueError("a store holds a mask or a target_image, not both")
        except (ValueError, TypeError) as error:
            raise LoaderError(f"Sample {line - 1}: {printable(error)}.") from None
        listed = os.fspath(sample["image"]) if isinstance(image, str) else f"sample {line - 1}"
        name = str(sample.get("path", listed))
        for key in own:
            labels["second"] = f"the {key} of {name}"
        files[line] = image, next(iter(own.values()), None)
        found.add(line, name, **labels)
    spool.file.flush()
    table = found.finish()
    if not len(table):
        raise LoaderError(
            "build_store got no usable samples. " + "".join(map(str, table.problems[:1]))
        )
    table.texts["file"] = [files[line][0] for line in table.lines.tolist()]
    if "second" in table.texts:
        table.texts["second_file"] = [files[line][1] for line in table.lines.tolist()]
    return table, seconds.pop() if "second" in table.texts else None
