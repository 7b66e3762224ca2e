"""Installed outside the checkout, the main job runs with no compiler, on a CPU without AVX2.

One install stands for both, since each needs the kernels compiled anew.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from loader_client import ZmqDataset
from loader_server.kernels.cache import FOLDER
from tests.support import data, servers

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
JOB = """
import sys, loader_client, loader_server
from loader_client import ZmqDataset, ops
assert all(package.__file__.startswith(sys.prefix) for package in (loader_client, loader_server))
ds = ZmqDataset(sys.argv[1], [ops.CropToLandmarks(16)], server_args=["--workers=1"])
print(*next(iter(ds))["image"].shape)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel_of(source, folder):
    run(*PIP, "wheel", *OFFLINE, "-w", folder, source)
    (wheel,) = folder.glob("loader_server-*-py3-none-any.whl")
    return wheel


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the `source`, its wheel, and an `env` that has it."""
    folder = tmp_path_factory.mktemp("install")
    source = folder / "source"
    for name in ("loader_server", "client/loader_client"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run(*git, *words)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    run(*PIP, "--python", folder / "env/bin/python", "install", *OFFLINE, wheel_of(source, folder))

    # The dependencies are borrowed from this environment, after the new one's own packages.
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    own = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
    (own / "borrowed.pth").write_text("\n".join(borrowed))
    return folder


@pytest.fixture
def bare(installed):
    settings = {"PATH": str(installed / "env/bin"), "NUMBA_CACHE_DIR": str(installed / "kernels")}
    settings |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    return {"env": os.environ | settings, "cwd": installed}


def test_every_dependency_has_a_lower_bound():
    assert "msgspec==" in run(sys.executable, ROOT / "tools/oldest_versions")


def test_an_install_from_git_has_the_same_files(installed, tmp_path):
    from_git = wheel_of(f"git+file://{installed / 'source'}", tmp_path)
    assert files_of(from_git) == files_of(installed / from_git.name)


def test_the_main_job_runs_from_an_install(bare, tmp_path):
    file = data.faces(tmp_path, 3)
    assert "sibling" in run("loader-server", "check", "--list", file, **bare)
    assert run("python", "-c", JOB, file, **bare) == "3 3 16 16\n"


def test_a_cpu_without_avx2_gives_the_same_bytes_from_a_cache_of_its_own(installed, bare, photos):
    with (
        servers.Server(
            "--store", photos, "--workers=1", command=["loader-server"], **bare
        ) as plain,
        ZmqDataset(plain.address, data.RICH) as ds,
    ):
        (batch,) = ds
    assert batch["image"].numpy().tobytes() == data.render(photos, data.RICH)["image"].tobytes()
    (cache,) = (installed / "kernels").iterdir()
    assert cache.name != Path(FOLDER).name and os.listdir(cache)
