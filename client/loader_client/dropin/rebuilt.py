"""The warning for a loader that a library has rebuilt as torch's own, from its attributes."""

import ctypes
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

_WARNING = (
    "A loader_client.DataLoader was rebuilt as torch's DataLoader, so it gives the same batches at "
    "torch's speed. With Accelerate, use loader_client.integrations.accelerate.prepare and "
    "loader_client.integrations.accelerate.skip_first_batches. With Hugging Face's Trainer, use "
    "loader_client.integrations.transformers.Trainer."
)


class WarningCollate:
    """A `collate_fn` that stands for `function`, and warns once if torch's own loader calls it.

    Our loader calls `function` directly. Attributes are read and written on `function`, because
    trainers keep state on their collators.
    """

    __slots__ = ("__weakref__", "_warned", "function")
    function: Callable[..., Any]
    _warned: ctypes.c_bool

    def __init__(self, function: Callable[..., Any], warned: ctypes.c_bool | None = None) -> None:
        if isinstance(function, WarningCollate):
            function = function.function
        if warned is None:
            # The flag is in shared memory, since each epoch's workers are new processes.
            warned = multiprocessing.RawValue(ctypes.c_bool)
        self.function, self._warned = function, warned

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "torch.utils.data._utils.fetch" and not self._warned.value:
            self._warned.value = True
            warnings.warn_explicit(_WARNING, UserWarning, "loader_client", 0)
        return self.function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self.function, name, value)

    def __eq__(self, other: object) -> bool:
        return self.function == (other.function if isinstance(other, WarningCollate) else other)

    def __hash__(self) -> int:
        return hash(self.function)

    def __repr__(self) -> str:
        return repr(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started.
        return WarningCollate, (self.function, self._warned if get_spawning_popen() else None)
