"""The manual's samples run, page by page, and its links and names are real.

A block marked `file=NAME` is saved under that name. One marked `elsewhere` is left out: it needs
other machines or a GPU, installs things, or takes minutes.
"""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import loader_client
from examples.generate import generate
from loader_client import ZmqDataset, ops
from loader_server import build_store
from tests.support.forked import Script
from tests.support.servers import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/getting-started.md"
BLOCK = re.compile(r"^```(python|sh)(.*?)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def runnable(page):
    for language, marks, code in BLOCK.findall(page.read_text()):
        marks = dict(mark.partition("=")[::2] for mark in marks.split())
        if "elsewhere" not in marks:
            yield language, marks.get("file"), code


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for kind in ("faces", "photos", "boxes"):
        generate(kind, folder / kind, 20)
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and any(runnable(page))],
    ids=lambda page: page.name,
)
def test_a_pages_samples_run(page, folder):
    program, path = "", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for language, file, code in runnable(page):
        if file:
            (folder / file).write_text(code)
        elif language == "sh":
            subprocess.run(
                ["sh", "-ec", code], cwd=folder, env=os.environ | {"PATH": path}, check=True
            )
        else:
            program += code
    (folder / "page.py").write_text(program)
    Script(folder / "page.py", cwd=folder).output()


def test_the_tutorial_trains_a_model_with_each_of_our_loaders(tmp_path):
    generate("shapes", tmp_path / "shapes", 90)
    for _, file, code in runnable(TUTORIAL):
        (tmp_path / file).write_text(code.replace("torch.utils.data", "loader_client"))
    train, served = (Script(tmp_path / x, cwd=tmp_path).output() for x in ("train.py", "served.py"))
    for output in (train, served):
        assert int(re.findall(r"(\d+)% right", output)[-1]) > 70
    assert "deferred" in train and (tmp_path / "model.pt").exists()


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]*))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                plain = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
                assert anchor in [heading.replace(" ", "-") for heading in plain], page.name


def test_the_files_that_the_manual_and_the_code_name_exist():
    modules = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    missing = [
        x for x in modules if not (ROOT / x).exists() | (ROOT / "loader_server" / x).exists()
    ]
    for folder in ("loader_server", "client", "benchmarks", "examples", "tests"):
        for file in (ROOT / folder).rglob("*.py"):
            pages = re.findall(r"docs/[\w-]+\.md", file.read_text())
            missing += [page for page in pages if not (ROOT / page).exists()]
    assert modules and missing == []


def test_every_public_name_is_in_the_reference():
    usage = " ".join(run("--help").stdout.split())
    names = set(re.findall(r"--[a-z][a-z-]+", usage)) - {"--help"}
    # The choices of --format, --landmark-scheme, --column and --assume.
    choices = re.findall(r"(?:\w+, ){6,}\w+", usage)
    names |= {name for words in choices for name in words.split(", ")}
    names |= {*loader_client.__all__, *ops.__all__} - {"Op"}
    for function in (ZmqDataset, build_store):
        parameters = inspect.signature(function).parameters.values()
        names |= {
            parameter.name for parameter in parameters if parameter.kind.name == "KEYWORD_ONLY"
        }
    code = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/reference.md").read_text()))
    assert len(choices) >= 3 and names - set(re.findall(r"[\w-]+", code)) == set()
