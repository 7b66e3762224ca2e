"""A wheel and a git URL, each installed outside the checkout, run both loaders with no compiler."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from loader_server.kernels.cache import FOLDER
from tests.support import data

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
JOB = """
import pathlib, sys
import numpy as np
from PIL import Image
import loader_client, loader_server
from loader_client import DataLoader, ZmqDataset, ops
assert all(package.__file__.startswith(sys.prefix) for package in (loader_client, loader_server))

ds = ZmqDataset(sys.argv[1], [ops.CropToLandmarks(16)], server_args=["--workers=1"])
print(*next(iter(ds))["image"].shape)

def read(files):
    return np.stack([Image.open(file).convert("RGB").resize((8, 8)) for file in files])

files = list(pathlib.Path(sys.argv[1]).parent.rglob("*.jpg"))
loader = DataLoader(files, 3, num_workers=1, collate_fn=read)
print(*next(iter(loader)).shape, loader.stats()["cache_bytes"] > 0)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository that has the checkout's files as they are now, with uncommitted changes."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "-q", folder)
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "All")
    run("git", "-C", folder, "checkout", "-q", ".")
    return folder


def install(source, env):
    """Install into a new environment, which borrows the dependencies from this one."""
    run(sys.executable, "-m", "venv", "--without-pip", env)
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    packages = Path(sysconfig.get_path("purelib", vars={"base": env}))
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    run(env / "bin/python", *PIP[1:], "install", *OFFLINE, "--no-compile", "-I", source)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_both_loaders_and_the_command(way, repository, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    source = f"git+file://{repository}"
    if way == "wheel":
        run(*PIP, "wheel", *OFFLINE, "-w", tmp_path, repository)
        (source,) = tmp_path.glob("loader_server-*-py3-none-any.whl")
    install(source, tmp_path / "env")

    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"))
    assert (
        run("python", "-c", JOB, data.faces(tmp_path / "faces", 3)) == "3 3 16 16\n3 8 8 3 True\n"
    )
    assert "keygen" in run("loader-server", "--help")


def test_another_kind_of_cpu_keeps_its_kernels_in_another_folder(tmp_path):
    code = "from loader_server.kernels.cache import FOLDER; print(FOLDER)"
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    other = Path(run(sys.executable, "-c", code, env=os.environ | settings).strip())
    assert other.parent == tmp_path and other.name != Path(FOLDER).name


def test_every_dependency_has_a_lower_bound():
    assert "msgspec==" in run(sys.executable, ROOT / "tools/oldest_versions")
