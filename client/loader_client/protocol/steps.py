"""The file through which a dataset's callables reach the workers, and never a socket."""

import hashlib
import sys
from pathlib import Path

import msgspec

from loader_client.protocol import paths

# The attribute by which a function that was marked with `@op` is known.
OP_MARK = "_is_loader_op"
# These are the same in the workers, also where they are installed from a checkout.
_LIBRARIES = frozenset(
    ("loader_client", "loader_server", "torch", "torchvision", "timm", "albumentations")
)


class Steps(msgspec.Struct, frozen=True):
    """`functions` is a pickled list, with an entry for each Python step of the chain."""

    functions: bytes
    search_path: list[bytes]
    folder: bytes


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_of(digest: str) -> Path:
    return paths.runtime_folder() / f"{digest}.steps"


def own_modules() -> list[str]:
    """The loaded modules that are the user's own code: not Python's, and not installed."""
    others, found = _LIBRARIES | sys.stdlib_module_names | {"__main__", "__mp_main__"}, []
    for name, module in list(sys.modules.items()):
        own = vars(module) if type(module) is type(sys) else {}  # `getattr` wakes lazy modules.
        is_source = (file := str(own.get("__file__"))).endswith(".py") and "-packages/" not in file
        if is_source and own.get("__name__") == name and name.partition(".")[0] not in others:
            found.append(name)
    return found
