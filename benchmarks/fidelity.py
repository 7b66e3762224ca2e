"""How close each encoding and each filter comes to torchvision on Pillow, as median PSNR."""

import statistics

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from benchmarks import baselines, inputs
from loader_client import ZmqDataset

_MOST = 320
_STORES = {
    ("--encoding=original",): 42,
    ("--encoding=raw",): None,
    ("--encoding=blocks",): 41.5,
    ("--encoding=jpeg",): 36.5,
    ("--encoding=raw", "--max-side=256"): None,
}


def _psnr(data: inputs.Inputs, flags: tuple[str, ...], side: int, name: str = "bilinear") -> float:
    """Of `Resize(side)`, and a `CenterCrop` of seven eighths of that."""
    files, scores = baselines.Listed(data.list_of("photos")), []
    chain = v2.Compose([v2.Resize(side, InterpolationMode(name)), v2.CenterCrop(side * 7 // 8)])
    some = range(min(len(files), _MOST))
    store = data.store("photos", *flags)
    with ZmqDataset(store, chain, batch_size=32, indices=some, dtype=torch.uint8) as ds:
        for at, image in enumerate(image for batch in ds for image in batch["image"]):
            wanted = np.asarray(chain(Image.open(files.path(at)).convert("RGB")), float)
            error = np.mean((image.permute(1, 2, 0).numpy() - wanted) ** 2)
            scores.append(10 * np.log10(255**2 / max(error, 1e-4)))
    return statistics.median(scores)


def fidelity(data: inputs.Inputs) -> list[tuple]:
    whole = "--encoding=raw", "--max-side=0"
    return [
        *(
            (f"PSNR, {' '.join(flags)}, dB", _psnr(data, flags, 256), ">=", least)
            for flags, least in _STORES.items()
        ),
        *(
            (f"PSNR, {name} to {side} px, dB", _psnr(data, whole, side, name), ">=", 50)
            for name in ("bilinear", "bicubic", "lanczos")
            for side in (96, 256, 640)
        ),
    ]
