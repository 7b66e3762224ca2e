"""Detection with torchvision's FCOS: python examples/detect.py boxes/data.yaml

The source is any set of boxes with the splits train and val. The score is the mean average
precision over overlaps from 0.5 to 0.95, in the original images' pixels. `--loader dataloader` runs
the same transforms in a DataLoader, for a set that `generate.py boxes` drew.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import v2

from loader_client import ZmqDataset, to_original, to_targets

BATCH = 8
# torchvision's detectors keep class 0 for the background.
OFFSET = 1
OVERLAPS = torch.linspace(0.5, 0.95, 10)


def transforms(size):
    """Return the transforms for training, and those for scoring."""
    last = [v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    augment = [
        v2.ColorJitter(brightness=0.2),
        v2.RandomZoomOut({tv_tensors.Image: (123, 117, 104), "others": 0}, (1, 1.5)),
        v2.RandomIoUCrop(min_scale=0.6),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
    ]
    return v2.Compose(augment + last), v2.Compose(last)


class FromServer:
    """Batches of images and targets. `val` adds a function that maps boxes to the originals."""

    def __init__(self, flags, device):
        training, scoring = transforms(flags.size)
        common = {"batch_size": BATCH, "device": device, "server_args": flags.server_args}
        shuffled = {"shuffle": True, "seed": flags.seed, "drop_last": True}
        self._train = ZmqDataset(flags.source, training, split="train", **shuffled, **common)
        self._val = ZmqDataset(flags.source, scoring, split="val", **common)
        self.classes, self.steps = len(self._train.info.classes), len(self._train)

    def train(self):
        return (to_targets(batch, label_offset=OFFSET) for batch in self._train)

    def val(self):
        for batch in self._val:

            def restored(boxes, batch=batch):
                padded = to_original(pad_sequence(boxes, batch_first=True), batch)
                return [rows[: len(real)] for rows, real in zip(padded, boxes, strict=True)]

            images, targets = to_targets(batch, label_offset=OFFSET)
            for target, boxes in zip(targets, restored([x["boxes"] for x in targets]), strict=True):
                target["boxes"] = boxes
            yield images, targets, restored


class YoloFolder(Dataset):
    def __init__(self, folder, split, transform):
        self.files, self.transform = sorted(folder.glob(f"images/{split}/*.jpg")), transform
        self.labels = folder / "labels" / split

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        numbers = (self.labels / f"{self.files[index].stem}.txt").read_text().split()
        rows = torch.tensor([*map(float, numbers)]).reshape(-1, 5)
        boxes = box_convert(rows[:, 1:] * torch.tensor(image.size * 2), "cxcywh", "xyxy")
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.size[::-1])
        original = {"boxes": boxes, "labels": rows[:, 0].long() + OFFSET}
        return *self.transform(image, original), original, torch.tensor(image.size * 2)


class FromDataLoader:
    def __init__(self, flags, device):
        folder, (training, scoring) = Path(flags.source).parent, transforms(flags.size)
        common = {"batch_size": BATCH, "collate_fn": lambda rows: tuple(zip(*rows, strict=True))}
        training = YoloFolder(folder, "train", training)
        self._train = DataLoader(training, shuffle=True, drop_last=True, **common)
        self._val = DataLoader(YoloFolder(folder, "val", scoring), **common)
        self.classes, self.steps, self._size, self._device = 3, len(self._train), flags.size, device

    def _moved(self, images, targets):
        moved = [{key: value.to(self._device) for key, value in x.items()} for x in targets]
        return [image.to(self._device) for image in images], moved

    def train(self):
        return (self._moved(images, targets) for images, targets, *_ in self._train)

    def val(self):
        for images, _, originals, sizes in self._val:

            def restored(boxes, sizes=sizes):
                return [x * size.to(x) / self._size for x, size in zip(boxes, sizes, strict=True)]

            yield *self._moved(images, originals), restored


def detector(classes, size):
    """Build a detector that is small enough to learn on a CPU."""
    layers = []
    for before, after, stride in ((3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 64
    parts = {
        "anchor_generator": AnchorGenerator(((8,),), ((1.0,),)),
        "head": FCOSHead(64, 1, classes, 1),
    }
    return FCOS(backbone, classes, size, size, score_thresh=0.05, **parts)


def matches(found, target):
    """Yield each found box's class, its score, and the overlaps at which it is a hit."""
    overlaps = box_iou(found["boxes"], target["boxes"])
    overlaps *= found["labels"][:, None] == target["labels"]
    is_free = torch.ones(len(target["boxes"]), len(OVERLAPS), dtype=torch.bool)
    for label, score, row in zip(found["labels"], found["scores"], overlaps.cpu(), strict=True):
        hits = torch.zeros(len(OVERLAPS), dtype=torch.bool)
        if len(row):
            hits = is_free[row.argmax()] & (row.max() >= OVERLAPS)
            is_free[row.argmax()] &= ~hits
        yield int(label), float(score), hits.tolist()


@torch.no_grad()
def mean_average_precision(model, batches):
    rows, truths = [], []
    for images, targets, restored in batches:
        found = model(images)
        in_originals = restored([result["boxes"] for result in found])
        for result, boxes, target in zip(found, in_originals, targets, strict=True):
            rows += matches(result | {"boxes": boxes}, target)
            truths += target["labels"].tolist()
    rows.sort(key=lambda row: -row[1])
    precisions = []
    for label in set(truths):
        hits = torch.tensor([is_hit for found, _, is_hit in rows if found == label])
        hits = hits.reshape(-1, len(OVERLAPS)).float()
        so_far = hits.cumsum(0) / torch.arange(1, len(hits) + 1)[:, None]
        precisions.append(float((so_far * hits).sum(0).mean()) / truths.count(label))
    return sum(precisions) / len(precisions)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("source")
    parser.add_argument("--loader", choices=["server", "dataloader"], default="server")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--seed", type=int, default=0)
    flags, flags.server_args = parser.parse_known_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(flags.seed)

    data = (FromServer if flags.loader == "server" else FromDataLoader)(flags, device)
    model = detector(data.classes + OFFSET, flags.size).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, flags.epochs * data.steps)
    for epoch in range(flags.epochs):
        model.train()
        for images, targets in data.train():
            losses = model(list(images), targets)
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
            schedule.step()
        score = mean_average_precision(model.eval(), data.val())
        print(f"epoch {epoch}: mAP is {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
