"""Three epochs under Lightning, with a checkpoint after every step and every epoch."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.servers import digest


def fit(training, folder, resume=None, validation=None, note=digest, **options):
    """`training` and `validation` make the loaders. Returns the note of each training batch."""
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return training()

        def training_step(self, batch, _):
            seen.append(note(batch))
            return self.layer(batch["image"].mean()[None])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if validation:
        Model.val_dataloader = lambda _: validation()
        Model.validation_step = lambda *_: None

    class EveryStep(ModelCheckpoint):
        pass

    savers = [
        ModelCheckpoint(folder, "end-{step}", save_top_k=-1),
        EveryStep(folder, "mid-{step}", every_n_train_steps=1, save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=savers, **quiet, **options
    )
    trainer.fit(Model(), ckpt_path=resume)
    return seen
