"""Load a dataset's callables, and seed them. This is the server's one module that unpickles."""

import contextlib
import gc
import importlib
import importlib.util
import io
import os
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from loader_client.protocol import hashing, steps
from loader_client.protocol.errors import LoaderError, printable
from loader_server import machine, plugins
from loader_server.pipeline.operations.custom import seed_libraries
from loader_server.workers import progress


def _read(digest: str) -> steps.Steps:
    with contextlib.suppress(OSError):
        if steps.digest_of(content := steps.file_of(digest).read_bytes()) == digest:
            return msgspec.msgpack.decode(content, type=steps.Steps)
    raise LoaderError(
        f"The file of this dataset's Python steps, {printable(steps.file_of(digest))}, is gone "
        "or was changed. Make the dataset anew."
    )


def import_libraries(digest: str) -> None:
    """Import the large libraries that the steps use, once for all forks of this worker.

    None of the user's code runs here. If an import fails, loading the steps reports that.
    """
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or its import asks the network for news.
    libraries = _read(digest).libraries
    gc.disable()  # Imports leave little garbage, and looking for it takes a fifth of their time.
    with progress.preparing():
        for name in (name for name in steps.LIBRARIES if name in libraries):
            with contextlib.suppress(Exception):
                found = importlib.util.find_spec(name)
                if found and found.origin == os.fsdecode(libraries[name]):
                    importlib.import_module(name)
    gc.enable()


def load(digest: str, names: list[str]) -> tuple[list[Any], list[Any]]:
    """Return a callable for each of the steps' `names`, and all objects that they are made of.

    A spare, which runs only if a native end cannot, stays bytes until `load_spare`. The process
    takes on the trainer's `sys.path` and working folder for good.
    """
    shipped, offered = _read(digest), dict(plugins.LOADED)
    sys.path[:] = dict.fromkeys([*map(os.fsdecode, shipped.search_path), *sys.path])
    with contextlib.suppress(OSError):
        os.chdir(shipped.folder)
    importlib.invalidate_caches()
    machine.keep_freed_memory()
    unpickler = pickle.Unpickler(io.BytesIO(shipped.functions))
    try:
        functions = unpickler.load()
    except (Exception, SystemExit) as error:
        raise LoaderError(
            f"The workers cannot load the Python steps ({', '.join(dict.fromkeys(names))}):\n"
            f"{plugins.traceback_of(error)}"
        ) from None
    plugins.LOADED.update(offered)  # An imported `@op` must not take a plugin's place.
    for number, spare in sorted(shipped.spares.items()):
        functions.insert(number, spare)
    if len(functions) != len(names):
        raise LoaderError("The file of Python steps is not that of these ops.")
    return functions, list(unpickler.memo.copy().values())


def load_spare(spare: bytes) -> Callable[..., Any]:
    return pickle.loads(spare)[0]


class Generators:
    """All that the steps may draw from, so that a sample repeats after a crash.

    These are the libraries' global generators, and those among the `objects` of the steps.
    `transforms` are those of Albumentations, which share one pair.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        theirs = (item for item in objects if steps.derives(item, "albumentations"))
        self.transforms = [item for item in theirs if hasattr(item, "set_random_state")]
        shared = {id(_core(value)) for item in self.transforms for value in vars(item).values()}
        kinds: tuple[type, ...] = random.Random, np.random.BitGenerator, np.random.RandomState
        kinds += (sys.modules["torch"].Generator,) if "torch" in sys.modules else ()
        found = {id(item): item for item in map(_core, objects) if isinstance(item, kinds)}
        self._held: list[Any] = [item for key, item in found.items() if key not in shared]

    def seed(self, key: int) -> None:
        seed_libraries(key >> 32)
        for number, generator in enumerate(self._held):
            seed = hashing.key(key, number)
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(seed).state
            elif isinstance(generator, np.random.RandomState):
                generator.seed(np.random.SeedSequence(seed).generate_state(2))
            else:
                getattr(generator, "manual_seed", generator.seed)(seed)
        if self.transforms:
            pair = np.random.default_rng([key, 1]), random.Random(key)
            for transform in self.transforms:
                transform.set_random_state(*pair)


def _core(item: object) -> object:
    """Return a `Generator`'s bit generator, which numpy 1 does not pickle as an object."""
    return item.bit_generator if isinstance(item, np.random.Generator) else item
