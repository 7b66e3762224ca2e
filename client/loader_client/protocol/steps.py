"""What both sides know of a dataset's callables, which reach the workers through a file."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from loader_client.protocol import paths

# The attribute by which a function that was marked with `@op` is known.
OP_MARK = "_is_loader_op"
# A worker imports these once, for all datasets whose steps use them.
LIBRARIES = ("torch", "torchvision", "timm", "albumentations")


class Steps(msgspec.Struct, frozen=True):
    """The content of the file.

    Attributes:
        functions: A pickled list of the steps' callables, but for the spares.
        spares: Such a list, by the step's number, for each step that native ops usually replace.
            They are kept apart because loading one would import its library.
        libraries: The file from which the trainer imported each of the `LIBRARIES` that are used.
    """

    functions: bytes
    spares: dict[int, bytes]
    libraries: dict[str, bytes]
    search_path: list[bytes]
    folder: bytes


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_of(digest: str) -> Path:
    return paths.runtime_folder() / f"{digest}.steps"


def derives(item: object, module: str, *names: str) -> bool:
    """Return whether it is an instance of a class of this module, with one of the names if any."""
    kinds = () if isinstance(item, type) else type(item).__mro__
    found = {kind.__name__ for kind in kinds if str(kind.__module__).startswith(module)}
    return bool(found.intersection(names) if names else found)


def parts_of(item: Any, is_container: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield a transform, and all that it holds if it is a library's container."""
    yield item
    for part in getattr(item, "transforms", ()) if is_container(item) else ():
        yield from parts_of(part, is_container)
