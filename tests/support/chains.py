"""Random chains of torchvision's and timm's transforms with their chance taken out."""

import timm.data.auto_augment as timm_policies
import torch
from PIL import Image
from timm.data import transforms as timm_transforms
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PADDINGS = ("constant", "constant", "edge", "reflect", "symmetric")


def _fixed(rng, low, high):
    return (round(rng.uniform(low, high), 2),) * 2


def _fill(rng, kind, image):
    grey, colour = rng.randint(0, 255), tuple(rng.randint(0, 255) for _ in range(3))
    if torch.is_tensor(image) and image.is_floating_point():
        return rng.choice([0, 1])
    if kind is v1:
        return rng.choice([0, grey, colour if isinstance(image, Image.Image) else grey])
    named = rng.choice([Image.Image, tv_tensors.Image if torch.is_tensor(image) else torch.Tensor])
    by_type = {named: colour, tv_tensors.Mask: 255}
    return rng.choice([0, grey, by_type | {"others": 7}])


def _geometry(rng, kind, image, paddings):
    size, is_pil = (rng.randint(24, 110), rng.randint(24, 110)), isinstance(image, Image.Image)
    resizing = {
        "interpolation": rng.choice([Mode.BILINEAR] * 3 + [Mode.BICUBIC] * 2 + [Mode.NEAREST]),
        "antialias": rng.random() < 0.7,
    }
    warping = {
        "interpolation": rng.choice([Mode.NEAREST, Mode.BILINEAR, *[Mode.BICUBIC] * is_pil]),
        "fill": _fill(rng, kind, image),
    }
    centre, shear = rng.choice([None, None, (20, 11)]), _fixed(rng, -20, 20) + _fixed(rng, -9, 9)
    sides, (height, width) = [rng.randint(-4, 12) for _ in range(4)], v2.functional.get_size(image)
    return rng.choice(
        [
            lambda: kind.Resize(rng.choice([size, size[0]]), **resizing),
            lambda: kind.Resize(rng.choice([size, size[0]]), **resizing),
            # No window of this area fits, so it takes the middle.
            lambda: kind.RandomResizedCrop(size, (9, 9), _fixed(rng, 0.6, 1.6), **resizing),
            lambda: kind.CenterCrop(size),
            lambda: kind.CenterCrop((min(size[0], height), min(size[1], width))),
            lambda: kind.Pad(sides, warping["fill"]),
            lambda: kind.Pad([*map(abs, sides)], warping["fill"], rng.choice(paddings)),
            lambda: kind.RandomCrop((height + 6, width + 6), 3, fill=warping["fill"]),
            lambda: kind.RandomHorizontalFlip(1),
            lambda: kind.RandomVerticalFlip(1),
            lambda: kind.RandomRotation(_fixed(rng, -170, 170), center=centre, **warping),
            lambda: kind.RandomRotation(_fixed(rng, -170, 170), expand=True, **warping),
            lambda: kind.RandomAffine(
                _fixed(rng, -40, 40), None, _fixed(rng, 0.6, 1.4), shear, center=centre, **warping
            ),
        ]
    )()


def _colour(rng, kind):
    return rng.choice(
        [
            lambda: kind.ColorJitter(brightness=_fixed(rng, 0.5, 1.5)),
            lambda: kind.ColorJitter(contrast=_fixed(rng, 0.5, 1.5)),
            lambda: kind.ColorJitter(saturation=_fixed(rng, 0.5, 1.5)),
            lambda: kind.ColorJitter(hue=_fixed(rng, -0.3, 0.3)),
            lambda: kind.Grayscale(3),
            lambda: kind.GaussianBlur(rng.choice([3, 7]), _fixed(rng, 0.4, 2)),
            lambda: kind.RandomAdjustSharpness(rng.choice([0, 2]), 1),
            lambda: kind.RandomAutocontrast(1),
            lambda: kind.RandomInvert(1),
            lambda: kind.RandomEqualize(1),
            lambda: kind.RandomPosterize(rng.randint(3, 6), 1),
            lambda: kind.RandomSolarize(rng.randint(100, 200), 1),
        ]
    )()


def _timms(rng):
    size, mode = (rng.randint(24, 110), rng.randint(24, 110)), rng.choice(["bilinear", "bicubic"])
    change = timm_policies.AugmentOp(
        rng.choice(["Solarize", "SolarizeAdd", "Contrast", "Color", "Sharpness", "Equalize"]),
        prob=1,
        magnitude=rng.randint(3, 7),
        hparams={"img_mean": (124, 116, 104)},
    )
    return rng.choice(
        [
            timm_transforms.ResizeKeepRatio(size, rng.choice([0, 1]), mode),
            timm_transforms.CenterCropOrPad(size, rng.choice([0, (124, 116, 104)])),
            timm_transforms.RandomResizedCropAndInterpolation(size, (9, 9), (1, 1), mode),
            timm_policies.RandAugment([change], 1),
        ]
    )


def _conversion(rng, kind, image):
    if isinstance(image, Image.Image):
        return rng.choice([v1.ToTensor, v1.PILToTensor] if kind is v1 else [v2.ToImage])()
    if not image.is_floating_point():
        return (
            v1.ConvertImageDtype(torch.float32) if kind is v1 else v2.ToDtype(torch.float32, True)
        )
    return kind.Normalize(MEAN, STD)


def random_chain(rng, kind, image, has_boxes=False):
    """Return up to six transforms of `v1` or `v2` that the library can run on this PIL image."""
    chain, length, is_normalized = [], rng.randint(2, 6), False
    while len(chain) < length:
        draw = rng.random()
        if draw < 0.15 and not is_normalized:
            transform = _conversion(rng, kind, image)
        elif draw < 0.25 and kind is v1 and isinstance(image, Image.Image):
            transform = _timms(rng)
        elif draw < 0.5 and not is_normalized:
            transform = _colour(rng, kind)
        else:
            transform = _geometry(rng, kind, image, _PADDINGS[:1] if has_boxes else _PADDINGS)
        # A second equalisation counts the first one's whites, and one more can move all by a tenth.
        if sum(isinstance(each, kind.RandomEqualize) for each in (*chain, transform)) > 1:
            continue
        try:
            image = transform(image)
        except (ValueError, TypeError, RuntimeError):
            continue
        chain.append(transform)
        is_normalized |= isinstance(transform, kind.Normalize)
    return chain
