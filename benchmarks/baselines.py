"""The `DataLoader`s that people write with OpenCV, doing the same work as our ops."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.inputs import BATCH, MEAN, STD
from loader_server.fields import mirror

_MEAN, _STD = np.float32(MEAN), np.float32(STD)


def _normalised(bgr: np.ndarray) -> torch.Tensor:
    floats = (cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB).astype(np.float32) / 255 - _MEAN) / _STD
    return torch.from_numpy(floats.transpose(2, 0, 1))


def _around(points: np.ndarray, side: int, scale: float, degrees: float = 0.0) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    centre = (low + high) / 2
    matrix = cv2.getRotationMatrix2D(centre.tolist(), degrees, side / (scale * (high - low).max()))
    matrix[:, 2] += (side - 1) / 2 - centre
    return matrix


class Listed(Dataset):
    def __init__(self, file: Path) -> None:
        self.folder = file.parent
        self.rows = [line.split() for line in file.read_text().splitlines()]

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, index: int, column: int = 0) -> str:
        return str(self.folder / self.rows[index][column])


class PlainFaces(Listed):
    side, augments = 128, True

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        points = PlainFaces.read(self, 0)[1][None]
        self.order = mirror.choose(None, points, np.ones(points.shape[:2], bool), []).order

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        path = self.path(index)
        return cv2.imread(path), np.loadtxt(Path(path).with_suffix(".txt"), np.float32)

    def warped(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, points = self.read(index)
        angle, scale, x, y, flip = np.random.uniform(-1, 1, 5) * self.augments
        matrix = _around(points, self.side, 1.3 / (1 + 0.1 * scale), 30 * angle)
        matrix[:, 2] += np.rint(np.array([x, y]) * 0.05 * self.side)
        if flip > 0:
            matrix[0] = np.array([0, 0, self.side - 1]) - matrix[0]
            points = points[self.order] if self.order else points
        moved = (points @ matrix[:, :2].T + matrix[:, 2]).astype(np.float32)
        return cv2.warpAffine(image, matrix, (self.side, self.side)), moved

    def __getitem__(self, index: int) -> tuple:
        image, points = self.warped(index)
        return _normalised(image), points


class PreloadedFaces(PlainFaces):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.crops, self.points = np.empty((len(self), 256, 256, 3), np.uint8), []
        for index in range(len(self)):
            image, points = super().read(index)
            matrix = _around(points, 256, 2.5)
            self.crops[index] = cv2.warpAffine(image, matrix, (256, 256))
            self.points.append(points @ matrix[:, :2].T + matrix[:, 2])

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.crops[index], self.points[index]


class Tuned(Listed):
    def __getitem__(self, index: int) -> tuple:
        image = cv2.imread(self.path(index))
        height, width = image.shape[:2]
        for _ in range(10):
            area = width * height * np.random.uniform(0.08, 1)
            ratio = (4 / 3) ** np.random.uniform(-1, 1)
            w, h = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
            if 0 < w <= width and 0 < h <= height:
                x, y = np.random.randint(width - w + 1), np.random.randint(height - h + 1)
                image = image[y : y + h, x : x + w]
                break
        image = cv2.resize(image, (224, 224))
        image = cv2.flip(image, 1) if np.random.rand() < 0.5 else image
        out = np.empty((3, 224, 224), np.float32)
        for plane, levels, mean, std in zip(out, cv2.split(image)[::-1], MEAN, STD, strict=True):
            cv2.addWeighted(levels, 1 / 255 / std, levels, 0, -mean / std, plane, cv2.CV_32F)
        return torch.from_numpy(out), int(self.rows[index][1])


def loader(
    dataset: Dataset, workers: int, kind: type = DataLoader, **options: object
) -> DataLoader:
    cv2.setNumThreads(0)
    options = {"batch_size": BATCH, "shuffle": True, "persistent_workers": workers > 0} | options
    collate = getattr(dataset, "collate", None)
    return kind(dataset, num_workers=workers, collate_fn=collate, **options)
