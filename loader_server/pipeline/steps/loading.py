"""Load a dataset's callables. This is the one module of the server that unpickles."""

import contextlib
import importlib
import importlib.util
import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from loader_client.protocol import steps
from loader_client.protocol.errors import LoaderError, printable
from loader_server import machine, plugins
from loader_server.workers import progress


def read(digest: str) -> steps.Steps:
    try:
        content = steps.file_of(digest).read_bytes()
    except OSError:
        content = b""
    if steps.digest_of(content) != digest:
        raise LoaderError(
            f"The file of this dataset's Python steps, {printable(steps.file_of(digest))}, is gone "
            "or was changed. Make the dataset anew."
        )
    return msgspec.msgpack.decode(content, type=steps.Steps)


def import_libraries(digest: str) -> None:
    """Import the large libraries that the steps use, once for all forks of this worker.

    None of the user's code runs here. If an import fails, loading the steps reports that.
    """
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or its import asks the network for news.
    with progress.preparing():
        for name, file in read(digest).libraries.items():
            with contextlib.suppress(Exception):
                found = importlib.util.find_spec(name) if name in steps.LIBRARIES else None
                if name == "torch" or found and found.origin == os.fsdecode(file):
                    importlib.import_module(name)


def load(digest: str, names: list[str]) -> tuple[list[Callable[..., Any]], list[Any]]:
    """Return a callable for each of the steps' `names`, and all objects that they are made of.

    The process takes on the trainer's `sys.path` and working folder for good.
    """
    shipped, offered = read(digest), dict(plugins.LOADED)
    sys.path[:] = dict.fromkeys([*map(os.fsdecode, shipped.search_path), *sys.path])
    with contextlib.suppress(OSError):
        os.chdir(shipped.folder)
    importlib.invalidate_caches()
    machine.keep_freed_memory()
    unpickler = pickle.Unpickler(io.BytesIO(shipped.functions))
    try:
        importlib.import_module("torch")
        functions = unpickler.load()
    except (Exception, SystemExit) as error:
        raise LoaderError(
            f"The workers cannot load the Python steps ({', '.join(dict.fromkeys(names))}):\n"
            f"{plugins.traceback_of(error)}"
        ) from None
    plugins.LOADED.update(offered)  # An imported `@op` must not take a plugin's place.
    if len(functions) != len(names):
        raise LoaderError("The file of Python steps is not that of these ops.")
    return functions, list(unpickler.memo.copy().values())
