"""Each kind of field: its way into `build_store`, and its cost locally and over TCP."""

import functools
import shutil
from collections.abc import Callable, Iterator

import albumentations as alb
import numpy as np
import torch
import webdataset
from torchvision.transforms import v2

from benchmarks.costs import data, libraries
from benchmarks.costs.each_op import Case, row_of
from benchmarks.costs.meter import Meter, Row, cost_of
from loader_client import ops
from loader_server import build_store
from loader_server.fields.table import EXTRA_ROLES, ROLES


def _chains(side: int, has_colours: bool) -> dict[str, tuple]:
    """Return each chain as a function of our ops or torchvision's, and in Albumentations."""
    crop = alb.CenterCrop(side, side)
    chains = {
        "resized": (
            lambda m: [m.RandomResizedCrop(side), m.RandomHorizontalFlip()],
            [alb.RandomResizedCrop((side, side)), alb.HorizontalFlip()],
        ),
        "rotated": (
            lambda m: [m.CenterCrop(side), m.RandomRotation(30, interpolation="bilinear")],
            [crop, alb.Rotate(30, p=1)],
        ),
    }
    if has_colours:
        chains["jittered"] = (
            lambda m: [m.CenterCrop(side), m.ColorJitter(0.4, 0.4, 0.4, 0.1)],
            [crop, alb.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1)],
        )
        chains["blurred"] = (
            lambda m: [m.CenterCrop(side), m.GaussianBlur(9)],
            [crop, alb.GaussianBlur((9, 9), (0.1, 2), p=1)],
        )
    return chains


def _case(name: str, side: int, chain_in: Callable, steps: list) -> Case:
    ours = [*chain_in(ops), *([ops.InstanceMasks()] if name == "instance masks" else [])]
    if not data.KINDS[name].is_deep:
        return Case(ours, chain_in(v2), steps, kind=name)
    # Both libraries make floats after the crop, and give grey the three channels that we give it.
    first, *rest = chain_in(v2)
    floats = v2.ToDtype(torch.float32, scale=True)
    is_cut = isinstance(first, v2.CenterCrop)
    theirs = [first, floats, *rest] if is_cut else [floats, first, *rest]
    steps = [steps[0], libraries.as_step(_as_floats), *steps[1:]]
    if "grey" in name:
        theirs.append(v2.RGB())
        steps.append(libraries.as_step(lambda x: np.broadcast_to(x.squeeze(), (3, side, side))))
    return Case(ours, theirs, steps, kind=name, is_float=True, torchvision=("tensors",))


def _as_floats(image: np.ndarray) -> np.ndarray:
    return np.multiply(image, np.float32(1 / 65535), dtype=np.float32)


@functools.cache
def _start_of_a_build(meter: Meter) -> float:
    """Return the cost of building next to nothing, which the rows leave out."""
    few = [{"image": image} for image in data.pictures(data.SIZES[0])[:3]]
    paths = (meter.folder / f"few-{number}.store" for number in range(3))
    return min(cost_of(functools.partial(build_store, few, x, workers=1)) for x in paths)


def _build_cost(meter: Meter, name: str, size: data.Size) -> float:
    data.samples(name, size)
    start = _start_of_a_build(meter)
    return max(cost_of(lambda: data.store(meter.folder, name, size)) - start, 0) / size.count


def _writing_costs(meter: Meter, name: str, size: data.Size) -> dict[str, float]:
    samples, tar = data.samples(name, size), meter.folder / "written.tar"

    def write() -> None:
        with webdataset.TarWriter(str(tar)) as writer:
            for number, sample in enumerate(samples):
                writer.write({"__key__": str(number), "pyd": sample})

    cost = cost_of(write) / size.count
    tar.unlink()
    return {"webdataset": cost}


def rows(meter: Meter) -> Iterator[Row]:
    if missing := (ROLES | EXTRA_ROLES).keys() - data.KINDS.keys():
        raise LookupError(f"Add {', '.join(sorted(missing))} to KINDS in {data.__file__}.")
    for size in data.SIZES:
        for name, kind in data.KINDS.items():
            _delete_stores(meter)
            ours = functools.partial(_build_cost, meter, name, size)
            theirs = functools.partial(_writing_costs, meter, name, size)
            yield Row(f"{name} build_store/{size.name}", ours, theirs, is_paid_once=True)
            for how, chains in _chains(size.side, kind.has_colours).items():
                case = _case(name, size.side, *chains)
                yield row_of(meter, f"{name} {how}", case, size)
                if how == "resized":
                    yield row_of(meter, f"{name} over TCP", case, size, over_tcp=True)


def _delete_stores(meter: Meter) -> None:
    """Make the next build start from nothing, and keep the folder small."""
    meter.close()
    for store in meter.folder.glob("*.store"):
        shutil.rmtree(store)
