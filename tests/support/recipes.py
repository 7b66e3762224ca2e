"""Random `Dataset`s, as lines of Python that a failing test can print.

A line works on the images `im` and `other`, the array `a` and the tensors `x` and `y`. A line that
raises is noted in the sample and skipped, so errors are compared too. Each `{name}` in a line is
filled from `_CHOICES`.
"""

import copy
import dataclasses
import functools
import io
import pickle
import random
import re

import cv2
import numpy as np
import timm.data
import torch
import torchvision
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import default_collate
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from tests.support import image_files, oracle

_SIZES = (48, 40), (37, 61), (131, 23), (1, 1), (2, 7)
_CHOICES = {
    "n": [1, 2, 5, 16, 17, 24, 31, 32, 40, 75],
    "size": ["({n}, {n})", "[{n}, {n}]", "(16, 16)", "(np.int64({n}), {n})"],
    "edge": [0, 0, 1, 2, 3, 7, -2, 0.5, 1.5, 2.4, "np.float32(2.5)", "np.int64(1)"],
    "box": [
        "({edge}, {edge}, im.width - {edge}, im.height - {edge})",
        "({edge}, {edge}, im.width - {edge}, im.height - {edge})",
        "[{edge}, {edge}, {n}, {n}]",
        "np.array([{edge}, {edge}, {n}, {n}])",
        "(random.randrange(im.width), 0, im.width, im.height)",
    ],
    "smooth": [1, 2, 3, None, "Image.BILINEAR", "Image.Resampling.LANCZOS"],
    "sharp": [0, 4, 5, "Image.Resampling.NEAREST", "max(Image.Resampling)"],
    "filter": ["{smooth}", "{sharp}"],
    "turn": [0, 1, 3, "Image.FLIP_LEFT_RIGHT", 2, 4, 5, 6, "Image.Transpose(1)"],
    "mode": ["'L'", "'RGBA'", "'P'", "'1'", "'HSV'", "'F'", "'CMYK'", "'RGB'", None],
    "T": ["v1", "v2"],
    "by": ["v1.InterpolationMode.BILINEAR", "v1.InterpolationMode.BICUBIC", 1],
    "source": ["str(path)", "path", "io.BytesIO(path.read_bytes())", "bytes(path)"],
    "flag": ["", "", ", 0", ", -1", ", 1", ", cv2.IMREAD_ANYDEPTH", ", flags=129", ", 17"],
    "read_mode": ["", ", 'RGB'", ", mode='GRAY'", ", vision.ImageReadMode.RGB", ", 'RGB', True"],
    "k": [2, 0.5, 255, 1, 3.0, "np.float32(1.5)", "torch.tensor(2.0)", "random.uniform(1, 2)"],
    "operand": ["{k}", "{k}", "{k}", "torch.tensor([0.5, 1, 2]).view(3, 1, 1)"],
    "sign": ["+", "-", "*", "/"],
    "method": ["add", "sub", "mul", "div", "true_divide"],
    "float": ["torch.float32", "torch.float64"],
    "dtype": [
        "{float}",
        "torch.half",
        "torch.bfloat16",
        "torch.uint8",
        "torch.int64",
        "torch.bool",
    ],
    "stats": ["(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)", "[0.5], [0.5]", "[1, 2, 3], [2] * 3"],
    "bool": [True, False],
}
_OPENS = [
    "im = Image.open({source})",
    "im = Image.open({source}, 'r')",
    "im = Image.open({source}).convert('RGB')",
    "im = Image.open({source}).convert('RGB')",
    "with Image.open({source}) as im: im = im.convert('RGB')",
    "with Image.open({source}) as im: im.load()",
    "with open(path, 'rb') as file: im = Image.open(file).convert('RGB')",
    "with open(path, 'rb') as file: im = Image.open(file); im.load()",
    "im = torchvision.datasets.folder.pil_loader(path)",
]
_READS = [
    "a = cv2.imread(str(path){flag})",
    "a = cv2.imread(path)[..., ::-1]",
    "a = cv2.imdecode(np.fromfile(path, np.uint8){flag})",
    "a = cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), 1)",
    "x = vision.decode_image(str(path){read_mode})",
    "x = vision.decode_image(vision.read_file(str(path)){read_mode})",
    "x = vision.read_image(path{read_mode})",
]
_GEOMETRY = [
    "im = im.convert('RGB')",
    "im = im.crop({box})",
    "im = im.crop({box})",
    "im = im.crop(box=None)",
    "im = im.transpose({turn})",
    "im = im.transpose(method={turn})",
    "im = im.resize({size}, {sharp})",
    "im = im.resize(im.size, {filter})",
    "im = im.resize({size}, {filter}, (0.5, 0, im.width, im.height))",
    "im = im.resize({size}, resample={filter}, reducing_gap=1.5)",
    "im = im if im.mode == 'RGB' else im.resize({size}, {smooth})",
    "im = im.copy()",
    "im.load()",
    "other = im",
    "other = im.copy()",
    "im, other = other, im",
    "im = {T}.RandomHorizontalFlip()(im)",
    "im = {T}.RandomVerticalFlip()(im)",
    "im = {T}.CenterCrop({n})(im)",
    "im = {T}.RandomCrop(16, pad_if_needed=True)(im)",
    "im = {T}.Resize({n}, v1.InterpolationMode.NEAREST)(im)",
    "im = ImageOps.exif_transpose(im)",
    "notes.append((im.size, im.mode, im.format, dict(im.getexif()), sorted(im.info)))",
]
_RESIZES = [
    "im = im.resize({size}, {smooth})",
    "im = im.resize(size={size})",
    "im = im.resize((im.width, {n}), {smooth})",
    "im = {T}.Resize({n}, {by})(im)",
    "im = {T}.RandomResizedCrop({n}, interpolation={by})(im)",
    "im = timm.data.RandomResizedCropAndInterpolation(24, interpolation='random')(im)",
    "x = timm.data.create_transform(24, {bool}, color_jitter=0, use_prefetcher=False)(im)",
]
# These never make much of a small difference, so they may follow a resize.
_GENTLE = [
    "im.paste(90, (0, 0, 3, 2))",
    "im.putpixel((0, 0), im.getpixel((im.width - 1, 0)))",
    # Pillow may map these formats read-only. We accept the write that it then refuses.
    "if im.format not in ('BMP', 'TIFF'): im.load()[0, 0] = 70",
    "im.paste(other, (1, 1))",
    "ImageDraw.Draw(im).line((0, 0, 9, 9), 120)",
    "im.info['mark'] = 1",
    "im = im.rotate(random.uniform(0, 90), 0, {bool})",
    "im = {T}.Pad(2, 99)(im)",
    "im = {T}.RandomAffine(20, fill=99)(im)",
    "im = copy.deepcopy(im)",
    "im = copy.copy(im)",
    "im = pickle.loads(pickle.dumps(im))",
    "a = np.array(im)",
    "a = np.asarray(im)",
    "im = Image.fromarray(a)",
    "a[:1] = 80",
    # Pillow goes on decoding a closed WebP, which adds to its `info`, before it raises.
    "if other.format != 'WEBP': other.close()",
]
_HARSH = [
    "im = im.convert({mode})",
    "im = im.convert('RGB', dither=0)",
    "im = im.point(lambda level: level // 2)",
    "im = im.filter(ImageFilter.SHARPEN)",
    "im = im.split()[0]",
    "im = im.reduce(2)",
    "im.putalpha(128)",
    "im.putpalette(list(range(255, -1, -1)) * 3)",
    "im.thumbnail({size}, {sharp})",
    "im.draft('L', (8, 8))",
    "im.seek(1)",
    "im.apply_transparency()",
    "im.info.pop('transparency', None)",
    "ImageOps.exif_transpose(im, in_place=True)",
    "im = ImageEnhance.Color(im).enhance(1.5)",
    "im = {T}.ColorJitter(0.4, 0.4, 0.4, 0.1)(im)",
    "im = {T}.RandAugment()(im)",
    "im = {T}.RandomGrayscale(0.5)(im)",
    "im = timm.data.rand_augment_transform('rand-m9-mstd0.5', dict())(im)",
    "im.save(file := io.BytesIO(), 'JPEG'); im = Image.open(file)",
    "notes.append((im.getextrema(), im.getbbox(), im.getpalette(), im.has_transparency_data))",
]
_TO_TENSOR = [
    "x = v1.ToTensor()(im)",
    "x = v1.ToTensor()(im)",
    "x = {T}.PILToTensor()(im)",
    "x = v2.ToImage()(im)",
    "x = v2.ToDtype({float}, scale=True)(v2.ToImage()(im))",
    "x = timm.data.transforms.MaybeToTensor()(im)",
    "x = timm.data.transforms.MaybePILToTensor()(im)",
    "x = v1.ToTensor()(np.array(im))",
    "x = v1.ToTensor()(im if a is None else a)",
    "x = torch.from_numpy(np.array(im))",
    "x, y = v2.PILToTensor()(im, other)",
]
_ARITHMETIC = [
    "x = {T}.Normalize({stats}, {bool})(x)",
    "x = {T}.Normalize({stats})(x)",
    "x = v2.ToDtype({float}, scale={bool})(x)",
    "x = v1.ConvertImageDtype({float})(x)",
    "x = x.float() {sign} {operand}",
    "x = {k} - x.float()",
    "x = x.float(); x {sign}= {operand}",
    "x = x.to({float}); x.{method}_({operand})",
    "x = torch.{method}(x.float(), {operand})",
    "x = x.float().add(1, alpha=2)",
    "x = -x.double()",
    "x = x.type({float})",
    "x = x.clamp(min=-9)",
    "x = x.clone()",
    "x = x.contiguous()",
    "x = x.to('cpu', copy={bool})",
    "y = x",
    "y = x.float()",
    "y = x.contiguous()",
    "y = x.detach()",
    "y = x.clone()",
    "y = x[1:]",
    "y = x.as_subclass(torch.Tensor)",
    "y = tv_tensors.Image(x)",
    "x, y = y, x",
    "x[0] = 0",
    "x = x.flip(-1)",
    "x = x.permute(1, 2, 0)",
    "x = x[None]",
    "x = torch.stack([x, x])",
    "x = torch.stack((x, y))",
    "x = torch.stack([x, x], dim=1)",
    "x = torch.cat([x, y])",
    "x = v2.ToPureTensor()(x)",
    "x = {T}.RandomHorizontalFlip()(x)",
    "x = {T}.RandomErasing(1)(x)",
    "x = copy.deepcopy(x)",
    "x = torch.tensor(x)",
    "a = x.numpy()",
    "notes.append((x.shape, x.dtype, x.ndim, len(x), x.numel(), x.is_contiguous()))",
]
_HARSH_ARITHMETIC = [
    "x = x {sign} {operand}",
    "x = {operand} {sign} x",
    "x {sign}= {operand}",
    "x.{method}_({operand})",
    "x = x {sign} y",
    "x {sign}= y",
    "x = x.div(7, rounding_mode='floor')",
    "x.clamp_(0.3, 100)",
    "x = torch.clip(x, max={operand})",
    "x = x.to({dtype})",
    "x = x.to(y)",
    "x = x.half()",
    "x = x.type(torch.FloatTensor)",
    "x = x.to(memory_format=torch.channels_last)",
    "x = x.clone(memory_format=torch.contiguous_format)",
    "x = v2.ToDtype({dtype}, scale=True)(x)",
    "torch.mul(x, 2, out=x)",
    "x = x > 0.5",
    "x = x ** 2",
    "x = x - x.float().mean()",
    "im = {T}.ToPILImage()(x)",
    "notes.append((x.type(), x.sum().item(), x.storage_offset(), x.element_size()))",
]
_SAMPLES = ["x", "(x, index)", "(x, y)", "dict(image=x, views=[y, x])", "(x, a)", "(x, im, other)"]
_COLLATES = [
    "default_collate(samples)",
    "default_collate(samples)",
    "default_collate(samples)",
    "default_collate(xs).float().mul_(2), xs[0]",
    "torch.stack(xs)",
    "torch.stack(xs, 0).to(memory_format=torch.contiguous_format).float()",
    "torch.stack(xs).contiguous(memory_format=torch.channels_last)",
    "torch.stack(xs, dim=-1)",
    "torch.stack([torch.stack(xs), torch.stack(xs[::-1])])",
    "v1.Normalize({stats}, {bool})(torch.stack(xs).float())",
    "torch.cat(xs)",
    "samples",
    "tuple(zip(*samples))",
    "Hidden(samples, Hidden(torch.stack(xs), None))",
    "Hidden(samples, set())",
]


@dataclasses.dataclass
class Hidden:
    first: object
    second: object


_NAMES = {
    each.__name__.rpartition(".")[2]: each
    for each in (
        *(copy, io, pickle, random, cv2, timm, torch, torchvision, v2, tv_tensors, Hidden),
        *(Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps, default_collate),
    )
} | {"np": np, "v1": transforms, "vision": torchvision.io}
_compiled = functools.cache(lambda line: compile(line, "<recipe>", "exec"))


def write_files(folder):
    paths = [
        image_files.write(folder, kind, size, seed)
        for seed, kind in enumerate(image_files.KINDS)
        for size in _SIZES
    ]
    image_files.settle()
    return paths


def _run(lines, **names):
    names |= _NAMES | {"notes": []}
    for line in lines:
        try:
            exec(_compiled(line), names)
        except Exception as error:
            names["notes"].append((line, oracle.text_of(error)))
    return names


@dataclasses.dataclass
class Recipe(torch.utils.data.Dataset):
    paths: list
    lines: list
    collate_line: str
    resizes: bool
    options: dict

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        blank = dict.fromkeys(["im", "other", "a", "x", "y", "sample"])
        names = _run(self.lines, path=self.paths[index], index=index, **blank)
        return names["sample"], names["x"], repr(names["notes"])

    def collate(self, triples):
        samples, xs, notes = map(list, zip(*triples, strict=True))
        names = _run([self.collate_line], samples=samples, xs=xs, batch=samples)
        # In a worker, torch's words for samples of two sizes are about its shared memory.
        errors = [text.partition(":")[0] for _, text in names["notes"]]
        return notes, errors, names["batch"]

    def check(self):
        return oracle.check(self, 0, self.resizes, collate_fn=self.collate, **self.options)

    def __str__(self):
        names = [path.name for path in self.paths]
        return "\n".join([f"{names} {self.options}", *self.lines, self.collate_line])


def recipe(seed, paths):
    rng = random.Random(seed)

    def filled(text):
        return re.sub(r"{(\w+)}", lambda name: filled(str(rng.choice(_CHOICES[name[1]]))), text)

    def some(lines, *counts):
        return [filled(line) for line in rng.choices(lines, k=rng.choice(counts))]

    resizes, lines = rng.random() < 0.4, []
    touches = _GENTLE if resizes else _GENTLE + _HARSH
    for is_first in (True, False)[: rng.choice([1, 1, 2])]:
        lines += [] if is_first else ["other, y = im, x"]
        lines += some(_OPENS, 1) + some(_READS, 0, 0, 1) + ["other = im"] * is_first
        steps = some(_GEOMETRY, 0, 1, 2, 4) + some(touches, 0, 0, 1, 3)
        steps += some(_RESIZES, 1, 1, 2) if resizes else []
        lines += rng.sample(steps, len(steps))
        if rng.random() < 0.6:  # Images of one size and mode can be stacked.
            lines.append(f"im = im.convert('RGB').resize((24, 20), {2 * resizes})")
        lines += some(_TO_TENSOR, 1, 1, 1, 1, 0) + ["y = x"] * is_first
        lines += some(_ARITHMETIC if resizes else _ARITHMETIC + _HARSH_ARITHMETIC, 0, 1, 2, 3, 6)
        lines += some(touches, 0, 0, 0, 1)
    lines.append(f"sample = {rng.choice(_SAMPLES)}")
    options = {"batch_size": rng.choice([1, 2, 3]), "shuffle": rng.random() < 0.5}
    # torch's workers lose a batch with a closed image, and free the memory of `numpy()`'s array.
    can_travel = "other" not in lines[-1] and "a = x.numpy()" not in lines
    options["num_workers"] = int(rng.random() < 0.04 and can_travel)
    if resizes:  # Where a filter overshoots black or white, the order of Pillow's passes shows.
        paths = [path for path in paths if not path.name.endswith(("bits.png", "deep.png"))]
    return Recipe(rng.sample(paths, 3), lines, f"batch = {some(_COLLATES, 1)[0]}", resizes, options)
