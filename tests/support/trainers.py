"""Trainers on real libraries, run under torchrun: trainers.py LIBRARY STORE FOLDER [resume].

Each rank writes the batches that it saw. A first run saves a checkpoint after its sixth step.
"""

import json
import os
import sys
from pathlib import Path

import torch

from loader_client import LoaderError, ZmqDataset, ops

library, store, folder, *resumes = sys.argv[1:]
ds = ZmqDataset(store, [ops.RandomResizedCrop(8)], batch_size=5, shuffle=True)
seen, EPOCHS, SAVED_AFTER = [], 3, 6


def note(batch):
    seen.append([batch["index"].tolist(), batch["image"].sum().item()])


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch, _):
            note(batch)
            return self.layer(batch["image"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=SAVED_AFTER, save_top_k=-1
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), ds, ckpt_path=f"{folder}/step={SAVED_AFTER}.ckpt" if resumes else None)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(ds)
    if resumes:
        accelerator.load_state(folder)
    for _ in range(ds.state_dict()["epoch"], EPOCHS):
        for batch in ds:
            note(batch)
            if len(seen) == SAVED_AFTER and not resumes:
                accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        try:
            next(iter(accelerator.prepare(torch.utils.data.DataLoader(ds, batch_size=1))))
        except LoaderError as error:
            print(error)


{"lightning": with_lightning, "accelerate": with_accelerate}[library]()
Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
