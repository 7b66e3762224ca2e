import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

# Several tests run at once, so a library's threads would only spin. Forks need this too.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import pytest

from loader_client.protocol import paths
from loader_server import kernels, machine

# Compiled kernels are the one thing that tests share with the user's cache.
os.environ.setdefault("NUMBA_CACHE_DIR", str(paths.cache_home()))
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the network for news.
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Or an S3 client without keys asks the cloud.

from tests.support import data, servers

SHARED = Path(__file__).parents[2] / "shared" / "data"


def pytest_xdist_auto_num_workers():
    """Two more than cores, since many tests wait for a timeout."""
    return min(machine.usable_cores() + 2, 8)


def pytest_collection_modifyitems(items):
    """Long files go first, so that none is left running alone at the end."""
    long = {
        "test_faults",
        "test_steps",
        "test_install",
        "test_compiled",
        "test_ray",
        "test_tcp",
        "test_interruptions",
        "test_render",
        "test_examples",
        "test_buckets",
    }
    items.sort(key=lambda item: item.path.stem not in long)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the imported libraries, while they load and afterwards."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionstart(session):
    """Compile once, before the test processes start and before any test's clock runs."""
    if not hasattr(session.config, "workerinput"):
        kernels.load(kernels.names())


@pytest.fixture(autouse=True)
def _leaves_nothing(tmp_path, monkeypatch):
    """Give the test its own cache and sockets, and fail it if it leaves anything behind."""
    runtime = tempfile.mkdtemp(prefix="ls-", dir="/tmp")
    monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before, older = _shared_descriptors(), servers.all_pids()
    yield
    servers.stop_started_by_clients()
    try:
        servers.until(lambda: not servers.processes_of(runtime, older), "every process to end")
    except AssertionError:
        for process in servers.processes_of(runtime):
            process.kill()
        raise
    finally:
        shutil.rmtree(runtime)
    if _shared_descriptors() - before:
        gc.collect()
    assert not _shared_descriptors() - before


def _shared_descriptors():
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{number}"))
    return {name for name in found if name.startswith(("socket:", "/memfd:loader"))}


@pytest.fixture
def serve():
    """Starts `loader-server` with these flags, and stops it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(servers.Server(*flags, **options))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data sets are not beside the checkout")
    return SHARED


def _session_store(factory, name, make, **options):
    folder = factory.mktemp(name)
    with data.build(make(folder), folder / "store", **options) as store:
        return store.folder


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """The folder of a store of 50 faces."""
    return _session_store(tmp_path_factory, "faces", lambda folder: data.faces(folder, 50))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """The folder of a store of 40 photos in 5 classes."""
    return _session_store(tmp_path_factory, "photos", lambda folder: data.photos(folder, 40))


@pytest.fixture(scope="session")
def address(photos):
    """A server of the photos, for tests that leave it alone."""
    with servers.lasting("--store", photos, "--workers", 2) as server:
        yield server.address


@pytest.fixture(scope="session")
def faces_address(faces):
    """The same for the faces."""
    with servers.lasting("--store", faces, "--workers", 2) as server:
        yield server.address
