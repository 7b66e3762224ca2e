"""Load a dataset's callables. This is the one module of the server that unpickles."""

import contextlib
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import msgspec

from loader_client.protocol import steps
from loader_client.protocol.errors import LoaderError, printable
from loader_server import machine, plugins
from loader_server.pipeline.steps.seeding import Generators
from loader_server.workers import progress

# The modules that were loaded before any step. Of the others, a dataset may have its own version.
_AT_FIRST: set[str] = set()


def _read(digest: str) -> steps.Steps:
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


def _forget_earlier_steps() -> None:
    if not _AT_FIRST:
        _AT_FIRST.update(sys.modules)
    for name in set(steps.own_modules()) - _AT_FIRST:
        del sys.modules[name]
    importlib.invalidate_caches()
    # cloudpickle would give an earlier dataset's class the methods, and globals, of this one's.
    vars(cloudpickle.cloudpickle).get("_DYNAMIC_CLASS_TRACKER_BY_ID", {}).clear()


class Loaded:
    """`functions` has one for each of the steps, whose `names` are for messages."""

    def __init__(self, digest: str, names: list[str]) -> None:
        self._steps = _read(digest)
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or its import asks the network for news.
        unpickler = pickle.Unpickler(io.BytesIO(self._steps.functions))
        offered = dict(plugins.LOADED)
        _forget_earlier_steps()
        machine.keep_freed_memory()
        try:
            with progress.preparing(), self.at_home():
                importlib.import_module("torch")
                self.functions: list[Callable[..., Any]] = unpickler.load()
        except (Exception, SystemExit) as error:
            raise LoaderError(
                f"The workers cannot load the Python steps ({', '.join(dict.fromkeys(names))}):\n"
                f"{plugins.traceback_of(error)}"
            ) from None
        finally:
            plugins.LOADED.clear()  # An imported `@op` is not on offer to other clients.
            plugins.LOADED.update(offered)
        if len(self.functions) != len(names):
            raise LoaderError("The file of Python steps is not that of these ops.")
        self.generators = Generators(list(unpickler.memo.copy().values()))

    @contextlib.contextmanager
    def at_home(self) -> Iterator[None]:
        """With the trainer's `sys.path` and working folder."""
        search_path, folder = sys.path[:], os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        try:
            sys.path[:0] = map(os.fsdecode, self._steps.search_path)
            with contextlib.suppress(OSError):
                os.chdir(self._steps.folder)
            yield
        finally:
            sys.path[:] = search_path
            os.fchdir(folder)
            os.close(folder)
