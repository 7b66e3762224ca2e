"""Image to image, from a list of `input target` lines: python examples/restore.py train.txt

The targets may be a whole multiple of the inputs, as for x4 super-resolution. Each crop of an input
then comes with exactly its part of the target. At the end it saves a grid of the model's outputs,
each beside its target.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from loader_client import ZmqDataset, ops, show


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--crop", type=int, default=64, help="in the input's pixels")
    parser.add_argument("--grid", type=Path, default="runs/restore.png")
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    train = ZmqDataset(
        flags.list,
        [
            ops.RandomCrop(flags.crop, pad_if_needed=True),
            ops.RandomHorizontalFlip(),
            ops.Normalize(0.5, 0.5),
        ],
        batch_size=16,
        shuffle=True,
        device=device,
        server_args=["--mask-values", "image"],
    )
    first = next(iter(train))
    scale = first["target_image"].shape[-1] // first["image"].shape[-1]
    print(f"The targets are {scale} times the size of the inputs.")
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 3 * scale**2, 3, padding=1),
        nn.PixelShuffle(scale),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    flags.grid.parent.mkdir(parents=True, exist_ok=True)

    for epoch in range(flags.epochs):
        for batch in train:
            enlarged = nn.functional.interpolate(batch["image"], scale_factor=scale)
            outputs = enlarged + model(batch["image"])
            loss = nn.functional.l1_loss(outputs, batch["target_image"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    show(batch | {"image": outputs}).save(flags.grid)


if __name__ == "__main__":
    main()
