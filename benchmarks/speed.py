"""Our speed beside the `DataLoader`s, FFCV and DALI, in one run on the same cores."""

import contextlib
import functools
import re
import statistics
import sys
from collections.abc import Callable

from rich.console import Console
from rich.table import Table

from benchmarks import detection, inputs, peers, recipes, richer, stores
from benchmarks.bare import Bare
from benchmarks.trial import Trial
from loader_server.machine import usable_cores

STORES = {
    "blocks 512": ("photos", "--encoding=blocks"),
    "raw 512": ("photos", "--encoding=raw"),
    "raw 256": ("photos", "--encoding=raw", "--max-side=256"),
    "JPEG 512": ("photos", "--encoding=jpeg"),
    "original": ("photos", "--encoding=original"),
}
# Work, our loader, its peer, and the least ratio.
TARGETS = [
    ("faces", "ours", "DataLoader, plain", 18),
    ("faces", "ours", "DataLoader, preloaded", 6.5),
    ("faces", "ours, with ColorJitter", "ours", 0.5),
    ("faces", "ours", "bare loop", 0.85),
    ("photos", "ours, blocks 512", "ours, raw 512", 0.8),
    ("photos", "ours, blocks 512", "FFCV, JPEG 512", 10),
    ("photos", "ours, blocks 512", "DataLoader, torchvision", 28),
    ("photos", "ours, blocks 512", "DataLoader, decode_image", None),
    ("photos", "ours, blocks 512", "DALI", None),
    ("photos", "ours, blocks 512, bicubic", "ours, blocks 512", 0.7),
    ("photos", "ours, original", "DataLoader, decode_image", None),
    ("photos", "ours, original", "DALI", 2),
    ("photos", "ours, JPEG 512", "DataLoader, torchvision", 7),
    ("photos", "ours, JPEG 512", "FFCV, JPEG 512", 3),
    ("photos", "ours, JPEG 512", "DALI", 4),
    ("photos", "ours, raw 256", "DataLoader, torchvision", 35),
    ("photos", "ours, raw 256", "DataLoader, torchvision, 256-px files", None),
    ("photos", "ours, raw 256", "FFCV, raw 256", 3.5),
    *(
        ("photos", f"ours, {name}", f"bare loop, {name}", 0.85)
        for name in ("blocks 512", "raw 256", "JPEG 512")
    ),
    ("pairs", "ours", "DataLoader, torchvision", 4),
    ("recipe", "ours, blocks 512", "DataLoader, torchvision", 4),
    ("validation", "ours, large", "DataLoader", 15),
    ("trivial", "ours, blocks 512", "DataLoader", 15),
    ("timm", "ours, blocks 512", "DataLoader", 12),
    ("dino", "ours, blocks 512", "DataLoader", 14),
    ("lambda", "ours, blocks 512", "DataLoader", 8),
    ("opaque", "ours, original", "DataLoader", 1),
    ("yolo", "ours, blocks", "DataLoader, OpenCV", 13),
    ("yolo", "ours, blocks", "DataLoader, OpenCV, cached", 4.5),
    ("ssd", "ours, blocks", "DataLoader, v2 on Pillow", 25),
    ("ssd", "ours, blocks", "DataLoader, v2 on tensors", 25),
    ("instances", "ours", "DataLoader", 10),
    ("stereo", "ours", "DataLoader", 15),
    ("tiles", "ours", "DataLoader", 5),
    ("flipped_tiles", "ours", "DataLoader", 5),
]
COLUMNS = {
    "images_per_second": ("Images/s", ",.0f"),
    "cpu_microseconds_an_image": ("CPU µs an image", ",.0f"),
    "pss_mib": ("PSS, MiB", ",.0f"),
    "first_batch_seconds": ("First batch, s", ".1f"),
    "workers": ("Workers", ".0f"),
}


def _of_detection(work: str, data: inputs.Inputs) -> dict[str, Callable]:
    theirs = {
        "yolo": {"OpenCV": "Yolo", "OpenCV, cached": "CachedYolo"},
        "ssd": {"v2 on Pillow": "Ssd", "v2 on tensors": "SsdOnTensors"},
    }
    return {
        "ours, blocks": lambda: Trial("ours", data.store("boxes", "--encoding=blocks"), work)
    } | {
        f"DataLoader, {name}": functools.partial(Trial, kind, data.list_of("boxes"))
        for name, kind in theirs[work].items()
    }


def _of_richer(work: str, data: inputs.Inputs) -> dict[str, Callable]:
    baseline, kind, flags = richer.WORKS[work]
    file = richer.list_of(kind, data)
    return {
        "ours": lambda: Trial("ours", data.store(kind, *flags, file=file), work),
        "DataLoader": lambda: Trial(baseline, file),
    }


def loaders(work: str, data: inputs.Inputs) -> dict[str, Callable]:
    if work in detection.OURS:
        return _of_detection(work, data)
    if work in richer.WORKS:
        return _of_richer(work, data)
    cores, file = usable_cores(), data.list_of(work if work in ("faces", "pairs") else "photos")

    def ours(store: str, ops: str = "photos") -> Trial:
        return Trial("ours", data.store(*STORES[store]), ops)

    def bare(store: str) -> Bare:
        return Bare(data.store(*STORES[store]), "photos", cores)

    if work == "faces":
        return {
            "ours": lambda: Trial("ours", data.store("faces"), "faces"),
            "ours, with ColorJitter": lambda: Trial("ours", data.store("faces"), "jitter"),
            "bare loop": lambda: Bare(data.store("faces"), "faces", cores),
            "DataLoader, preloaded": lambda: Trial("PreloadedFaces", file),
            "DataLoader, plain": lambda: Trial("PlainFaces", file),
        }
    if work == "pairs":
        return {
            "ours": lambda: Trial("ours", data.store("pairs"), "photos"),
            "DataLoader, torchvision": lambda: Trial("Pairs", file),
        }
    if work == "validation":
        return {
            "ours, large": lambda: Trial("ours", stores.as_large(file, data), work),
            "DataLoader": lambda: Trial("Transformed", file, work),
        }
    if work in recipes.OURS:
        store = "original" if work == "opaque" else "blocks 512"
        return {
            f"ours, {store}": lambda: ours(store, work),
            "DataLoader": lambda: Trial("Transformed", file, work),
        }
    if work == "recipe":
        return {
            "ours, blocks 512": lambda: ours("blocks 512", "recipe"),
            "DataLoader, torchvision": lambda: Trial("Recipe", file),
        }
    found = {"ours, blocks 512, bicubic": lambda: ours("blocks 512", "bicubic")}
    for name in STORES:
        found[f"ours, {name}"] = functools.partial(ours, name)
        if any(peer == f"bare loop, {name}" for _, _, peer, _ in TARGETS):
            found[f"bare loop, {name}"] = functools.partial(bare, name)
    if peers.is_installed("ffcv"):
        found["FFCV, raw 256"] = lambda: Trial("ffcv", file, "raw", 256)
        found["FFCV, JPEG 512"] = lambda: Trial("ffcv", file, "jpg", 512)
    if peers.is_installed("nvidia.dali"):
        found["DALI"] = lambda: Trial("dali", file)
    return found | {
        "DataLoader, torchvision, 256-px files": lambda: Trial(
            "Torchvision", data.list_of("small")
        ),
        "DataLoader, decode_image": lambda: Trial("Tensors", file),
        "DataLoader, OpenCV": lambda: Trial("Tuned", file),
        "DataLoader, torchvision": lambda: Trial("Torchvision", file),
    }


def race(makers: dict[str, Callable], rounds: int, seconds: float) -> dict[str, dict]:
    """Return each loader's median figures over the rounds. All stay alive, and take turns."""
    with contextlib.ExitStack() as stack:
        running = {}
        for name, make in makers.items():
            print(f"Warming up {name}", file=sys.stderr)
            running[name] = stack.enter_context(contextlib.closing(make()))
        turns = [
            {name: inputs.from_memory(run.measure, seconds) for name, run in running.items()}
            for _ in range(rounds)
        ]
    return {
        name: {key: statistics.median(turn[name][key] for turn in turns) for key in last}
        | {"rounds": [turn[name]["images_per_second"] for turn in turns]}
        for name, last in turns[-1].items()
    }


def _caveat(ours: str, peer: str) -> str:
    """Return a note if our store is shrunk and the peer's files are not."""
    reads_files = peer.startswith(("DALI", "DataLoader")) and "256-px" not in peer
    return " (it reads the full files)" if reads_files and re.search("256|512", ours) else ""


def targets(results: dict, data: inputs.Inputs) -> list[tuple]:
    def speed(work: str, name: str) -> float:
        return results[work][name]["images_per_second"]

    rows = [
        (
            f"{work}: {ours} / {peer}{_caveat(ours, peer)}",
            speed(work, ours) / speed(work, peer),
            ">=",
            least,
        )
        for work, ours, peer, least in TARGETS
        if {ours, peer} <= results.get(work, {}).keys()
    ]
    for work, name in (("faces", "ours"), ("photos", "ours, raw 256")):
        if ours := results.get(work, {}).get(name):
            rows.append((f"{work}: first batch, s", ours["first_batch_seconds"], "<=", 3))
            rows.append(
                (f"{work}: trainer's CPU a batch, ms", ours["trainer_cpu_ms_a_batch"], "<=", 0.5)
            )
    plain = {"faces": "DataLoader, plain", "photos": "DataLoader, torchvision"}
    for store, seconds in data.build_seconds.items():
        if (work := store.stem.split("_")[0]) in plain and plain[work] in results.get(work, ()):
            epochs = seconds * speed(work, plain[work]) / data.flags.samples
            rows.append((f"build {store.name}, in epochs of the DataLoader", epochs, "<=", 2))
    return rows


def main() -> None:
    parser = inputs.parser(__doc__)
    works = ["faces", "photos", "pairs", "recipe", *recipes.OURS, *detection.OURS, *richer.WORKS]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument(
        "--matching", default="", help="only loaders whose name matches this pattern"
    )
    flags = parser.parse_args()
    if flags.samples < 16 * inputs.BATCH:
        parser.error("--samples must be at least 1024, or a pass is all start")
    with inputs.prepared(flags) as data:
        results = {}
        for work in flags.only:
            makers = {
                name: make
                for name, make in loaders(work, data).items()
                if re.search(flags.matching, name)
            }
            results[work] = race(makers, flags.rounds, flags.seconds)
            table = Table(work, *(title for title, _ in COLUMNS.values()))
            for name, row in results[work].items():
                table.add_row(
                    name,
                    *(
                        format(row[key], form) if key in row else ""
                        for key, (_, form) in COLUMNS.items()
                    ),
                )
            Console(width=140).print(table)
        checked = inputs.report(targets(results, data))
        data.save("speed", {"loaders": results, "targets": checked})


if __name__ == "__main__":
    main()
