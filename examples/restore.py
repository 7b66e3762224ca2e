"""Image to image, from a list of `input target` lines: python examples/restore.py train.txt

After each epoch it saves a grid of the model's outputs, each beside its target.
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
    parser.add_argument("--grid", type=Path, default="runs/restore.png")
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    train = ZmqDataset(
        flags.list,
        [
            ops.RandomCrop(64, pad_if_needed=True),
            ops.RandomHorizontalFlip(),
            ops.Normalize(0.5, 0.5),
        ],
        batch_size=16,
        shuffle=True,
        device=device,
        server_args=["--mask-values", "image"],
    )
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 3, 3, padding=1),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    flags.grid.parent.mkdir(parents=True, exist_ok=True)

    for epoch in range(flags.epochs):
        for batch in train:
            outputs = batch["image"] + model(batch["image"])
            loss = nn.functional.l1_loss(outputs, batch["target_image"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    show(batch | {"image": outputs}).save(flags.grid)


if __name__ == "__main__":
    main()
