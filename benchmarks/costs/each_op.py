"""Each op, on uint8 batches where it allows them. An op that keeps the size follows a crop."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import albumentations as alb
import cv2
import numpy as np
import torch
from PIL import ImageOps
from torchvision.transforms import v2

from benchmarks.costs import data, libraries
from benchmarks.costs.meter import Meter, Row
from benchmarks.inputs import MEAN, STD
from loader_client import ops

_TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@dataclass(frozen=True)
class Case:
    """An op's chain, and the same work in each library that has it.

    `torchvision` names the forms of image that its chain takes. `by_hand` takes a sample.
    """

    ours: list
    v2_chain: list | None = None
    albumentations: list | None = None
    by_hand: Callable[[dict], object] | None = None
    kind: str = "label"
    is_float: bool = False
    torchvision: tuple[str, ...] = ("Pillow", "tensors")


def _window(sample: dict, side: int, points: np.ndarray) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    scale = side / (1.25 * (high - low).max())
    matrix = np.column_stack([np.eye(2) * scale, side / 2 - scale * (low + high) / 2])
    return cv2.warpAffine(sample["image"], matrix, (side, side))


def _aligned(sample: dict, side: int, template: np.ndarray) -> np.ndarray:
    matrix, _ = cv2.estimateAffinePartial2D(sample["landmarks"], template, method=cv2.LMEDS)
    return cv2.warpAffine(sample["image"], matrix, (side, side))


def _heatmaps(sample: dict, side: int) -> np.ndarray:
    """Draw Gaussians as the product of a row and a column, which is the quickest way in numpy."""
    points = sample["landmarks"] / sample["image"].shape[1::-1] * (side // 4)
    distances = (np.arange(side // 4) - points[..., None]).astype(np.float32)
    across, down = np.exp(-(distances**2) / 8).transpose(1, 0, 2)
    return sample["image"][:side, :side], down[:, :, None] * across[:, None]


def mosaic_by_hand(sample: dict, side: int) -> list[np.ndarray]:
    """Fit four copies of the sample into a frame, and crop its middle, as YOLO's loaders do."""
    frames = []
    for pixels in sample["image"], *sample.get("box_masks", ()):
        frame = np.zeros((2 * side, 2 * side, *pixels.shape[2:]), np.uint8)
        how = cv2.INTER_LINEAR if pixels.ndim == 3 else cv2.INTER_NEAREST
        for top, left in (0, 0), (0, side), (side, 0), (side, side):
            fitted = cv2.resize(pixels, (side, side), interpolation=how)
            frame[top : top + side, left : left + side] = fitted
        frames.append(frame[side // 2 :, side // 2 :][:side, :side])
    return frames


def _one_hot(sample: dict, side: int) -> tuple:
    planes = sample["mask"][:side, :side] == np.arange(data.CLASSES, dtype=np.uint8)[:, None, None]
    return sample["image"][:side, :side], planes.astype(np.float32)


def _mixed(mix: Callable, side: int) -> Callable[[dict], object]:
    """Return a function that mixes a batch of one sample, so that its cost is a sample's."""
    prepare = v2.Compose([v2.ToImage(), v2.CenterCrop(side), *_TO_FLOATS])
    return lambda sample: mix(prepare(sample["image"])[None], torch.tensor([sample["label"]]))


def _shared(side: int) -> dict[str, Case]:
    """Return the cases of the ops that have torchvision's names and arguments."""
    crop, crop_first = alb.CenterCrop(side, side), (lambda m: [m.CenterCrop(side)])
    fit = {"size": (side, side)}
    short = side * 8 // 7

    def case(name, arguments, step=None, before=None, after=None, **details) -> Case:
        def chain(module) -> list:
            op = getattr(module, name)(**arguments)
            return [*(before(module) if before else []), op, *(after(module) if after else [])]

        steps = step and [*([crop] if before else []), step, *([crop] if after else [])]
        return Case(chain(ops), chain(v2), steps, **details)

    def on_crop(name, step=None, **arguments) -> Case:
        return case(name, arguments, step, crop_first)

    def on_boxes(name, **arguments) -> Case:
        return case(name, arguments, after=lambda m: [m.Resize(**fit)], kind="boxes")

    bilinear, always = {"interpolation": "bilinear"}, {"p": 1}
    cases = {
        "Resize": case("Resize", fit, alb.Resize(side, side)),
        "RandomResize": case(
            "RandomResize", {"min_size": side, "max_size": short}, after=crop_first
        ),
        "CenterCrop": case("CenterCrop", fit, crop),
        "RandomCrop": case("RandomCrop", fit, alb.RandomCrop(side, side)),
        "RandomCrop reflect": case("RandomCrop", fit | {"padding": 7, "padding_mode": "reflect"}),
        "Pad": on_crop("Pad", alb.Pad(7), padding=7),
        "RandomAffine": on_crop(
            "RandomAffine",
            alb.Affine((0.7, 1.3), (-0.1, 0.1), rotate=(-30, 30), shear=(-9, 9), p=1),
            degrees=30,
            translate=(0.1, 0.1),
            scale=(0.7, 1.3),
            shear=9,
            **bilinear,
        ),
        "RandomHorizontalFlip": on_crop("RandomHorizontalFlip", alb.HorizontalFlip(1), p=1),
        "RandomVerticalFlip": on_crop("RandomVerticalFlip", alb.VerticalFlip(1), p=1),
        "ColorJitter": on_crop(
            "ColorJitter",
            alb.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1),
            **dict.fromkeys(("brightness", "contrast", "saturation"), 0.4),
            hue=0.1,
        ),
        "Grayscale": on_crop("Grayscale", alb.ToGray(p=1), num_output_channels=3),
        "RandomGrayscale": on_crop("RandomGrayscale", alb.ToGray(p=1), p=1),
        "GaussianBlur": on_crop(
            "GaussianBlur", alb.GaussianBlur((9, 9), (0.1, 2), p=1), kernel_size=9
        ),
        "GaussianBlur 23": on_crop(
            "GaussianBlur", alb.GaussianBlur((23, 23), (0.1, 2), p=1), kernel_size=23
        ),
        "RandomSolarize": on_crop("RandomSolarize", alb.Solarize(p=1), threshold=128, p=1),
        "RandomPosterize": on_crop("RandomPosterize", alb.Posterize(p=1), bits=4, p=1),
        "RandomInvert": on_crop("RandomInvert", alb.InvertImg(1), p=1),
        "RandomEqualize": on_crop("RandomEqualize", alb.Equalize(p=1), p=1),
        "RandomAutocontrast": on_crop("RandomAutocontrast", alb.AutoContrast(p=1), p=1),
        "RandomAdjustSharpness": on_crop(
            "RandomAdjustSharpness", alb.Sharpen(p=1), sharpness_factor=2, p=1
        ),
        "RandomPhotometricDistort": on_crop("RandomPhotometricDistort"),
        "RandomErasing": case(
            "RandomErasing", always, alb.Erasing(p=1), crop_first, torchvision=("tensors",)
        ),
        "RandomIoUCrop": on_boxes("RandomIoUCrop"),
        "RandomZoomOut": on_boxes("RandomZoomOut", p=1),
        "ScaleJitter": case(
            "ScaleJitter", {"target_size": (side, side)}, after=crop_first, kind="boxes"
        ),
        "RandomShortestSize": case(
            "RandomShortestSize", {"min_size": [side, short]}, after=crop_first, kind="boxes"
        ),
        "SanitizeBoundingBoxes": case("SanitizeBoundingBoxes", {}, None, crop_first, kind="boxes"),
        "ConvertBoundingBoxFormat": case(
            "ConvertBoundingBoxFormat", {"format": "CXCYWH"}, None, crop_first, kind="boxes"
        ),
    }
    for name in "RandAugment", "TrivialAugmentWide", "AutoAugment":
        cases[name] = on_crop(name, **bilinear)
    flags = cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4, cv2.INTER_NEAREST
    for name, flag in zip(("bilinear", "bicubic", "lanczos", "nearest"), flags, strict=True):
        suffix = "" if name == "bilinear" else f" {name}"
        forms = ("Pillow",) if name in ("bicubic", "lanczos") else ("Pillow", "tensors")
        cases[f"RandomResizedCrop{suffix}"] = case(
            "RandomResizedCrop",
            fit | {"interpolation": name},
            alb.RandomResizedCrop((side, side), interpolation=flag),
            torchvision=forms,
        )
        if name != "lanczos":
            cases[f"RandomRotation{suffix}"] = case(
                "RandomRotation",
                {"degrees": 30, "interpolation": name},
                alb.Rotate(30, flag, p=1),
                crop_first,
                torchvision=forms,
            )
    return cases


def cases(side: int) -> dict[str, Case]:
    """Return a case for each op under its name, and variants under that name and a further word."""
    crop, v2_crop, alb_crop = ops.CenterCrop(side), v2.CenterCrop(side), alb.CenterCrop(side, side)
    template = data.outlines(np.random.default_rng(1), np.empty((side, side)))[0]
    flips = [alb.HorizontalFlip(1), alb.VerticalFlip(1)]
    views = v2.RandomResizedCrop(side)
    window = {"kind": "landmarks"}
    return _shared(side) | {
        "Normalize": Case(
            [crop, ops.Normalize(MEAN, STD)],
            [v2_crop, *_TO_FLOATS, v2.Normalize(MEAN, STD)],
            [alb_crop, alb.Normalize()],
            is_float=True,
        ),
        "RandomErasing noise": Case(
            [crop, ops.Normalize(MEAN, STD), ops.RandomErasing(1, value="random")],
            [v2_crop, *_TO_FLOATS, v2.Normalize(MEAN, STD), v2.RandomErasing(1, value="random")],
            is_float=True,
        ),
        "MixUp": Case(
            [crop, ops.MixUp()],
            by_hand=_mixed(v2.MixUp(num_classes=data.CLASSES), side),
            is_float=True,
        ),
        "CutMix": Case(
            [crop, ops.CutMix()],
            by_hand=_mixed(v2.CutMix(num_classes=data.CLASSES), side),
            is_float=True,
        ),
        "RandomApply": Case(
            [crop, ops.RandomApply([ops.RandomVerticalFlip(1)])],
            [v2_crop, v2.RandomApply([v2.RandomVerticalFlip(1)])],
        ),
        "RandomChoice": Case(
            [crop, ops.RandomChoice([ops.RandomHorizontalFlip(1), ops.RandomVerticalFlip(1)])],
            [v2_crop, v2.RandomChoice([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)])],
            [alb_crop, alb.OneOf(flips, p=1)],
        ),
        "Views": Case(
            [ops.Views([[ops.RandomResizedCrop(side)]] * 2)], [lambda x: [views(x), views(x)]]
        ),
        "Letterbox": Case(
            [ops.Letterbox(side)], None, [alb.LongestMaxSize(side), alb.PadIfNeeded(side, side)]
        ),
        "PadToBatch": Case(
            [ops.Resize(side // 2, max_size=side), ops.PadToBatch()],
            [v2.Resize(side // 2, max_size=side), v2_crop],
        ),
        "RandomHSV": Case([crop, ops.RandomHSV()], None, [alb_crop, alb.HueSaturationValue(p=1)]),
        "ToBGR": Case(
            [crop, ops.ToBGR()],
            by_hand=lambda x: cv2.cvtColor(x["image"][:side, :side], cv2.COLOR_RGB2BGR),
        ),
        "Python": Case(
            [crop, ops.Python(ImageOps.invert)],
            [v2_crop, lambda x: ImageOps.invert(x["image"])],
            torchvision=("Pillow",),
        ),
        "Custom": Case(
            [crop, ops.Custom("invert")], None, [alb_crop, libraries.as_step(lambda x: 255 - x)]
        ),
        "CropToLandmarks": Case(
            [ops.CropToLandmarks(side)],
            by_hand=lambda x: _window(x, side, x["landmarks"]),
            **window,
        ),
        "AlignToLandmarks": Case(
            [ops.AlignToLandmarks(template.tolist(), side)],
            by_hand=lambda x: _aligned(x, side, template),
            **window,
        ),
        "NormalizeLandmarks": Case(
            [crop, ops.NormalizeLandmarks()], [v2_crop], [alb_crop], **window
        ),
        "Heatmaps": Case(
            [crop, ops.Heatmaps(side // 4, 2)], by_hand=lambda x: _heatmaps(x, side), **window
        ),
        "CropToBox": Case(
            [ops.CropToBox(side)],
            by_hand=lambda x: _window(x, side, x["box"].reshape(2, 2)),
            kind="box",
        ),
        "Mosaic": Case(
            [ops.Mosaic(side), crop], by_hand=lambda x: mosaic_by_hand(x, side), kind="boxes"
        ),
        "Mosaic with masks": Case(
            [ops.Mosaic(side), crop, ops.InstanceMasks()],
            by_hand=lambda x: mosaic_by_hand(x, side),
            kind="instance masks",
        ),
        "NormalizeBoxes": Case([crop, ops.NormalizeBoxes()], [v2_crop], [alb_crop], kind="boxes"),
        "InstanceMasks": Case(
            [crop, ops.InstanceMasks()], [v2_crop], [alb_crop], kind="instance masks"
        ),
        "OneHotMask": Case(
            [crop, ops.OneHotMask(data.CLASSES)], by_hand=lambda x: _one_hot(x, side), kind="mask"
        ),
    }


def our_cost(meter: Meter, case: Case, size: data.Size, over_tcp: bool = False) -> float:
    store = data.store(meter.folder, case.kind, size)
    dtype = torch.float32 if case.is_float else torch.uint8
    options = {"batch_size": size.batch_size, "dtype": dtype}
    if isinstance(case.ours[-1], ops.Python):
        # Only a server that the dataset starts runs Python steps.
        options["server_args"] = ["--workers=1"]
    return meter.served(store, case.ours, over_tcp, **options)


def library_costs(meter: Meter, case: Case, size: data.Size) -> dict[str, float]:
    samples, costs = data.samples(case.kind, size), {}
    for form in case.torchvision if case.v2_chain else ():
        cost = libraries.torchvision_cost(meter, case.v2_chain, samples, form == "Pillow")
        costs[f"torchvision on {form}"] = cost
    if case.albumentations:
        costs["Albumentations"] = libraries.albumentations_cost(meter, case.albumentations, samples)
    if case.by_hand:
        costs["by hand"] = libraries.function_cost(meter, case.by_hand, samples)
    return costs


def row_of(meter: Meter, name: str, case: Case, size: data.Size, over_tcp: bool = False) -> Row:
    ours = functools.partial(our_cost, meter, case, size, over_tcp)
    return Row(f"{name}/{size.name}", ours, functools.partial(library_costs, meter, case, size))


def rows(meter: Meter) -> Iterator[Row]:
    for size in data.SIZES:
        table = cases(size.side)
        if missing := set(ops.__all__) - {"Op"} - table.keys():
            raise LookupError(f"Add a case for {', '.join(sorted(missing))} to {__file__}.")
        # The cases of one kind share a server.
        for name, case in sorted(table.items(), key=lambda item: (item[1].kind, item[0])):
            yield row_of(meter, name, case, size)
