"""Hugging Face's `Trainer`, with our `DataLoader` doing its fetching."""

import functools
from typing import Any

try:
    import transformers.trainer
except ModuleNotFoundError as error:
    error.add_note(f"{__name__} needs Transformers. Run: pip install 'transformers[torch]'")
    raise

from loader_client.integrations.accelerate import adopt, refuse_stateful, skip_first_batches


class Trainer(transformers.trainer.Trainer):
    """Hugging Face's class, with the `cache` and `cache_bytes` of `loader_client.DataLoader`.

    It combines with the library's subclasses, as in `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    def __init__(
        self, *args: Any, cache: str | None = "exact", cache_bytes: int | None = None, **kwargs: Any
    ) -> None:
        self._loader_keywords = {"cache": cache, "cache_bytes": cache_bytes}
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        refuse_stateful(self.accelerator)
        self.accelerator.__class__ = _adopting_class(type(self.accelerator), self._loader_keywords)

    @functools.wraps(transformers.trainer.Trainer.train)
    def train(self, *args: Any, **kwargs: Any) -> Any:
        # A resume calls this global, and most releases have no method to override in its place.
        # Ours leaves the loaders of other trainers as Accelerate's would.
        original = transformers.trainer.skip_first_batches
        transformers.trainer.skip_first_batches = skip_first_batches
        try:
            return super().train(*args, **kwargs)
        finally:
            transformers.trainer.skip_first_batches = original

    def loader_stats(self) -> dict[str, dict[str, int]]:
        """Return the `stats()` of the latest loaders that ran, under "train" and "eval".

        A call of `predict` counts as an evaluation.
        """
        handler = self.callback_handler
        latest = {"train": handler.train_dataloader, "eval": handler.eval_dataloader}
        return {name: loader.stats() for name, loader in latest.items() if hasattr(loader, "stats")}


def _adopting_class(base: Any, keywords: dict[str, Any]) -> type:
    """Return a subclass of an accelerator's class that puts our loader into each that it prepares.

    Every loader passes there, even one from a user's own `get_train_dataloader`. Patching the
    instance would make a cycle, and persistent workers would then outlive their trainer.
    """

    class AdoptingAccelerator(base):
        def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
            return adopt(prepared, data_loader, **keywords)

    return AdoptingAccelerator
