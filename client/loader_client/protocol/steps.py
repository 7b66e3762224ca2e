"""The file through which a dataset's callables reach the workers, and never a socket."""

import hashlib
from pathlib import Path

import msgspec

from loader_client.protocol import paths

# The attribute by which a function that was marked with `@op` is known.
OP_MARK = "_is_loader_op"
# A worker imports these once, for all datasets whose steps use them.
LIBRARIES = ("torch", "torchvision", "timm", "albumentations")


class Steps(msgspec.Struct, frozen=True):
    """`functions` is a pickled list, with an entry for each Python step of the chain.

    `libraries` has the file from which the trainer imported each of the `LIBRARIES` that it uses.
    """

    functions: bytes
    libraries: dict[str, bytes]
    search_path: list[bytes]
    folder: bytes


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_of(digest: str) -> Path:
    return paths.runtime_folder() / f"{digest}.steps"
