"""YOLO's and SSD's recipes, for us and for their `DataLoader`s."""

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import io, tv_tensors
from torchvision.transforms import v2

from benchmarks import baselines
from loader_client import ops

_SIDE, _GAINS = 640, (0.015, 0.7, 0.4)


def _yolo() -> list[ops.Op]:
    """The shift is a tenth of the output, and so a twentieth of the mosaic's frame."""
    frame = [
        ops.Mosaic(_SIDE),
        ops.RandomAffine(0, (0.05, 0.05), (0.5, 1.5)),
        ops.CenterCrop(_SIDE),
    ]
    return [
        *frame,
        ops.SanitizeBoundingBoxes(2),
        ops.RandomHSV(*_GAINS),
        ops.RandomHorizontalFlip(),
    ]


def _ssd() -> v2.Compose:
    return v2.Compose(
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut({tv_tensors.Image: (123, 117, 104), "others": 0}),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.Resize((300, 300)),
            v2.SanitizeBoundingBoxes(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )


OURS = {"yolo": _yolo, "ssd": _ssd}


class _Boxed(baselines.Listed):
    """The labels are in memory: for each image, rows of a class and corners in fractions."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.labels = []
        for index in range(len(self)):
            rows = np.loadtxt(Path(self.path(index)).with_suffix(".txt"), np.float32, ndmin=2)
            centres, halves = rows[:, 1:3], rows[:, 3:] / 2
            self.labels.append(np.hstack([rows[:, :1], centres - halves, centres + halves]))


class Yolo(_Boxed):
    def fitted(self, index: int) -> np.ndarray:
        image = cv2.imread(self.path(index))
        scale = _SIDE / max(image.shape)
        return cv2.resize(image, (round(image.shape[1] * scale), round(image.shape[0] * scale)))

    def _mosaic(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        frame, labels = np.full((2 * _SIDE, 2 * _SIDE, 3), 114, np.uint8), []
        meeting = np.random.randint(_SIDE // 2, 3 * _SIDE // 2, 2)
        for tile, source in enumerate([index, *np.random.randint(len(self), size=3)]):
            image = self.fitted(source)
            size = np.array(image.shape[1::-1])
            corner = meeting - size * (tile % 2 == 0, tile < 2)
            (left, top), (right, bottom) = corner.clip(0), (corner + size).clip(0, 2 * _SIDE)
            x, y = corner
            frame[top:bottom, left:right] = image[top - y : bottom - y, left - x : right - x]
            labels.append(self.labels[source] * (1, *size, *size) + (0, *corner, *corner))
        return frame, np.concatenate(labels)

    def __getitem__(self, index: int) -> tuple:
        frame, labels = self._mosaic(index)
        scale = np.random.uniform(0.5, 1.5)
        shift = np.random.uniform(0.4, 0.6, 2) * _SIDE - scale * _SIDE
        matrix = np.column_stack([np.eye(2) * scale, shift])
        image = cv2.warpAffine(frame, matrix, (_SIDE, _SIDE), borderValue=(114,) * 3)
        boxes = (labels[:, 1:].clip(0, 2 * _SIDE) * scale + np.tile(shift, 2)).clip(0, _SIDE)
        tables = np.arange(256)[:, None] * (1 + np.random.uniform(-1, 1, 3) * _GAINS)
        tables[:, 0] %= 180
        hsv = cv2.LUT(
            cv2.cvtColor(image, cv2.COLOR_BGR2HSV), tables.clip(0, 255).astype(np.uint8)[None]
        )
        image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        if np.random.rand() < 0.5:
            image, boxes[:, ::2] = cv2.flip(image, 1), _SIDE - boxes[:, 2::-2]
        planes = np.empty((3, _SIDE, _SIDE), np.uint8)
        cv2.split(image, list(planes))
        is_kept = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= 2
        return torch.from_numpy(planes), np.column_stack([labels[:, 0], boxes])[is_kept]

    @staticmethod
    def collate(samples: list[tuple]) -> tuple:
        images, labels = zip(*samples, strict=True)
        return torch.utils.data.default_collate(images), labels


class CachedYolo(Yolo):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.images = [Yolo.fitted(self, index) for index in range(len(self))]

    def fitted(self, index: int) -> np.ndarray:
        return self.images[index]


class Ssd(_Boxed):
    transform, collate = _ssd(), staticmethod(Yolo.collate)

    def image(self, index: int) -> object:
        return Image.open(self.path(index)).convert("RGB")

    def __getitem__(self, index: int) -> tuple:
        image, labels = self.image(index), torch.from_numpy(self.labels[index])
        height, width = v2.functional.get_size(image)
        boxes = labels[:, 1:] * torch.tensor([width, height] * 2)
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width))
        image, target = self.transform(image, {"boxes": boxes, "labels": labels[:, 0].long()})
        return image, {key: value.numpy() for key, value in target.items()}


class SsdOnTensors(Ssd):
    def image(self, index: int) -> object:
        return tv_tensors.Image(io.decode_image(self.path(index), io.ImageReadMode.RGB))
