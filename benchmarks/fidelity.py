"""How close each encoding and each filter comes to torchvision on Pillow, as median PSNR."""

import statistics
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from benchmarks import baselines, inputs, stores
from loader_client import ZmqDataset, ops

_MOST = 320
_STORES = {
    ("--encoding=original",): 50,
    ("--encoding=raw",): None,
    ("--encoding=blocks",): 41.5,
    ("--encoding=jpeg",): 36.5,
    ("--encoding=raw", "--max-side=256"): None,
}


def _decibels(image: np.ndarray, wanted: np.ndarray) -> float:
    error = np.mean((image.astype(float) - wanted) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-4))


def psnr(data: inputs.Inputs, store: Path, side: int, name: str = "bilinear") -> float:
    """Return the median PSNR of `Resize(side)` and a `CenterCrop` of seven eighths of that."""
    files, scores = baselines.Listed(data.list_of("photos")), []
    chain = v2.Compose([v2.Resize(side, InterpolationMode(name)), v2.CenterCrop(side * 7 // 8)])
    some = range(min(len(files), _MOST))
    with ZmqDataset(store, chain, batch_size=32, indices=some, dtype=torch.uint8) as ds:
        for index, image in enumerate(image for batch in ds for image in batch["image"]):
            wanted = np.asarray(chain(Image.open(files.path(index)).convert("RGB")), float)
            scores.append(_decibels(image.permute(1, 2, 0).numpy(), wanted))
    return statistics.median(scores)


def _small_crops(data: inputs.Inputs, file: Path) -> float:
    """Return the median PSNR of small crops from a large default store, against raw pixels."""
    exact, crops = file.parent.with_suffix(".exact"), []
    inputs.build(file, exact, "--encoding=raw", "--max-side=0")
    for store in (stores.as_large(file, data), exact):
        chain = [ops.RandomResizedCrop(224, scale=(0.08, 0.1))]
        with ZmqDataset(store, chain, batch_size=1, seed=0, dtype=torch.uint8) as ds:
            crops.append([batch["image"].numpy().copy() for _ in range(8) for batch in ds])
    return statistics.median(map(_decibels, *crops))


def default_store(data: inputs.Inputs) -> list[tuple]:
    file, photos = data.list_of("photos"), baselines.Listed(data.list_of("photos"))
    paths = map(photos.path, range(min(len(photos), _MOST)))
    (folder := data.folder / "over-900").mkdir()
    large = [f"{path} 0" for path in paths if max(Image.open(path).size) > 900]
    (folder / "train.txt").write_text("\n".join(large))
    lists = {"12-megapixel collages": stores.collages(data, 8)}
    lists |= {f"{len(large)} photos of over 900 px": folder / "train.txt"} if large else {}
    return [
        ("PSNR, the default store, dB", psnr(data, data.store("photos"), 256), ">=", 50),
        ("... of a large set", psnr(data, stores.as_large(file, data), 256), ">=", 50),
        *(
            (f"... small crops of {x}", _small_crops(data, path), ">=", 42)
            for x, path in lists.items()
        ),
    ]


def predictions(data: inputs.Inputs) -> list[tuple]:
    """Compare a trained model's classes with those under torch's loader. It downloads the model."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    chain = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = baselines.Listed(file := data.list_of("photos"))
    some = range(min(len(files), _MOST))
    images = [chain(Image.open(files.path(index)).convert("RGB")) for index in some]
    with (
        torch.no_grad(),
        ZmqDataset(stores.as_large(file, data), chain, batch_size=32, indices=some) as ds,
    ):
        ours = torch.cat([model(batch["image"]).argmax(1) for batch in ds])
        batches = torch.utils.data.DataLoader(images, batch_size=32)
        theirs = torch.cat([model(batch).argmax(1) for batch in batches])
    same = 100 * (ours == theirs).double().mean().item()
    return [("the same prediction from a large default store, %", same, ">=", 99.5)]


def fidelity(data: inputs.Inputs) -> list[tuple]:
    whole = data.store("photos", "--encoding=raw", "--max-side=0")
    return [
        *(
            (f"PSNR, {' '.join(x)}, dB", psnr(data, data.store("photos", *x), 256), ">=", least)
            for x, least in _STORES.items()
        ),
        *(
            (f"PSNR, {name} to {side} px, dB", psnr(data, whole, side, name), ">=", 50)
            for name in ("bilinear", "bicubic", "lanczos")
            for side in (96, 256, 640)
        ),
    ]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fidelity, default_store, predictions)}
    inputs.run_parts("fidelity", __doc__, parts, on_request=["predictions"])
