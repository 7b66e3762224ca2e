"""`ZmqDataset`: batches from a loader server, as a torch `IterableDataset`."""

import copy
import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from loader_client import arguments, assigning, hugging_face, image_folders, numberings
from loader_client.arguments import Device, Indices, Source, Weights, whole
from loader_client.delivery import batch
from loader_client.delivery.info import Info
from loader_client.ops import contract
from loader_client.order import trainers
from loader_client.order.epochs import Epochs, SamplerView
from loader_client.order.permutations import Order
from loader_client.passes import EpochIterator
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.fields import ALL_SPLITS, SPLITS, Schema
from loader_client.protocol.messages import Malformed
from loader_client.recipes import report
from loader_client.recipes.convert import Transform
from loader_client.selection import select, take_renumber_flag
from loader_client.session import Session, Stream
from loader_client.transport import servers


# A batch is a dict or a tuple, and the data and the ops decide the types of its values.
class ZmqDataset(torch.utils.data.IterableDataset[Any]):
    """Whole batches from a loader server. Iterate it directly: each pass is the next epoch.

    A batch is a dict with the keys of `info.fields`. Its values are tensors, and lists of strings
    for text. After `ops.Views`, a key that differs between the views holds a list of tensors.

    Args:
        source: A list, annotation file, folder, archive, glob or range of shards, or store, here
            or at a URL, for which a server is found or started; an `ipc://` or `tcp://` address; a
            list of addresses; `"ray:NAME"`; a Hugging Face `Dataset`; or a torchvision
            `ImageFolder`, with its classes and, unless you give one, its transform.
        transform: An op or any callable, or a list or `Compose` of these. See `steps`.
        batch_size: Samples in each rank's batch. Unless it is 1, the ops must give all images
            one size.
        shuffle: Whether each epoch has a new order.
        seed: Drives the order and the ops. Use the same on every rank.
        drop_last: Whether to leave out an epoch's last batch if it is not full.
        split: Use only this split, or with "all" every sample. It may be left out unless the
            samples in use are of several splits.
        indices: Use only these sample numbers. With `split`, those of them that are in it. Past a
            skipped sample they need `--assume skipped=renumber`, as a sampler's do.
        weights: One for each sample in use. Samples are then drawn with replacement.
        sampler: Any torch sampler over `range(ds.num_samples)`. It is taken as given, and not
            split over the ranks again.
        batch_sampler: Gives each batch as a list of sample numbers, of any length. It is taken as
            given, like `sampler`. Each batch may have an image size of its own.
        rank: This process's rank. Left out, it comes from `torch.distributed`.
        world_size: How many ranks share each epoch. Left out, it comes from `torch.distributed`.
            1 turns splitting off.
        fields: Batch keys. Batches are then tuples of these, and other keys are not rendered. It
            may also name a list's text column that is not in a batch by default. A sample is left
            out for a blank only if the batches have that key, or an op reads it.
        device: Where the tensors go. Left out, they stay on the CPU.
        dtype: Of images: `torch.float32`, `float16`, `bfloat16` or `uint8`. Left out, it is
            uint8 if the transform ends in that, the type of the tensor or array that a last Python
            step returns, or else float32.
        memory_format: Of images: `torch.contiguous_format` or `torch.channels_last`.
        prefetch: How many batches to ask for ahead. Left out, the server decides.
        timeout: Seconds without a sign of life from any server, after which a call fails. A
            build is a sign of life.
        server_args: Flags for the server of a path, such as `["--workers", "4"]`.
        keys: A folder of CURVE keys, as `loader-server keygen` writes it.
        **for_dataloader: `num_workers` and its like are refused, with what to write here.

    Raises:
        LoaderError: An argument or the data is at fault, or no server answers.
    """

    batch_sampler: Iterable[Sequence[int]] | None = None
    """The batch sampler as it was given."""

    _kept_from_steps = frozenset({"_session", "_epochs", "_chain"})
    _folder: Any = None
    _longest = 1
    _counted: int | None = None

    def __init__(
        self,
        source: Source,
        transform: Transform = None,
        *,
        batch_size: int = 64,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        split: Literal["train", "val", "test", "all"] | None = None,
        indices: Indices | None = None,
        weights: Weights | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        fields: Sequence[str] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        prefetch: int | None = None,
        timeout: float = 60.0,
        server_args: Sequence[str | float | os.PathLike[str]] = (),
        keys: str | os.PathLike[str] | None = None,
        **for_dataloader: object,
    ) -> None:
        arguments.refuse_others(for_dataloader)
        if batch_sampler is not None:
            has_order = shuffle or sampler is not None or weights is not None
            if has_order or drop_last or batch_size != 64:
                raise LoaderError(
                    "A batch_sampler gives the batches, so leave out batch_size, shuffle, "
                    "drop_last, sampler and weights."
                )
            vars(self)["batch_sampler"], batch_size = batch_sampler, 1
        if sampler is not None and (shuffle or weights is not None):
            raise LoaderError("A sampler gives the order, so leave out shuffle and weights.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise LoaderError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if split not in (None, *SPLITS, ALL_SPLITS):
            raise LoaderError(f"split must be {', '.join(SPLITS)} or {ALL_SPLITS}, not {split!r}.")
        if isinstance(server_args, str):
            raise LoaderError('server_args is a list of strings, such as ["--workers", "4"].')
        batch_size = whole("batch_size", batch_size, 1, limits.BATCH_SAMPLES)
        seed = whole("seed", seed, -(2**63), 2**64 - 1) % 2**64
        rank = None if rank is None else whole("rank", rank, 0, 2**20)
        world_size = None if world_size is None else whole("world_size", world_size, 1, 2**20)
        flags, self._renumbers = take_renumber_flag(list(map(str, server_args or ())))
        if image_folders.is_dataset(source) and not hugging_face.is_theirs(source):
            self._folder, source = source, image_folders.list_of(source)
            flags = [*image_folders.FLAGS, *flags]
            transform = image_folders.transform_of(self._folder) if transform is None else transform
        self._use(transform)
        target = arguments.device_of(device)
        request = arguments.open_request(source, fields, dtype, memory_format, prefetch)
        request.levels, request.bucketed = target.type == "cuda", batch_sampler is not None
        found = servers.find(source, flags, timeout)
        found.keys = None if keys is None else Path(keys).absolute()
        self._session, self._split = Session(found, request, target), split
        weakref.finalize(self, self._session.close)
        try:
            greeting = self._open(batch_size).greeting
            for doubt in greeting.warnings:
                self._session.notices.add(printable_lines(doubt))
            self._session.notices.give()
            selection = select(self._session, indices, split, self._renumbers)
            count = selection.count
            cumulative = None if weights is None else arguments.cumulative_weights(weights, count)
            folder = self._folder
            numberings.join(
                self._session,
                printable(found.source if folder is None else folder.root),
                greeting.info.classes if folder is None else folder.classes,
                Schema(greeting.schema),
                is_given=folder is not None or greeting.has_given_classes,
            )
        except BaseException:
            self.close()
            raise
        order = Order(
            count=count,
            part=selection.part,
            shuffle=bool(shuffle),
            cumulative_weights=cumulative,
            seed=seed,
            batch_size=batch_size,
            drop_last=bool(drop_last),
            rank=0,
            world_size=1,
            gap=selection.gap,
        )
        self._indices, ranks = selection.given, (rank, world_size)
        self._epochs = Epochs(order, greeting.fingerprint, ranks, sampler, batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        """Return a pass through the next epoch. It begins at its first `next`."""
        return EpochIterator(self._session, self._epochs, self._prepare_pass)

    def __len__(self) -> int:
        """Return the number of batches in this rank's whole epoch."""
        length = self._epochs.length()
        if trainers.is_lightning_counting():
            self._counted = length
        return length

    def __repr__(self) -> str:
        if "_epochs" not in vars(self):
            return super().__repr__()
        size = "a batch_sampler" if self._epochs.is_batched else f"batch_size={self.batch_size}"
        lines = "".join(f"\n  {line}" for line in report.lines_of(ZmqDataset.steps(self)))
        return f"{type(self).__name__}({self.num_samples} samples, {size}){lines}"

    def steps(self) -> list[report.StepReport]:
        """Return the transform as it will run: each step has `name`, `is_native` and `why`."""
        chain = arguments.chain_of(self._transform) if self._may_change else self._chain
        return report.steps_of(chain, self._session.as_written(chain))

    @property
    def dataset(self) -> "DatasetView":
        """What training loops expect of a `DataLoader`'s dataset. Its `len` is `num_samples`."""
        return vars(self).get("dataset", DatasetView(self))

    @property
    def num_samples(self) -> int:
        """Samples in use, over all ranks."""
        return self._epochs.settings.count

    @property
    def info(self) -> Info:
        """What the data holds: its classes, its columns' names, and each batch key's kind."""
        if "info" in vars(self):  # A subclass may set its own, also before there is a session.
            return vars(self)["info"]
        if self._folder is not None:
            return dataclasses.replace(self._session.info, classes=list(self._folder.classes))
        return self._session.info

    @info.setter
    def info(self, info: Info) -> None:
        vars(self)["info"] = info

    @property
    def transform(self) -> Transform:
        """The transform as given. Assign it, or change it in place, for the next pass."""
        self._may_change = True
        return self._transform

    @transform.setter
    def transform(self, transform: Transform) -> None:
        self._use(transform)
        self._may_change = True

    def set_transform(self, ops: Transform) -> None:
        """Use another transform from the next pass on. `ops` is as for `transform=`."""
        self._use(ops)

    @property
    def indices(self) -> np.ndarray | None:
        """The sample numbers given, read-only, or None for all. Assign them for the next pass."""
        if self._indices is not None:
            self._indices.flags.writeable = False
        return self._indices

    @indices.setter
    def indices(self, indices: Indices | None) -> None:
        selection = select(self._session, indices, self._split, self._renumbers)
        has_weights = self._epochs.settings.cumulative_weights is not None
        if has_weights and selection.count != self.num_samples:
            raise LoaderError(
                f"weights has {self.num_samples} entries, and these indices leave "
                f"{selection.count} samples. Make a new ZmqDataset with both."
            )
        self._epochs.change(part=selection.part, count=selection.count, gap=selection.gap)
        self._indices = selection.given

    @property
    def batch_size(self) -> int | None:
        """Samples in each rank's batch; None with a batch sampler. Assign it for the next pass."""
        return None if self._epochs.is_batched else self._epochs.settings.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        if self._epochs.is_batched:
            raise LoaderError("The batch_sampler gives the batches' sizes. Change that.")
        self._epochs.change(batch_size=whole("batch_size", batch_size, 1, limits.BATCH_SAMPLES))

    @property
    def drop_last(self) -> bool:
        """Whether an epoch's last batch is left out if it is not full."""
        return vars(self).get("drop_last", self._epochs.settings.drop_last)

    @property
    def sampler(self) -> SamplerView:
        """What trainers expect of a `DataLoader`'s sampler. Its `set_epoch` is ours."""
        return vars(self).get("sampler", SamplerView(self.set_epoch, self._epochs))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Otherwise each pass is the next epoch, from 0.

        The epoch of a loaded state goes on from where that was saved.
        """
        trainers.refuse_second_split(lambda: self._epochs.order().world_size)
        self._epochs.set_epoch(whole("epoch", epoch, 0, 2**62))

    def state_dict(self) -> dict[str, object]:
        """Return the place after the last batch, as JSON can hold it. Any rank's restores all."""
        return self._epochs.state()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Go on from a `state_dict`, with its seed. `world_size` and `batch_size` may differ."""
        with self._session.lock:
            self._epochs.load(state)

    def paths(self, indices: Indices) -> list[str]:
        """Return the paths, as they were listed, of sample numbers such as `batch["index"]`."""
        count = self._session.greeting.count
        return self._session.paths(arguments.sample_numbers("indices", indices, count))

    def labels(self) -> torch.Tensor:
        """Return the class of each sample in use, as int64."""
        if (column := self._session.column("label")) is None:
            raise LoaderError("This data has no classes.")
        part = self._epochs.settings.part
        return torch.from_numpy(column.copy() if part is None else column[part])

    def sizes(self) -> torch.Tensor:
        """Return the height and width of each original in use, upright, as `[N, 2]` int64."""
        if (column := self._session.column("size")) is None:
            raise Malformed("the server's size column is missing")
        sizes = column.view("<i4").reshape(-1, 2)[:, ::-1].astype(np.int64)
        part = self._epochs.settings.part
        return torch.from_numpy(sizes if part is None else sizes[part])

    def stats(self) -> dict[str, float]:
        """Return totals since the dataset was made.

        They are `samples`, `batches`, `wait_seconds`, `copied_batches`, `reconnects`,
        `lost_servers` and `refused_servers`. With several servers, each also has `"ADDRESS up"`,
        `"ADDRESS batches"`, `"ADDRESS lost"` and `"ADDRESS refused"`.
        """
        return self._session.stats()

    def close(self) -> None:
        """Leave the server. Batches in hand stay intact."""
        numberings.leave(self._session)
        batch.WITH_CLASS_0.discard(self)
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is ZmqDataset:
            assigning.warn_if_in_vain(name)
        if assigning.is_only_stored(name, is_initialised="_epochs" in vars(self)):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        """Return a state from which even a shallow copy goes on by itself."""
        return vars(self) | {name: copy.copy(vars(self)[name]) for name in ("_session", "_epochs")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        weakref.finalize(self, self._session.close)

    def _use(self, transform: Transform) -> None:
        chain = arguments.chain_of(transform)
        self._chain, self._transform, self._may_change = chain, transform, False

    def _prepare_pass(self, longest: int) -> Stream:
        """Open the stream for a pass. `longest` is the batch sampler's longest batch so far."""
        self._longest = max(self._longest, longest)
        order = self._epochs.order()
        trainers.refuse_second_split(lambda: order.world_size)
        trainers.check_wrappers(self._counted, self._epochs.length, self._session.notices)
        if self._may_change:
            self._chain = arguments.chain_of(self._transform)
        elif assigning.has_changed(self._transform, self._chain):
            self._session.notices.add(assigning.CHANGED_IN_VAIN)
        if (has_partners := contract.has_mosaic(self._chain)) != order.has_partners:
            self._epochs.change(has_partners=has_partners)
        return self._open(max(order.batch_size, self._longest))

    def _open(self, batch_size: int) -> Stream:
        stream = self._session.open(self._chain, batch_size)
        if stream.greeting.has_box_class_0:
            batch.WITH_CLASS_0.add(self)
        batch.IN_USE[self] = stream.traits
        return stream


class DatasetView:
    """The samples in use, in the shape that training loops know from a `DataLoader`'s dataset.

    It has no single samples. An `ImageFolder` that was the source lends its other attributes.
    """

    def __init__(self, loader: ZmqDataset) -> None:
        self._loader, self._folder = loader, loader._folder

    def __len__(self) -> int:
        return self._loader.num_samples

    @property
    def classes(self) -> list[str]:
        return self._loader.info.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    @property
    def targets(self) -> list[int]:
        return self._loader.labels().tolist()

    @property
    def samples(self) -> list[tuple[str, int]]:
        part = self._loader._epochs.settings.part
        paths = self._loader.paths(range(len(self)) if part is None else part)
        return list(zip(paths, self.targets, strict=True))

    imgs = samples

    @property
    def transform(self) -> object:
        return self._loader.transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._loader.transform = transform

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._folder is None:
            raise AttributeError(f"ZmqDataset's dataset has no {name!r}.")
        return getattr(self._folder, name)
