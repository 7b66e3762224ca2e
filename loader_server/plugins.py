"""The user's own ops: functions marked with `@op`, in files that `--plugin` names."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.steps import OP_MARK
from loader_server import machine

_Function = TypeVar("_Function", bound=Callable[..., object])
LOADED: dict[str, Callable[..., object]] = {}


def op(function: _Function) -> _Function:
    """Mark `function(sample, rng, **params)` as one that takes the whole sample.

    Pass it in `transform` or, from a `--plugin`, name it as `ops.Custom("function", **params)`.
    """
    with contextlib.suppress(AttributeError):  # A bound method takes no mark.
        setattr(function, OP_MARK, True)
    LOADED[function.__name__] = function
    return function


class Plugin(NamedTuple):
    """A plugin's text. It is read once, so that all workers run the same, also after an edit."""

    module: str
    file: str
    source: bytes


def find(name: str) -> Plugin:
    """Read a file, or a module on the path or in the working folder. None of it is run yet."""
    if name.endswith(".py") or os.sep in name:
        module, file = Path(name).stem, os.path.abspath(name)
    else:
        module, file = name, ""
        folders = [os.getcwd(), *sys.path]
        for depth, part in enumerate(name.split(".")):
            spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
            if spec is None and part and not depth:
                spec = importlib.util.find_spec(part)
            file = spec and spec.origin or ""
            folders = list(spec and spec.submodule_search_locations or [])
    try:
        return Plugin(module, file, Path(file).read_bytes())
    except OSError:
        raise LoaderError(f"--plugin {printable(name)} is no Python file or module.") from None


def find_all(names: Iterable[str]) -> list[Plugin]:
    return [find(name) for name in names]


def digest(plugins: list[Plugin]) -> str:
    digests = sorted(hashlib.sha256(plugin.source).digest() for plugin in plugins)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def load(plugin: Plugin) -> None:
    is_package = Path(plugin.file).name == "__init__.py"
    sys.path.append(str(Path(plugin.file).parents[plugin.module.count(".") + is_package]))
    module = types.ModuleType(plugin.module)
    module.__file__ = plugin.file
    module.__package__ = plugin.module if is_package else plugin.module.rpartition(".")[0]
    if is_package:
        module.__path__ = [os.path.dirname(plugin.file)]
    sys.modules.setdefault(plugin.module, module)
    machine.keep_freed_memory()  # A plugin makes several arrays for each sample.
    before = dict(LOADED)
    try:
        exec(compile(plugin.source, plugin.file, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise LoaderError(
            f"The plugin {printable(plugin.file)} failed to load:\n{traceback_of(error)}"
        ) from None
    for name, function in before.items():
        if LOADED[name].__module__ != function.__module__:
            raise LoaderError(f"Two plugins have an op called {name}. Rename one.")


def traceback_of(error: BaseException) -> str:
    """Return the traceback from the user's own code down."""
    frame = error.__traceback__
    while frame and str(frame.tb_frame.f_globals.get("__name__")).startswith("loader_server."):
        frame = frame.tb_next
    return printable_lines("".join(traceback.format_exception(type(error), error, frame)).rstrip())
