"""The benchmark of costs runs, and has a row for each op, role and format."""

import json
import subprocess
import sys


def test_it_measures_the_chosen_rows_and_ends_with_the_worst(tmp_path):
    rows = ["ops/Pad/small", "ops/Resize/small"]
    command = [sys.executable, "-m", "benchmarks.costs", "--seconds=0.01", "--out", tmp_path]
    # Listing a part's rows fails if one of the product's tables has a line without a row.
    printed = subprocess.check_output([*command, "--rows", *rows, "kinds/", "formats/"], text=True)
    results = json.loads((tmp_path / "costs.json").read_text())["rows"]
    assert [result["name"] for result in results] == rows
    assert all(result["microseconds"] > 1 for result in results)
    best = min(results, key=lambda result: result["share"])
    assert printed.splitlines()[-1].startswith(best["name"])
