"""Print what each path costs in CPU time, of all its processes, beside the cheapest library.

For ops and kinds, a library works in this process on samples that lie decoded in memory, so its
cost is less than any loader's. Elsewhere it reads the same files as we do. A build's cost leaves
out its start, which the commands show.
"""

import argparse
import contextlib
import fnmatch
import importlib
import io
import os
import random
import warnings
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks import inputs
from benchmarks.costs.meter import Meter, Row, adopt_orphans

PARTS = {
    "ops": "each_op",
    "kinds": "each_kind",
    "formats": "each_format",
    "encodings": "each_encoding",
    "dataloader": "dataloader",
    "commands": "commands",
}
_WORST = 15


def _measure(name: str, row: Row) -> dict:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    # A build and some libraries print as they work.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ours, libraries = row.ours(), row.libraries()
    cheapest = min(libraries, key=libraries.__getitem__)
    return {
        "name": name,
        "unit": row.unit,
        "is_paid_once": row.is_paid_once,
        "microseconds": ours * 1e6,
        "libraries": {library: cost * 1e6 for library, cost in libraries.items()},
        "cheapest": cheapest,
        "share": ours / libraries[cheapest],
    }


def _print(result: dict) -> None:
    library = result["cheapest"]
    costs = f"{result['microseconds']:12,.0f}{result['libraries'][library]:12,.0f}"
    print(
        f"{result['name']:52}{result['unit']:7}{costs}{result['share']:8.2f}  {library}", flush=True
    )


def _parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    flags.add_argument("--rows", nargs="+", default=["*"], help="globs, as in 'ops/Resize/*'")
    flags.add_argument("--seconds", type=float, default=0.15, help="of CPU for each steady cost")
    flags.add_argument("--out", type=Path, default="bench-results")
    flags.set_defaults(samples=None)
    return flags


def main() -> None:
    flags, results = _parser().parse_args(), []
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    adopt_orphans()
    print(f"{'CPU microseconds':52}{'for a':7}{'ours':>12}{'library':>12}{'share':>8}")
    with inputs.prepared(flags) as prepared:
        with contextlib.closing(Meter(prepared.folder, flags.seconds)) as meter:
            for part in flags.only:
                if not any(fnmatch.fnmatchcase(part, x.split("/")[0]) for x in flags.rows):
                    continue
                for row in importlib.import_module(f"{__package__}.{PARTS[part]}").rows(meter):
                    name = f"{part}/{row.name}"
                    if any(fnmatch.fnmatchcase(name, pattern) for pattern in flags.rows):
                        results.append(_measure(name, row))
                        _print(results[-1])
                meter.close()
        prepared.save("costs", {"rows": results})
    results.sort(key=lambda result: -result["share"])
    for title, is_paid_once in ("that are paid once", True), ("of each epoch", False):
        if worst := [result for result in results if result["is_paid_once"] == is_paid_once]:
            print(f"\nThe worst costs {title}, as a share of the library's")
            for result in worst[:_WORST]:
                _print(result)


if __name__ == "__main__":
    main()
