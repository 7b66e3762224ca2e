"""Installed outside the checkout, from a folder or from git, the main job runs with no compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from tests.support import data

ROOT = Path(__file__).parents[1]
JOB = """
import sys, loader_client, loader_server
from loader_client import ZmqDataset, ops
assert all(package.__file__.startswith(sys.prefix) for package in (loader_client, loader_server))
ds = ZmqDataset(sys.argv[1], [ops.CropToLandmarks(16)], server_args=["--workers=1"])
print(*next(iter(ds))["image"].shape)
"""


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_main_job_runs_from_an_install(tmp_path):
    def run(*command, **options):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    for name in ("loader_server", "client/loader_client"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run(*git, *words)
    run(*pip, "wheel", *offline, "-w", tmp_path / "git", f"git+file://{source}")
    run(*pip, "wheel", *offline, "-w", tmp_path, source)
    (wheel,) = tmp_path.glob("loader_server-*-py3-none-any.whl")
    assert files_of(tmp_path / "git" / wheel.name) == files_of(wheel)
    run(*pip, "--python", python, "install", *offline, wheel)

    # The dependencies are borrowed from this environment, after the new one's own packages.
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    own = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (own / "borrowed.pth").write_text("\n".join(borrowed))
    bare = {
        "env": os.environ
        | {"PATH": str(python.parent), "NUMBA_CACHE_DIR": str(tmp_path / "kernels")},
        "cwd": tmp_path,
    }
    file = data.faces(tmp_path / "faces", 3)
    assert "sibling" in run("loader-server", "check", "--list", file, **bare)
    assert run(python, "-c", JOB, file, **bare) == "3 3 16 16\n"
