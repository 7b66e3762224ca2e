"""Runs of real trainers, each made once with torch's loader and once with ours.

A run returns what the trainer saw and the loader that gave it.
"""

import functools
import os
from pathlib import Path

import accelerate
import datasets
import torch
import transformers
from PIL import Image
from torchvision import transforms

from loader_client import DataLoader
from loader_client.integrations.accelerate import prepare, skip_first_batches
from loader_client.integrations.transformers import Trainer

COUNT = 23
# Nothing is resized, so that the two loaders agree to within rounding.
TRANSFORM = transforms.Compose(
    [
        transforms.RandomCrop(16),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = [f"{folder}/images/{index}.jpg" for index in range(COUNT)]

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = TRANSFORM(Image.open(self.paths[index]).convert("RGB"))
        return {"pixel_values": image, "labels": index}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.photos = Photos(folder)

    def __iter__(self):
        return map(self.photos.__getitem__, range(COUNT))


def with_transform(folder):
    """Return a `datasets` dataset with an Image column, which holds the files' bytes."""

    def transform(rows):
        images = [TRANSFORM(image.convert("RGB")) for image in rows["image"]]
        return {"pixel_values": images, "labels": rows["labels"]}

    images = [{"bytes": Path(path).read_bytes(), "path": None} for path in Photos(folder).paths]
    rows = datasets.Dataset.from_dict({"image": images, "labels": range(COUNT)})
    return rows.cast_column("image", datasets.Image()).with_transform(transform)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def with_accelerate(folder, is_ours, kind=Photos, workers=0, **config):
    """Run two epochs, and then the rest of a third after a saved state is loaded."""
    accelerate.utils.set_seed(0)
    accelerator = accelerate.Accelerator(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**config)
    )
    loader = (DataLoader if is_ours else torch.utils.data.DataLoader)(
        kind(folder), 4, shuffle=kind is Photos, num_workers=workers
    )
    prepared = prepare(accelerator, loader) if is_ours else accelerator.prepare(loader)
    skip = skip_first_batches if is_ours else accelerate.skip_first_batches
    seen = []

    def read(batches):
        for batch in batches:
            gathered = accelerator.gather_for_metrics(batch["labels"]) if is_even else None
            seen.append([batch, gathered, accelerator.gradient_state.end_of_dataloader])

    is_even = accelerator.even_batches
    read(prepared)
    accelerator.save_state(f"{folder}/state")
    accelerator.wait_for_everyone()
    read(prepared)
    accelerator.load_state(f"{folder}/state")
    accelerator.wait_for_everyone()
    prepared.set_epoch(5)
    read(skip(prepared, 1))
    return seen, loader


ACCELERATE_OPTIONS = {
    "default": {},
    "workers": {"workers": 1},
    "seedable": {"use_seedable_sampler": True, "data_seed": 3},
    "uneven": {"even_batches": False},
    "split": {"split_batches": True},
    "dispatched": {"dispatch_batches": True},
    "iterable": {"kind": Stream},
    "sharded iterable": {"kind": Stream, "dispatch_batches": False},
}


def make_trainer(trainer_class, folder, dataset, arguments=None, **keywords):
    """Return a trainer of a tiny ViT, and the list that receives the model's inputs."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(
        num_hidden_layers=1, num_attention_heads=1, num_labels=COUNT, **sizes
    )
    model, seen = transformers.ViTForImageClassification(config), []
    model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append([inputs["pixel_values"].clone(), inputs["labels"]]),
        with_kwargs=True,
    )
    arguments = transformers.TrainingArguments(
        f"{folder}/{trainer_class.__module__}",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=not isinstance(dataset, datasets.Dataset),
        per_device_train_batch_size=4,
        num_train_epochs=2,
        save_steps=2,
        **arguments or {},
    )
    trainer = trainer_class(
        model, arguments, train_dataset=dataset, eval_dataset=dataset, **keywords
    )
    return trainer, seen


def with_trainer(folder, is_ours, kind=with_transform, **arguments):
    """Train, evaluate and predict, and then resume from the middle of the first epoch."""
    trainer_class, dataset = Trainer if is_ours else transformers.Trainer, kind(folder)
    trainer, seen = make_trainer(trainer_class, folder, dataset, arguments)
    trainer.train()
    trainer.evaluate()
    predicted = trainer.predict(dataset).label_ids
    trainer, resumed = make_trainer(trainer_class, folder, dataset, arguments)
    trainer.train(f"{trainer.args.output_dir}/checkpoint-2")
    run = {"seen": seen, "predicted": torch.tensor(predicted), "resumed": resumed}
    return run, trainer.callback_handler.train_dataloader


def _loader(folder, is_ours, cache="exact"):
    keywords = {"device": "cpu", "cache": cache, "cache_bytes": 2**26} if is_ours else {}
    loader_class = DataLoader if is_ours else torch.utils.data.DataLoader
    return loader_class(Photos(folder), 4, shuffle=True, **keywords)


def with_lightning(folder, is_ours, uses_hook):
    """Lightning rebuilds a hook's loader from its arguments, and others from their attributes."""
    import lightning

    seen, loaders = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 1)

        def training_step(self, batch, _):
            seen.append(batch)
            loaders.append(self.trainer.train_dataloader)
            return self.layer(batch["pixel_values"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning.seed_everything(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    if uses_hook:
        Model.train_dataloader = lambda _: _loader(folder, is_ours)
    trainer.fit(Model(), None if uses_hook else _loader(folder, is_ours))
    return seen, loaders[-1]


def with_fabric(folder, is_ours):
    import lightning

    lightning.seed_everything(0)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    loader = fabric.setup_dataloaders(_loader(folder, is_ours, cache=None))
    return [*loader, *loader], loader._dataloader


RUNS = {
    "lightning": functools.partial(with_lightning, uses_hook=False),
    "lightning's hook": functools.partial(with_lightning, uses_hook=True),
    "fabric": with_fabric,
    **{name: functools.partial(with_accelerate, **own) for name, own in ACCELERATE_OPTIONS.items()},
    "trainer": with_trainer,
}


def save_runs(folder):
    """Make every run on this rank, with the photos in the folder, and save them there."""
    results = {}
    for name, run in RUNS.items():
        (theirs, _), (ours, loader) = run(folder, False), run(folder, True)
        keywords = [str(loader.device), loader.cache, loader.cache_bytes]
        results[name] = {"theirs": theirs, "ours": ours, "keywords": keywords, **loader.stats()}
    torch.save(results, f"{folder}/rank{os.environ['RANK']}.pt")
