"""A torch `Dataset` as a source. An `ImageFolder` becomes a list of its files."""

import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from PIL import Image

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.steps import derives

_MODULE = "torchvision.datasets.folder"
# An ImageFolder applies no EXIF rotation, drops alpha, and keeps the upper half of 16-bit colours.
FLAGS = ("--assume", "exif=ignore", "--assume", "alpha=drop", "--assume", "pixels=rgb")
_THROUGH_A_STORE = (
    "Our DataLoader runs it unchanged:\n"
    "  from loader_client import DataLoader\n"
    "Or let it return its images and labels without a random transform, store those once, and "
    "pass the store's folder as the source:\n"
    "  from loader_server import build_store\n"
    '  build_store(dataset, "my-store")\n'
    '  ZmqDataset("my-store", transform)'
)


def is_dataset(source: object) -> bool:
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    is_plain = isinstance(source, str | bytes | list | tuple | dict)
    return is_indexed and not is_plain or derives(source, "", "Dataset")


def _loads_tensors(dataset: Any) -> bool:
    """Return whether its loader is one of torchvision's decoders, and not Pillow."""
    from torchvision.io import decode_image, read_image

    return dataset.loader in (decode_image, read_image)


def _check(dataset: Any) -> None:
    kind, name = type(dataset), type(dataset).__name__
    if not derives(dataset, _MODULE, "ImageFolder"):
        advice = "For part of an ImageFolder, pass that, and indices=. " if name == "Subset" else ""
        raise LoaderError(
            f"source is a {name}, and we read the files only of an ImageFolder or a Hugging Face "
            f"Dataset. {advice}{_THROUGH_A_STORE}"
        )
    is_stock = getattr(dataset.loader, "__module__", None) == _MODULE or _loads_tensors(dataset)
    if kind.__getitem__.__module__ != _MODULE or not is_stock:
        raise LoaderError(
            f"This {name} has a __getitem__ or a loader of its own. {_THROUGH_A_STORE}"
        )
    if dataset.target_transform is not None:
        raise LoaderError(
            f"This {name} has a target_transform, which would not run. Leave it out, and apply it "
            'to batch["label"], or give the dataset to loader_client.DataLoader.'
        )


def _check_pixels(path: str, loads_tensors: bool) -> None:
    """Refuse a file of which an `ImageFolder` gives other pixels than we do."""
    if not loads_tensors and str(path).lower().endswith((".jpg", ".jpeg")):
        return
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            # Pillow calls 16-bit colours RGB too, and only their raw mode tells.
            mode = "RGB;16" if any("RGB;16B" in str(tile[3]) for tile in image.tile) else image.mode
    except Exception:  # Pillow raises errors of many types, and the build reports a damaged file.
        return
    if loads_tensors and mode != "RGB":
        raise LoaderError(
            f"{printable(path)} has the mode {mode}, which torchvision's decoder keeps, and our "
            "images are 8-bit RGB. To get those, leave out the ImageFolder's loader=, and begin "
            "its transform with PILToTensor()."
        )
    if mode.startswith(("I", "F")):
        raise LoaderError(
            f"{printable(path)} has more than 8 bits of grey, and an ImageFolder turns every "
            "value above 255 white. To read the whole range, pass the folder's path as the "
            "source. To keep the ImageFolder's pixels, give it to build_store without a "
            "transform, and pass that store."
        )


def transform_of(dataset: Any) -> Any:
    """Return its transform, which starts from a tensor if its loader gives one."""
    from torchvision.transforms import PILToTensor

    return [PILToTensor(), dataset.transform] if _loads_tensors(dataset) else dataset.transform


def list_of(dataset: Any) -> Path:
    """Return a list of the dataset's files, named after its content, so its store stays fresh."""
    _check(dataset)
    content = "".join(
        json.dumps({"image": os.path.abspath(path), "label": int(label)}) + "\n"
        for path, label in dataset.samples
    ).encode()
    digest = hashlib.sha256(content + dataset.loader.__name__.encode()).hexdigest()
    file = paths.cache_home() / "image-folders" / f"{digest[:16]}.jsonl"
    try:
        if not file.exists():
            for path, _ in dataset.samples:
                _check_pixels(path, _loads_tensors(dataset))
            paths.make_private(file.parent)
            with tempfile.NamedTemporaryFile(dir=file.parent) as draft:
                draft.write(content)
                draft.flush()
                os.link(draft.name, file)
    except FileExistsError:
        pass  # Another rank was first.
    except OSError as error:
        raise LoaderError(
            f"The ImageFolder's list cannot be written to {printable(file.parent)}: "
            f"{error.strerror}. Set XDG_CACHE_HOME to a folder with room."
        ) from None
    return file
