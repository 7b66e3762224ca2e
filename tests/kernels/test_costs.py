"""The benchmark of costs runs, and has a row for each op, role and format."""

import json

from benchmarks.costs import __main__ as costs


def test_it_measures_the_chosen_rows_and_ends_with_the_worst(tmp_path, monkeypatch, capsys):
    rows = ["ops/Pad/small", "ops/Resize/small"]
    # Listing a part's rows fails if one of the product's tables has a line without a row.
    words = ["--seconds=0.01", f"--out={tmp_path}", "--rows", *rows, "kinds/", "formats/"]
    monkeypatch.setattr("sys.argv", ["costs", *words])
    # That would last as long as this process, and so reach other tests.
    monkeypatch.setattr(costs, "adopt_orphans", lambda: None)
    costs.main()
    results = json.loads((tmp_path / "costs.json").read_text())["rows"]
    assert [result["name"] for result in results] == rows
    assert all(result["microseconds"] > 1 for result in results)
    best = min(results, key=lambda result: result["share"])
    assert capsys.readouterr().out.splitlines()[-1].startswith(best["name"])
