"""Face landmarks from grey 112 x 112 crops: python examples/landmarks.py train.txt

The last sixth of the list is held out. `tensorboard --logdir runs` shows the curves.
"""

import argparse

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from loader_client import ZmqDataset, ops

SIDE = 112
CROP = ops.CropToLandmarks(SIDE, scale=1.3)
AUGMENT = [ops.RandomAffine(30, (0.05, 0.05), (0.9, 1.1)), ops.RandomHorizontalFlip()]
FINISH = [ops.Grayscale(), ops.Normalize(0.5, 0.25), ops.NormalizeLandmarks()]


def make_model(points):
    layers, widths = [], (1, 8, 16, 32, 64, 64)
    for before, after in zip(widths, widths[1:], strict=False):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    head = nn.Linear(64 * 4 * 4, points * 2)
    nn.init.zeros_(head.weight)
    nn.init.constant_(head.bias, 0.5)
    return nn.Sequential(*layers, nn.Flatten(), head, nn.Unflatten(1, (points, 2)))


def distances(model, batch):
    """Return each labelled point's distance from its prediction, in pixels of the crop."""
    misses = model(batch["image"]).float() - batch["landmarks"]
    return misses[batch["labelled"]].norm(dim=1) * SIDE


@torch.no_grad()
def error(model, batches):
    model.eval()
    return torch.cat([distances(model, batch) for batch in batches]).mean().item()


def train(model, batches, epochs, mixed=False):
    """Train the model, and yield each epoch's mean loss."""
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(batches))
    scaler = torch.amp.GradScaler(device, enabled=mixed and device == "cuda")
    for _ in range(epochs):
        model.train()
        total = 0
        for batch in batches:
            with torch.autocast(device, enabled=mixed):
                loss = distances(model, batch).mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            total += loss.detach()
        yield float(total) / len(batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--logs", default="runs/landmarks")
    parser.add_argument("--mixed", action="store_true", help="mixed precision on the CPU too")
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    with ZmqDataset(flags.list, [CROP]) as everything:
        count = everything.num_samples
    cut = count - max(count // 6, 1)
    # The cut counts the samples that there are, and not the list's rows.
    common = {"device": device, "server_args": ["--assume", "skipped=renumber"]}
    training = ZmqDataset(
        flags.list,
        [CROP, *AUGMENT, *FINISH],
        indices=range(cut),
        batch_size=32,
        shuffle=True,
        **common,
    )
    held_out = ZmqDataset(flags.list, [CROP, *FINISH], indices=range(cut, count), **common)
    model = make_model(training.info.num_landmarks).to(device)
    with SummaryWriter(flags.logs) as board:
        losses = train(model, training, flags.epochs, flags.mixed or device == "cuda")
        for epoch, loss in enumerate(losses):
            board.add_scalar("loss", loss, epoch)
            for name, value in training.stats().items():
                board.add_scalar(f"loader/{name}", value, epoch)
            print(f"epoch {epoch}: loss {loss:.2f}, held-out error {error(model, held_out):.2f} px")


if __name__ == "__main__":
    main()
