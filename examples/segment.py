"""Segmentation from a list of `image mask` lines: python examples/segment.py train.txt --classes 4

It trains on crops, and scores the last sixth of the list at full size.
"""

import argparse

import torch
from torch import nn

from loader_client import ZmqDataset, ops

IGNORE = 255


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=256)
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    normalize = ops.Normalize(0.5, 0.25)
    augment = [
        ops.RandomResize(flags.size, flags.size * 2),
        ops.RandomCrop(flags.size, pad_if_needed=True, fill={"image": 0, "mask": IGNORE}),
        ops.RandomHorizontalFlip(),
        normalize,
    ]
    with ZmqDataset(flags.list, batch_size=1) as everything:
        count = everything.num_samples
    cut, common = count - max(count // 6, 1), {"fields": ("image", "mask"), "device": device}
    # The cut counts the samples that there are, and not the list's rows.
    common["server_args"] = ["--assume", "skipped=renumber"]
    train = ZmqDataset(
        flags.list, augment, indices=range(cut), batch_size=8, shuffle=True, **common
    )
    val = ZmqDataset(flags.list, [normalize], indices=range(cut, count), batch_size=1, **common)

    layers = []
    for before, after, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(32, flags.classes, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def predict(images):
        return nn.functional.interpolate(model(images), images.shape[2:], mode="bilinear")

    for epoch in range(flags.epochs):
        model.train()
        for images, masks in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(predict(images), masks, ignore_index=IGNORE).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = [(predict(images).argmax(1) == masks)[masks != IGNORE] for images, masks in val]
        print(f"epoch {epoch}: {torch.cat(right).float().mean():.1%} of pixels right")


if __name__ == "__main__":
    main()
