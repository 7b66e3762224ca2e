"""The kernels on other CPUs, at the end of their memory, and compiled for the first time."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from loader_client import ZmqDataset, ops
from loader_server import kernels
from loader_server.cli.status import ask
from loader_server.kernels.cache import FOLDER
from tests.support import data, servers

CPUS = {"generic": "", "haswell": "+sse4.2,+avx,+avx2"}


def test_every_cpu_gives_the_same_bytes_and_reads_nothing_past_the_slack():
    has_avx2 = binding.get_host_cpu_features().get("avx2")
    others = [(name, features) for name, features in CPUS.items() if has_avx2 or not features]
    settings = [{}, *({"NUMBA_CPU_NAME": x, "NUMBA_CPU_FEATURES": y} for x, y in others)]
    command = [sys.executable, "-m", "tests.support.drawings"]
    runs = [subprocess.Popen(command, env=os.environ | x, stdout=subprocess.PIPE) for x in settings]
    own, *theirs = [run.communicate()[0].split() for run in runs]
    assert not any(run.returncode for run in runs) and len(set(own)) > 200
    assert theirs == [own] * len(others)


def compiled(folder):
    return {file.name.partition("-")[0] for file in Path(folder).rglob("*.nbi")}


def copy_of_the_cache(folder):
    return shutil.copytree(FOLDER, folder / Path(FOLDER).name)


def test_a_stream_compiles_only_its_own_and_that_is_no_hang(faces, serve, tmp_path):
    settings = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}}
    server = serve("--store", faces, "--workers=2", "--hang-timeout=0.5", **settings)
    assert not compiled(tmp_path)
    with ZmqDataset(server.address, data.FACE_OPS) as ds:
        before = compiled(tmp_path)
        (batch,) = ds
    assert batch["image"].numpy().tobytes() == data.render(faces, data.FACE_OPS)["image"].tobytes()
    assert before == compiled(tmp_path) and "rotated.draw" in before
    assert not before & {"blocks.decode", "colour.adjust", "precise.draw", "planes.draw_plane"}

    # No op says that this one is needed: only the sample's size does.
    shrunk = [ops.CropToLandmarks(5)]
    with ZmqDataset(server.address, shrunk) as ds:
        (batch,) = ds
    assert batch["image"].numpy().tobytes() == data.render(faces, shrunk)["image"].tobytes()
    assert "precise.draw" in compiled(tmp_path) and not ask(server.address).worker_restarts


def test_where_nothing_can_be_kept_compile_fails_and_a_trainer_is_told(photos, serve, tmp_path):
    (tmp_path / "file").touch()
    settings = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "file")}}
    result = servers.run("compile", "--workers=1", **settings)
    assert result.returncode == 1 and "(Not a directory)" in result.stderr

    # Only one small kernel is missing here, and a folder stands in its file's way.
    (index,) = copy_of_the_cache(tmp_path).glob("frames.to_affine*.nbi")
    index.unlink()
    index.mkdir()
    settings = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}}
    server = serve("--store", photos, "--workers=1", **settings)
    told = pytest.warns(UserWarning, match="Set NUMBA_CACHE_DIR")
    with told, ZmqDataset(server.address, data.PHOTO_OPS) as ds:
        assert len(next(iter(ds))["image"]) == 40


def test_compile_makes_missing_and_damaged_kernels_anew(tmp_path):
    own = copy_of_the_cache(tmp_path)
    (code,), (index,) = own.glob("emit.to_half*.nbc"), own.glob("frames.follow*.nbi")
    code.write_bytes(code.read_bytes()[:999])
    index.write_bytes(b"")
    for file in own.glob("canvases.to_source*"):
        file.unlink()
    result = servers.run("compile", env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert "kernels are ready" in result.stderr and compiled(tmp_path) == set(kernels.names())
    assert result.returncode == 0 and code.stat().st_size > 999 and index.stat().st_size


def test_a_part_that_loads_in_the_middle_of_a_kernel_changes_nothing():
    code = """
import numpy as np
from loader_server.kernels import colour
for _ in range(2):
    canvas = np.full((4, 8, 4), 40, np.uint8)[:2]
    changes = np.array([[colour.BRIGHTNESS], [colour.SHARPNESS]])
    colour.adjust(canvas, changes, np.array([[2.0], [1.0]]), 0)
    print(canvas[0, 0, 0])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["80", "80"]
