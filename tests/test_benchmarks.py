"""The benchmarks take minutes, so this checks only that they fit the code and the manual."""

import importlib
import pkgutil
import re
from pathlib import Path

import benchmarks
from benchmarks import page

ROOT = Path(__file__).parents[1]


def test_every_benchmark_imports_and_those_listed_exist():
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    for name in names - {"idle_server"}:  # Importing that one starts it.
        importlib.import_module(f"benchmarks.{name}")
    listed = set(re.findall(r"^(\w+)  ", benchmarks.__doc__, re.MULTILINE))
    assert "page" in listed and listed <= names


def test_the_imports_in_functions_and_in_scripts_that_benchmarks_start_work():
    text = "".join(file.read_text() for file in (ROOT / "benchmarks").glob("*.py"))
    lines = set(re.findall(r"^ *(from loader_[\w.]+ import [\w, ]+)$", text, re.MULTILINE))
    assert len(lines) > 10
    exec("\n".join(lines), {})


def test_the_readme_shows_the_first_table_of_the_performance_page():
    readme, performance = (
        re.search(r"^(\|.*\n)+", (ROOT / name).read_text(), re.MULTILINE)[0]
        for name in ("README.md", "docs/performance.md")
    )
    assert readme == performance and all(title in readme for title in page.HEADLINES.values())
