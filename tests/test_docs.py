"""The manual's samples run, page by page, and its links and names are real.

A block marked `file=NAME` is saved under that name. One marked `elsewhere` is left out: it needs
other machines or a GPU, installs things, or takes minutes.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples.generate import generate
from loader_client import ops
from loader_server.sources.spec import FORMATS
from tests.support.forked import Script
from tests.support.servers import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
        generate(kind, folder / kind, 70)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(runnable(page))], ids=lambda page: page.name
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


def test_links_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]*))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                plain = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
                assert anchor in [heading.replace(" ", "-") for heading in plain]


def test_every_op_format_and_flag_is_in_the_manual():
    for page, names in (
        ("ops.md", set(ops.__all__) - {"Op"}),
        ("formats.md", FORMATS),
        ("server.md", set(re.findall(r"--[a-z][a-z-]+", run("--help").stdout)) - {"--help"}),
    ):
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if f"`{name}" not in text] == []
