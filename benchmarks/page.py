"""`make bench`: measure every figure of docs/performance.md, and write its tables as Markdown."""

import functools
import importlib
import shutil
import sys
import time
from pathlib import Path

import psutil

from benchmarks import fidelity, inputs, peers, speed, stores
from benchmarks.bare import Bare
from benchmarks.trial import Trial
from loader_server.machine import usable_cores

TORCH, DROPIN, ZMQ = "torch's `DataLoader`", "Our `DataLoader`", "`ZmqDataset`"
LARGE, ORIGINAL = f"{ZMQ}, large set", f"{ZMQ}, `original`"
MASKS, TCP, BARE = f"{ZMQ}, with masks", f"{ZMQ}, over TCP", "The bare loop"
FILES, EXACT, CROPS = "The files", "Exact pixels", "Shrunk crops"
# The works that all three loaders do, with their titles in the first table.
HEADLINES = {
    "Photos": "Photos, with a random crop and flip",
    "timm": "Photos, with timm's RandAugment recipe",
    "Faces": "Faces with landmarks, rotated and cropped",
}
# Each ratio's title, its work, the two loaders, and its target.
RATIOS = [
    ("original / DALI, on the same files", "Photos", ORIGINAL, "DALI, on the CPU", 2),
    ("faces through the service / the bare loop", "Faces", ZMQ, BARE, 0.85),
    ("faces over TCP / local", "Faces", TCP, ZMQ, 0.7),
    ("images with masks / without", "Photos", MASKS, ZMQ, 0.6),
    ("exact validation on a large set / torchvision", "Validation", LARGE, TORCH, 15),
]


def photo_stores(data: inputs.Inputs) -> dict[str, tuple[Path, float]]:
    """Build the photos' stores, and return each one's folder and the seconds that it took."""
    folders = {
        "Default": data.store("photos"),
        "Default, large set": stores.as_large(data.list_of("photos"), data),
    }
    for encoding in ("blocks", "jpeg", "original"):
        folders[f"`{encoding}`"] = data.store("photos", f"--encoding={encoding}")
    return {name: (folder, data.build_seconds[folder]) for name, folder in folders.items()}


def photo_works(data: inputs.Inputs, built: dict[str, tuple[Path, float]]) -> dict[str, dict]:
    """Return each work's loaders, each with what it reads, and a class with its arguments."""
    file = data.list_of("photos")
    default, large, blocks, jpeg, original = (folder for folder, _ in built.values())
    photos = {
        TORCH: (FILES, Trial, "Photos", file),
        f"{TORCH}, `decode_image`": (FILES, Trial, "Tensors", file),
    }
    if peers.is_installed("nvidia.dali"):
        photos["DALI, on the CPU"] = (FILES, Trial, "dali", file)
    if peers.is_installed("ffcv"):
        photos["FFCV, JPEG"] = ("Lossy, 512 px", Trial, "ffcv", file, "jpg", 512)
    photos |= {
        DROPIN: (EXACT, Trial, "dropin", file, "Photos"),
        ZMQ: ("Exact or shrunk pixels", Trial, "ours", default, "photos"),
        MASKS: (EXACT, Trial, "ours", data.store("pairs"), "photos"),
        LARGE: ("Lossy copies", Trial, "ours", large, "photos"),
        f"{ZMQ}, `blocks`": ("Lossy, 512 px", Trial, "ours", blocks, "photos"),
        f"{ZMQ}, `jpeg`": ("Lossy, 512 px", Trial, "ours", jpeg, "photos"),
        ORIGINAL: (FILES, Trial, "ours", original, "photos"),
    }
    return {
        "Photos": photos,
        "timm": {
            TORCH: (FILES, Trial, "Transformed", file, "timm"),
            DROPIN: (EXACT, Trial, "dropin", file, "Transformed", "timm"),
            ZMQ: ("Exact or shrunk pixels", Trial, "ours", default, "timm"),
        },
        "Validation": {
            TORCH: (FILES, Trial, "Transformed", file, "validation"),
            LARGE: ("Its cached results", Trial, "ours", large, "validation"),
        },
    }


def face_works(data: inputs.Inputs) -> dict[str, dict]:
    file, store = data.list_of("faces"), data.store("faces")
    return {
        "Faces": {
            TORCH: (FILES, Trial, "PlainFaces", file),
            DROPIN: (EXACT, Trial, "dropin", file, "PlainFaces"),
            ZMQ: (CROPS, Trial, "ours", store, "faces"),
            TCP: (CROPS, Trial, "tcp", store, "faces"),
            BARE: (CROPS, Bare, store, "faces", usable_cores()),
        }
    }


def race(data: inputs.Inputs, works: dict[str, dict]) -> dict[str, dict]:
    results = {}
    for work, loaders in works.items():
        makers = {name: functools.partial(*call) for name, (_, *call) in loaders.items()}
        figures = speed.race(makers, data.flags.rounds, data.flags.seconds)
        results[work] = {name: row | {"reads": loaders[name][0]} for name, row in figures.items()}
    return results


def table(words: list[str], numbers: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table whose columns of words stand before its columns of numbers."""
    header, *body = (f"| {' | '.join(cells)} |" for cells in [words + numbers, *rows])
    return "\n".join([header, "|" + "---|" * len(words) + "--:|" * len(numbers), *body])


def headline_table(results: dict[str, dict]) -> str:
    rows = []
    for work, title in HEADLINES.items():
        theirs, *ours = (results[work][name]["images_per_second"] for name in (TORCH, DROPIN, ZMQ))
        rows.append([title, f"{theirs:,.0f}", *(f"{x:,.0f} ({x / theirs:.1f}×)" for x in ours)])
    return table(["Work"], [TORCH, DROPIN, ZMQ], rows)


def loader_table(results: dict[str, dict]) -> str:
    rows = []
    for work in ("Photos", "Validation", "Faces"):
        title = work
        for name, row in results[work].items():
            if name == BARE:
                continue
            if name == DROPIN or (work, name) == ("Validation", LARGE):
                first = f"{row['first_epoch_images_per_second']:,.0f}"
                rows.append([title, f"{name}, first epoch", FILES, first, ""])
            rate, memory = f"{row['images_per_second']:,.0f}", f"{row['pss_mib']:,.0f}"
            rows.append([title, name, row["reads"], rate, memory])
            title = ""
    return table(["Work", "Loader", "Reads"], ["Images/s", "Memory, MiB"], rows)


def store_table(data: inputs.Inputs, built: dict[str, tuple[Path, float]]) -> str:
    rows = []
    for name, (store, seconds) in built.items():
        size = inputs.served_bytes(store) / data.flags.samples / 1000
        rows.append(
            [name, f"{seconds:.1f}", f"{size:.0f}", f"{fidelity.psnr(data, store, 256):.1f}"]
        )
    return table(["Store"], ["Build, s", "kB a photo", "Validation, dB"], rows)


def machine() -> str:
    names = ["torch", "torchvision"]
    names += [name for name in ("ffcv", "nvidia.dali") if peers.is_installed(name)]
    versions = ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names)
    memory = psutil.virtual_memory().total / 2**30
    cores = f"{usable_cores()} cores ({inputs.cpu_name()})"
    return f"It ran on {cores} and {memory:.0f} GiB, with {versions}."


def ratios(results: dict[str, dict]) -> list[tuple]:
    rows = []
    for title, work, ours, peer, least in RATIOS:
        rates = {name: row["images_per_second"] for name, row in results[work].items()}
        if peer in rates:
            rows.append((title, rates[ours] / rates[peer], ">=", least))
        else:
            print(f"{title}: not measured. Run `make peers` first.")
    return rows


def main() -> None:
    parser = inputs.parser(__doc__)
    least = 4 * usable_cores() * inputs.BATCH
    parser.set_defaults(seconds=1.5, samples=max(least, parser.get_default("samples")))
    flags, began = parser.parse_args(), time.perf_counter()
    if flags.samples < least:
        parser.error(f"--samples must be at least {least} here, or an epoch is all start")
    with inputs.prepared(flags) as data:
        build_rows = stores.blocks_build(data)
        built = photo_stores(data)
        results = race(data, photo_works(data, built))
        stores_text = store_table(data, built)
        # The faces need the room, on the disk and in the page cache.
        for pattern in ("*.store", "*.large", "loader-server/images-*"):
            for folder in data.folder.glob(pattern):
                shutil.rmtree(folder)
        results |= race(data, face_works(data))

        text = "\n\n".join([machine(), headline_table(results), loader_table(results), stores_text])
        print(f"\n{text}\n")
        targets = inputs.report(build_rows + ratios(results))
        data.save("performance", {"loaders": results, "targets": targets})
    (file := flags.out / "performance.md").write_text(f"{text}\n")
    print(
        f"The tables are in {file}. It took {time.perf_counter() - began:.0f} s.", file=sys.stderr
    )


if __name__ == "__main__":
    main()
