"""Write a chain's callables where its workers can load them, and keep that file while in use."""

import contextlib
import fcntl
import io
import marshal
import os
import sys
import threading
import types
from collections.abc import Sequence

import cloudpickle
import msgspec

from loader_client.ops._base import Op
from loader_client.ops._python import python_steps
from loader_client.protocol import limits, paths, steps
from loader_client.protocol.errors import LoaderError, printable

_REGISTRY = threading.Lock()


def _fill(item: object, attributes: dict[str, object]) -> None:
    vars(item).update(attributes)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: object) -> object:
        if isinstance(item, types.CodeType):
            # cloudpickle would drop a function's file name, which its tracebacks need. Later
            # versions of the format give other bytes as reference counts change.
            return marshal.loads, (marshal.dumps(item, 2),)
        if isinstance(left := getattr(type(item), "_kept_from_steps", None), frozenset):
            # A step may be a method of the dataset, or of what holds the dataset.
            attributes = {name: value for name, value in vars(item).items() if name not in left}
            return object.__new__, (type(item),), attributes, None, None, _fill
        return super().reducer_override(item)


def _dumps(functions: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(functions)
    return file.getvalue()


def _pickled(functions: object) -> bytes:
    """The user's own modules go by value where they can. Workers then run the trainer's version of
    them, with the globals that it has set, and their generators can be seeded.
    """
    with _REGISTRY, contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        for name in set(steps.own_modules()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module := sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return _dumps(functions)
    return _dumps(functions)


def packed(chain: Sequence[Op]) -> bytes:
    """The content of the chain's file. It is empty for a chain without Python steps."""
    if not (found := python_steps(chain)):
        return b""
    try:
        functions = _pickled([vars(step)["function"] for step in found])
    except Exception as error:
        name, cause = "a step", error
        for step in reversed(found):
            try:
                _pickled(vars(step)["function"])
            except Exception as own:
                name, cause = step.name, own
        raise LoaderError(
            f"The Python step {name} cannot be handed to the workers: {printable(repr(cause))}. "
            "Let it make such an object at its first call, and not hold or refer to one."
        ) from None
    if len(functions) > limits.STEPS_BYTES:
        names = ", ".join(dict.fromkeys(step.name for step in found))
        raise LoaderError(
            f"The Python steps ({names}) hold {len(functions) >> 20} MiB, past the limit of "
            f"{limits.STEPS_BYTES >> 20} MiB. Let them load large data at their first call."
        )
    search_path = [os.fsencode(os.path.abspath(each)) for each in sys.path]
    return msgspec.msgpack.encode(steps.Steps(functions, search_path, os.fsencode(os.getcwd())))


def hold(content: bytes) -> io.FileIO:
    """The file, with a lock that ranks share. It stays until the last of them has closed it."""
    path = steps.file_of(steps.digest_of(content))
    try:
        while True:
            file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
            with contextlib.ExitStack() as stack:
                stack.callback(file.close)
                fcntl.flock(file, fcntl.LOCK_SH)
                if (found := os.fstat(file.fileno())).st_nlink:
                    rest = memoryview(content)[: 0 if found.st_size == len(content) else None]
                    while rest:
                        rest = rest[file.write(rest) :]
                    stack.pop_all()
                    return file
    except OSError as error:
        raise LoaderError(
            f"The Python steps cannot be written to {printable(path.parent)}: {error.strerror}. "
            "Make room there, or set XDG_RUNTIME_DIR."
        ) from None


def sweep() -> None:
    """Delete the files that no dataset holds."""
    with contextlib.suppress(OSError, LoaderError):
        for path in paths.runtime_folder().glob("*.steps"):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink:
                    path.unlink()
