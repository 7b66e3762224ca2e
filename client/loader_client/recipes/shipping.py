"""Write a chain's callables where its workers can load them, and keep that file while in use."""

import contextlib
import fcntl
import io
import os
import sys
from collections.abc import Sequence

import msgspec

from loader_client.ops import Op
from loader_client.ops.contract import flatten, python_steps
from loader_client.ops.converted import HandOver
from loader_client.protocol import limits, paths, steps
from loader_client.protocol.errors import LoaderError, printable
from loader_client.recipes.pickling import Unpicklable, pickled


def packed(chain: Sequence[Op]) -> bytes:
    """Return the content of the chain's file. It is empty for a chain without Python steps."""
    if not (found := python_steps(chain)):
        return b""
    names = ", ".join(dict.fromkeys(step.name for step in found))
    try:
        functions = pickled([vars(step)["function"] for step in found])
    except Unpicklable as error:
        cause = error
        for step in reversed(found):
            try:
                pickled(vars(step)["function"])
            except Unpicklable as of_step:
                names, cause = step.name, of_step
        raise LoaderError(
            f"The Python step {names} cannot be handed to the workers: {cause}"
        ) from None
    if len(functions) > limits.STEPS_BYTES:
        raise LoaderError(
            f"The Python steps ({names}) hold {len(functions) >> 20} MiB, past the limit of "
            f"{limits.STEPS_BYTES >> 20} MiB. Let them load large data at their first call."
        )
    used = {name for name in steps.LIBRARIES if name.encode() in functions}
    if any(isinstance(op, HandOver) and op.form != "pil" for op in flatten(chain)):
        used.add("torch")
    files = {name: getattr(sys.modules.get(name), "__file__", "") for name in sorted(used)}
    libraries = {name: os.fsencode(file) for name, file in files.items()}
    search_path = [os.fsencode(os.path.abspath(entry)) for entry in sys.path]
    folder = os.fsencode(os.getcwd())
    return msgspec.msgpack.encode(steps.Steps(functions, libraries, search_path, folder))


def hold(content: bytes) -> io.FileIO:
    """Write the file, and return it with a lock that ranks share. It stays while any holds it."""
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
