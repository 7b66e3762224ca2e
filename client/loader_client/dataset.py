"""`ZmqDataset`: batches from a loader server, as a torch `IterableDataset`."""

import dataclasses
import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loader_client import arguments, batch, grid, limits, protocol, servers
from loader_client.connection import Connection
from loader_client.cuda import Uploader
from loader_client.errors import LoaderError
from loader_client.fetcher import Fetcher
from loader_client.link import Ticket
from loader_client.ops._base import Op, check_limits, to_plain
from loader_client.ops._convert import as_ops
from loader_client.order import Order, Step
from loader_client.place import Place
from loader_client.protocol import Message
from loader_client.tensors import Host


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
        if split not in (None, *protocol.SPLITS):
            raise LoaderError(f"split must be one of {', '.join(protocol.SPLITS)}, not {split!r}.")
        self._ranks = (
            None if rank is None else arguments.whole("rank", rank, 0, 2**20),
            None if world_size is None else arguments.whole("world_size", world_size, 1, 2**20),
        )
        self._place = Place(arguments.whole("seed", seed, -(2**63), 2**64 - 1) % 2**64)
        self._chain = self._next_chain = _checked(transform)
        self._sampler, self._timeout = sampler, timeout
        self._device, self._dtype = arguments.device_of(device), dtype
        self._keys = None if keys is None else Path(keys).absolute()
        self._spec: Message = {
            "name": f"{os.path.basename(sys.argv[0]) if sys.argv else ''} (pid {os.getpid()})",
            "batch_size": arguments.whole("batch_size", batch_size, 1, limits.BATCH_SAMPLES),
            "dtype": arguments.dtype_name(dtype),
            "channels_last": memory_format == torch.channels_last,
            "fields": arguments.field_names(fields),
            "prefetch": None
            if prefetch is None
            else arguments.whole("prefetch", prefetch, 1, 1000),
            "shared": sys.platform == "linux",
            "probe": isinstance(source, list | tuple) or str(source).startswith("ray:"),
        }
        self._servers = servers.find(source, server_args, timeout)
        self._greeting: Message | None = None
        self._session: tuple[Fetcher, Host | Uploader, weakref.finalize[Any, Any]] | None = None
        self._planned_for: object = None
        self._is_closed = self._has_ranks = False
        self._batches = self._samples = 0
        self._connect()
        assert self._greeting is not None
        self.info = Info(
            **{name: self._greeting["info"].get(name) for name in protocol.INFO_FIELDS}
        )
        try:
            part = self._part(split, indices)
            count = self._greeting["count"] if part is None else len(part)
            cumulative = None if weights is None else arguments.cumulative_weights(weights, count)
        except BaseException:
            self.close()
            raise
        self._order: Order = Order(
            count,
            part,
            bool(shuffle),
            cumulative,
            0,
            self._spec["batch_size"],
            bool(drop_last),
            0,
            1,
        )
        if altered := [
            word for word in ("shrunk", "recompressed") if word in self._greeting["altered"]
        ]:
            warnings.warn(
                f"The store has {' and '.join(altered)} its images. For scores that you report, "
                'use --encoding original: server_args=["--encoding", "original"].',
                stacklevel=2,
            )

    def _connect(self) -> tuple[Fetcher, Host | Uploader]:
        """A copy or a forked child makes a connection of its own."""
        if self._is_closed:
            raise LoaderError("This ZmqDataset is closed. Make a new one.")
        if self._session is None or self._session[0].connection.pid != os.getpid():
            kind = Uploader if self._device.type == "cuda" else Host
            delivery = kind(self._device, self._dtype, self._spec["channels_last"])
            spec = self._spec | {"ops": to_plain(self._chain)}
            connection = Connection(
                self._servers, spec, self._timeout, self._keys, delivery.allocate, self._greeting
            )
            try:
                self._greeting = connection.open()
            except BaseException:
                connection.close()
                raise
            closer = weakref.finalize(self, _close, connection, delivery)
            self._session, self._planned_for = (Fetcher(connection), delivery, closer), None
            self._note_traits(connection)
        return self._session[:2]

    def _note_traits(self, connection: Connection) -> None:
        greeting = next(link.greeting for link in connection.links if link.greeting)
        self._traits: list[grid.Traits] = grid.traits_of(self._chain, greeting)
        batch.IN_USE[self] = self._traits

    def _column(self, name: str) -> np.ndarray | None:
        values = self._connect()[0].connection.query({"type": "column", "name": name}).get("values")
        assert self._greeting is not None
        if values is not None and (
            type(values) is not bytes or len(values) != 8 * self._greeting["count"]
        ):
            raise protocol.Malformed(f"the server's {name} column is of the wrong size")
        return None if values is None else np.frombuffer(values, "<i8")

    def _part(self, split: str | None, indices: Any) -> np.ndarray | None:
        assert self._greeting is not None
        part = None
        if indices is not None:
            part = arguments.sample_numbers("indices", indices, self._greeting["count"])
        if split is not None:
            if (column := self._column("split")) is None:
                raise LoaderError(
                    "split needs a partition file, and this data has none. Join one with "
                    'server_args=["--list", FILE], or pass indices.'
                )
            chosen = column == protocol.SPLITS.index(split)
            part = np.flatnonzero(chosen) if part is None else part[chosen[part]]
        if part is not None and not len(part):
            raise LoaderError("split and indices leave no samples.")
        return part

    def _ranked_order(self) -> Order:
        if not self._has_ranks:
            rank, world_size = arguments.ranks(*self._ranks)
            self._order = dataclasses.replace(self._order, rank=rank, world_size=world_size)
            self._has_ranks = True
        if self._order.seed != self._place.seed:
            self._order = dataclasses.replace(self._order, seed=self._place.seed)
        return self._order

    @property
    def num_samples(self) -> int:
        """Samples in use, over all ranks."""
        return self._order.count

    def __len__(self) -> int:
        if self._sampler is not None and not isinstance(self._sampler, Sized):
            raise TypeError("This ZmqDataset has no length, because its sampler has none.")
        return self._ranked_order().length(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that a pass starts at its first next(): Lightning calls iter() earlier.
        if torch.utils.data.get_worker_info() is not None:
            raise LoaderError(
                "ZmqDataset has workers of its own. In a DataLoader's, it would lose the epoch and "
                "copy every batch. Iterate it directly, or use num_workers=0 and batch_size=None."
            )
        if self._ranked_order().world_size > 1:
            arguments.refuse_second_split()
        place, loads = self._place, None
        while loads != place.loads:
            loads = place.loads
            for item in self._pass():
                yield item
                del item
                if loads != place.loads:
                    break

    def _pass(self) -> Iterator[Any]:
        order, place, token = self._ranked_order(), self._place, object()
        epoch, start = place.coming
        fetcher, _ = self._connect()
        if fetcher.connection.spec["ops"] != to_plain(self._next_chain) or not self._traits:
            self._change_ops(fetcher)
        chain, is_first = self._chain, True
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        while True:
            fetcher, delivery = self._connect()
            if chain is not self._chain:
                raise LoaderError("A later pass has changed the ops, so this one cannot go on.")
            is_ours = self._sampler is None or self._planned_for is token
            if not (is_ours and fetcher.expects(order.seed, epoch, start)):
                fetcher.follow(self._steps(order, epoch, start), order.seed)
                self._planned_for = token
            ticket = fetcher.take() if fetcher.expects(order.seed, epoch, start) else None
            if is_first and (ticket is not None or start):
                place.begin(epoch)
            if ticket is None:
                return
            step, is_first = ticket.step, False
            place.passed(step)
            start = step.stop
            # No local name keeps the batch, so that its slot is free once the trainer is done.
            yield self._hand_over(ticket, fetcher, delivery)
            if step.last:
                return

    def _steps(self, order: Order, epoch: int, start: int) -> Iterator[Step]:
        if self._sampler is None:
            return order.endless(epoch, start)
        return order.sampled(self._sampler, epoch, start)

    def _change_ops(self, fetcher: Fetcher) -> None:
        fetcher.follow(iter(()), 0)
        self._chain, self._traits = self._next_chain, []
        fetcher.connection.respecify(self._spec | {"ops": to_plain(self._chain)})
        self._note_traits(fetcher.connection)

    def _hand_over(self, ticket: Ticket, fetcher: Fetcher, delivery: Host | Uploader) -> Any:
        parcel, step = ticket.parcel, ticket.step
        assert parcel is not None
        tensors = delivery.finish(parcel, ticket.upload)
        result, arrays = batch.Batch(), parcel.arrays
        result.traits = self._traits
        ticket.parcel = ticket.upload = parcel = None
        fetcher.ask()
        if (ahead := fetcher.ready()) and ahead.parcel:
            ahead.upload = delivery.start(ahead.parcel)

        for array, tensor in zip(arrays, tensors, strict=True):
            if self._spec["channels_last"] and array.key in protocol.PIXEL_KEYS:
                tensor = tensor.permute(0, 3, 1, 2)
            if array.view < 0:
                result[array.key] = tensor
            else:
                result.setdefault(array.key, []).append(tensor)
        result["is_padding"] = delivery.flags(step.is_padding)
        self._batches, self._samples = self._batches + 1, self._samples + len(step.indices)
        if (fields := self._spec["fields"]) is None:
            return result
        if not result.keys() >= set(fields):
            raise protocol.Malformed("the server's batch lacks a field")
        return tuple(result[key] for key in fields)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. The epoch of a loaded state keeps its place."""
        epoch = arguments.whole("epoch", epoch, 0, 2**62)
        self._place.set_epoch(epoch)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def set_transform(self, ops: Any) -> None:
        """Use these ops from the next pass on."""
        self._next_chain = _checked(ops)

    def _order_state(self) -> dict[str, Any]:
        kind = "shuffled" if self._order.shuffle else "listed"
        if self._order.cumulative_weights is not None:
            kind = "weighted"
        if self._sampler is not None:
            kind = f"a sampler with world_size {self._ranked_order().world_size}"
        return {"num_samples": self.num_samples, "order": kind}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded. Any rank's state restores all ranks."""
        return self._place.state(self._order_state())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved place, with its seed. `world_size` and `batch_size` may differ."""
        self._place.load(state, self._order_state())

    def paths(self, indices: Any) -> list[str]:
        """The paths, as listed, of these sample numbers, such as `batch["index"]`."""
        connection = self._connect()[0].connection
        assert self._greeting is not None
        numbers = arguments.sample_numbers("indices", indices, self._greeting["count"])
        paths: list[str] = []
        for at in range(0, len(numbers), limits.PATHS_AT_ONCE):
            asked = numbers[at : at + limits.PATHS_AT_ONCE]
            answer = connection.query(
                {"type": "column", "name": "paths", "indices": asked.tobytes()}
            )
            values = protocol.field(answer, "values", list)
            if len(values) != len(asked) or not all(type(path) is bytes for path in values):
                raise protocol.Malformed("the server's paths are not those asked for")
            paths += map(os.fsdecode, values)
        return paths

    def labels(self) -> torch.Tensor:
        """The class of each sample in use, as int64."""
        if (column := self._column("label")) is None:
            raise LoaderError("This data has no classes.")
        part = self._order.part
        return torch.from_numpy(column.copy() if part is None else column[part])

    def stats(self) -> dict[str, float]:
        """Totals since the dataset was made."""
        fetcher, delivery, _ = self._session or (None, None, None)
        return {
            "samples": self._samples,
            "batches": self._batches,
            "wait_seconds": fetcher.waited if fetcher else 0.0,
            "copied_batches": delivery.copies if delivery else 0,
            "reconnects": fetcher.connection.reconnects if fetcher else 0,
        }

    def close(self) -> None:
        """Leave the server. Batches in hand stay intact."""
        self._is_closed = True
        if self._session is not None:
            self._session[0].follow(iter(()), 0)
            self._session[2]()

    def __enter__(self) -> "ZmqDataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_planned_for": None}


def _checked(transform: Any) -> tuple[Op, ...]:
    chain = as_ops(transform)
    check_limits(chain)
    return chain


def _close(connection: Connection, delivery: Host | Uploader) -> None:
    if connection.pid == os.getpid():
        delivery.close()
        connection.close()
