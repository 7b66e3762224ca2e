"""What we learn from the trainer around us: its ranks, and the wrappers that call us."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import torch

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.notices import Notices

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = has_group()
    if world_size == 1 and rank is None:
        return 0, 1
    if world_size is None:
        world_size = torch.distributed.get_world_size() if distributed else 1
    if rank is None:
        if world_size > 1 and not distributed:
            raise LoaderError("world_size needs rank too, unless torch.distributed is initialised.")
        rank = torch.distributed.get_rank() if distributed else 0
    if rank >= world_size:
        raise LoaderError(f"rank is {rank}, and must be below world_size, {world_size}.")
    return rank, world_size


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Each calling frame with its module's name, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield str(frame.f_globals.get("__name__")), frame


def _lightning_frames(*modules: str) -> Iterator[FrameType]:
    loaded = [package for package in _LIGHTNING if package in sys.modules]
    if names := {f"{package}.loops.{module}" for package in loaded for module in modules}:
        yield from (frame for module, frame in _callers() if module in names)


def is_lightning_counting() -> bool:
    """Whether the caller of `len` is Lightning, which keeps the answer until it reloads."""
    frames = _lightning_frames("fit_loop", "evaluation_loop")
    return any(frame.f_code.co_name == "setup_data" for frame in frames)


def is_lightning_resuming() -> bool:
    """Whether the caller is the training loop of a Lightning run that began from a checkpoint."""
    for frame in _lightning_frames("fit_loop"):
        trainer = getattr(frame.f_locals.get("self"), "trainer", None)
        return bool(getattr(trainer, "training", False) and getattr(trainer, "ckpt_path", None))
    return False


def refuse_second_split(world_size: Callable[[], int]) -> None:
    for module, frame in _callers():
        if module == "accelerate.data_loader":
            wrapper = type(frame.f_locals.get("self")).__name__
            if wrapper in ("DataLoaderDispatcher", "IterableDatasetShard") and world_size() > 1:
                raise LoaderError(
                    "Accelerate would split what ZmqDataset has split over the ranks already. "
                    "Iterate the dataset itself, and don't pass a DataLoader of it to prepare()."
                )


def check_wrappers(counted: int | None, length: Callable[[], int], notices: Notices) -> None:
    """Find, among our callers, wrappers that would change the data and tell nobody.

    `counted` is the length that Lightning has kept, if it asked.
    """
    if torch.utils.data.get_worker_info() is not None:
        raise LoaderError(
            "ZmqDataset has workers of its own. In a DataLoader's, it would lose the epoch and "
            "copy every batch. Iterate it directly, or use num_workers=0 and batch_size=None."
        )
    if not any(_lightning_frames("fetchers")):
        return
    if any(module == "torch.utils.data._utils.fetch" for module, _ in _callers()):
        notices.add(
            "Inside a DataLoader, Lightning cannot tell ZmqDataset the epoch or save its place, so "
            "a resumed or reloaded run repeats epoch 0. Pass the dataset itself, as in "
            "trainer.fit(model, ds), or return it from train_dataloader."
        )
    if counted is not None and counted != length():
        notices.add(
            f"Lightning counted {counted} batches in an epoch, and there are now {length()}, so it "
            "cuts epochs short or skips validation. Pass reload_dataloaders_every_n_epochs=1 to "
            "the Trainer, and assign batch_size or indices in train_dataloader or val_dataloader."
        )
