"""`ZmqDataset`: batches from a loader server, as a torch `IterableDataset`."""

import copy
import dataclasses
import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loader_client import arguments
from loader_client.delivery import batch
from loader_client.ops._base import Op, check_limits
from loader_client.order import trainers
from loader_client.order.epochs import Epochs
from loader_client.order.passes import Pass
from loader_client.order.permutations import Order
from loader_client.order.sampler_view import SamplerView
from loader_client.protocol import limits, untyped
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.untyped import Message
from loader_client.recipes.convert import as_ops
from loader_client.transport import servers
from loader_client.transport.session import Recipe, Session

_FIXED = frozenset(
    ("source", "shuffle", "seed", "drop_last", "split", "weights", "sampler", "batch_sampler")
    + ("rank", "world_size", "fields", "device", "dtype", "memory_format", "prefetch", "timeout")
)


@dataclasses.dataclass(frozen=True)
class Info:
    """What the store holds. `classes[label]` names a class."""

    classes: list[str]
    attribute_names: list[str]
    value_names: list[str]
    num_landmarks: int
    landmark_scheme: str | None
    skipped: int
    encoding: str
    max_side: int

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class ZmqDataset(torch.utils.data.IterableDataset[Any]):
    """Whole batches from a path, a server's address, several addresses or "ray:NAME".

    Iterate it directly: each pass is the next epoch. docs/dataset.md has the arguments.
    """

    # Trainers read it wherever they find a `sampler`.
    batch_sampler = None
    _counted: int | None = None

    def __init__(
        self,
        source: str | os.PathLike[str] | Sequence[str],
        transform: Any = None,
        *,
        batch_size: int = 64,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        split: str | None = None,
        indices: Any = None,
        weights: Any = None,
        sampler: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        fields: Sequence[str] | None = None,
        device: Any = None,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        prefetch: int | None = None,
        timeout: float = 60.0,
        server_args: Sequence[Any] = (),
        keys: str | os.PathLike[str] | None = None,
    ) -> None:
        if sampler is not None and (shuffle or weights is not None):
            raise LoaderError("A sampler gives the order, so leave out shuffle and weights.")
        if memory_format not in (torch.contiguous_format, torch.channels_last):
            raise LoaderError(
                "memory_format must be torch.contiguous_format or torch.channels_last."
            )
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise LoaderError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if split not in (None, *untyped.SPLITS):
            raise LoaderError(f"split must be one of {', '.join(untyped.SPLITS)}, not {split!r}.")
        ranks = (
            None if rank is None else arguments.whole("rank", rank, 0, 2**20),
            None if world_size is None else arguments.whole("world_size", world_size, 1, 2**20),
        )
        seed = arguments.whole("seed", seed, -(2**63), 2**64 - 1) % 2**64
        batch_size, target = _batch_size(batch_size), arguments.device_of(device)
        self._use(transform)
        spec: Message = {
            "name": f"{os.path.basename(sys.argv[0]) if sys.argv else ''} (pid {os.getpid()})",
            "dtype": arguments.dtype_name(dtype),
            "channels_last": memory_format == torch.channels_last,
            "fields": arguments.field_names(fields),
            "prefetch": None
            if prefetch is None
            else arguments.whole("prefetch", prefetch, 1, 1000),
            "shared": sys.platform == "linux",
            "levels": target.type == "cuda",
            "probe": isinstance(source, list | tuple) or str(source).startswith("ray:"),
        }
        key_folder = None if keys is None else Path(keys).absolute()
        found = servers.find(source, server_args, timeout)
        self._session, self._split = Session(found, spec, timeout, key_folder, target), split
        weakref.finalize(self, self._session.close)
        try:
            batch.IN_USE[self] = self._session.specify(self._chain, batch_size).traits
            self._indices, part, count = self._part(indices)
            cumulative = None if weights is None else arguments.cumulative_weights(weights, count)
        except BaseException:
            self.close()
            raise
        self.info = Info(**{name: self._greeting["info"].get(name) for name in untyped.INFO_FIELDS})
        order = Order(
            count, part, bool(shuffle), cumulative, seed, batch_size, bool(drop_last), 0, 1
        )
        data = self._greeting["fingerprint"]
        self._epochs = Epochs(order, data, ranks, sampler)
        if altered := [
            word for word in ("shrunk", "recompressed") if word in self._greeting["altered"]
        ]:
            warnings.warn(
                f"The store has {' and '.join(altered)} its images. For scores that you report, "
                'use --encoding original: server_args=["--encoding", "original"].',
                stacklevel=2,
            )

    @property
    def _greeting(self) -> Message:
        assert self._session.greeting is not None
        return self._session.greeting

    def _column(self, name: str) -> np.ndarray | None:
        values = self._session.query({"type": "column", "name": name}).get("values")
        if values is not None and (
            type(values) is not bytes or len(values) != 8 * self._greeting["count"]
        ):
            raise untyped.Malformed(f"the server's {name} column is of the wrong size")
        return None if values is None else np.frombuffer(values, "<i8")

    def _part(self, indices: Any) -> tuple[np.ndarray | None, np.ndarray | None, int]:
        """The indices as an array, the samples in use, and how many those are. None means all."""
        part = numbers = None
        if indices is not None:
            part = numbers = arguments.sample_numbers("indices", indices, self._greeting["count"])
        if self._split is not None:
            if (column := self._column("split")) is None:
                raise LoaderError(
                    "split needs a partition file, and this data has none. Join one with "
                    'server_args=["--list", FILE], or pass indices.'
                )
            chosen = column == untyped.SPLITS.index(self._split)
            part = np.flatnonzero(chosen) if part is None else part[chosen[part]]
        if part is not None and not len(part):
            raise LoaderError("split and indices leave no samples.")
        return numbers, part, self._greeting["count"] if part is None else len(part)

    def _use(self, transform: Any) -> None:
        self._chain, self._transform, self._may_change = _checked(transform), transform, False

    def set_transform(self, ops: Any) -> None:
        """Use these ops from the next pass on."""
        self._use(ops)

    @property
    def transform(self) -> Any:
        """As it was given. Assign it, or change it in place, for the next pass."""
        self._may_change = True
        return self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._use(transform)
        self._may_change = True

    @property
    def indices(self) -> np.ndarray | None:
        """The sample numbers given, read-only, or None for all. Assign them for the next pass."""
        if self._indices is not None:
            self._indices.flags.writeable = False
        return self._indices

    @indices.setter
    def indices(self, indices: Any) -> None:
        numbers, part, count = self._part(indices)
        if self._epochs.settings.cumulative_weights is not None and count != self.num_samples:
            raise LoaderError(
                f"weights has {self.num_samples} entries, and these indices leave {count} samples. "
                "Make a new ZmqDataset with both."
            )
        self._epochs.change(part=part, count=count)
        self._indices = numbers

    @property
    def batch_size(self) -> int:
        """Samples in each rank's batch. Assign it for the next pass."""
        return self._epochs.settings.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._epochs.change(batch_size=_batch_size(batch_size))

    @property
    def drop_last(self) -> Any:
        return vars(self).get("drop_last", self._epochs.settings.drop_last)

    @property
    def sampler(self) -> Any:
        """What trainers expect of a `DataLoader`'s sampler. Its `set_epoch` is ours."""
        return vars(self).get("sampler", SamplerView(self.set_epoch, self._epochs))

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep anything under these names, also before it calls our __init__.
        is_early = name in ("transform", "indices", "batch_size") and "_epochs" not in vars(self)
        if name == "epoch" and type(self) is ZmqDataset:
            warnings.warn("Assigning epoch changes no batch. Call set_epoch.", stacklevel=2)
        if name not in _FIXED and not is_early:
            return super().__setattr__(name, value)
        if type(self) is ZmqDataset:
            warnings.warn(
                f"Assigning {name} changes no batch: only transform, indices and batch_size can be "
                f"assigned. Pass {name}= to a new ZmqDataset.",
                stacklevel=2,
            )
        vars(self)[name] = value

    @property
    def num_samples(self) -> int:
        """Samples in use, over all ranks."""
        return self._epochs.settings.count

    def __len__(self) -> int:
        length = self._epochs.length()
        if trainers.is_lightning_counting():
            self._counted = length
        return length

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._session, self._epochs, self._prepare_pass)

    def _prepare_pass(self) -> Recipe:
        order = self._epochs.order()
        trainers.refuse_second_split(lambda: order.world_size)
        trainers.check_wrappers(self._counted, self._epochs.length, self._session.notices)
        if self._may_change:
            self._chain = _checked(self._transform)
        recipe = self._session.specify(self._chain, order.batch_size)
        batch.IN_USE[self] = recipe.traits
        return recipe

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. The epoch of a loaded state keeps its place."""
        trainers.refuse_second_split(lambda: self._epochs.order().world_size)
        self._epochs.set_epoch(arguments.whole("epoch", epoch, 0, 2**62))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded. Any rank's state restores all ranks."""
        return self._epochs.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved place, with its seed. `world_size` and `batch_size` may differ."""
        with self._session.lock:
            self._epochs.load(state)

    def paths(self, indices: Any) -> list[str]:
        """The paths, as listed, of these sample numbers, such as `batch["index"]`."""
        numbers = arguments.sample_numbers("indices", indices, self._greeting["count"])
        paths: list[str] = []
        for at in range(0, len(numbers), limits.PATHS_AT_ONCE):
            asked = numbers[at : at + limits.PATHS_AT_ONCE]
            answer = self._session.query(
                {"type": "column", "name": "paths", "indices": asked.tobytes()}
            )
            values = untyped.field(answer, "values", list)
            if len(values) != len(asked) or not all(type(path) is bytes for path in values):
                raise untyped.Malformed("the server's paths are not those asked for")
            paths += map(os.fsdecode, values)
        return paths

    def labels(self) -> torch.Tensor:
        """The class of each sample in use, as int64."""
        if (column := self._column("label")) is None:
            raise LoaderError("This data has no classes.")
        part = self._epochs.settings.part
        return torch.from_numpy(column.copy() if part is None else column[part])

    def stats(self) -> dict[str, float]:
        """Totals since the dataset was made."""
        return self._session.stats()

    def close(self) -> None:
        """Leave the server. Batches in hand stay intact."""
        self._session.close()

    def __enter__(self) -> "ZmqDataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Even a shallow copy goes on by itself."""
        return vars(self) | {name: copy.copy(vars(self)[name]) for name in ("_session", "_epochs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weakref.finalize(self, self._session.close)


def _batch_size(value: Any) -> int:
    return arguments.whole("batch_size", value, 1, limits.BATCH_SAMPLES)


def _checked(transform: Any) -> tuple[Op, ...]:
    chain = as_ops(transform)
    check_limits(chain)
    return chain
