"""Servers are found, and started only once, whatever `flock` does and whichever release ran."""

import fcntl
import os
import signal
import subprocess
from pathlib import Path

import pytest

from loader_client import ZmqDataset
from loader_server.service import registry
from tests.support import data, servers
from tests.support.data import PHOTO_OPS
from tests.support.servers import until

FLOCKS = {
    "real": "",
    "missing": """
import errno, fcntl
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
""",
    "granted to all": "import fcntl; fcntl.flock = lambda *_: None",
}
COUNTER = """
import sys, time
from pathlib import Path
from loader_server.service import registry
print(flush=True)
sys.stdin.read()
for _ in range(25):
    with registry.hold("turn", wait=True):
        count = int(Path(sys.argv[1]).read_text())
        time.sleep(0.001)
        Path(sys.argv[1]).write_text(str(count + 1))
"""
RANK = """
import sys
from loader_client.transport import servers
print(flush=True)
sys.stdin.read()
print(servers.find(sys.argv[1], ["--workers=1"], 60).addresses()[0])
"""


@pytest.fixture(params=FLOCKS)
def flock(request, tmp_path, monkeypatch):
    """This process, and every process that the test starts, has this `flock`."""
    monkeypatch.setattr(fcntl, "flock", fcntl.flock)
    exec(FLOCKS[request.param], {})
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(FLOCKS[request.param])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def together(count, code, *arguments):
    """What the processes print, once they were let go at the same moment."""
    started = [servers.python(code, *arguments, stdin=subprocess.PIPE) for _ in range(count)]
    for process in started:
        process.stdout.readline()
    for process in started:
        process.stdin.close()
    said = []
    for process in started:
        with process:
            said.append(process.stdout.read().strip())
        assert process.returncode == 0
    return said


def name_of(entry):
    return Path(entry.address).stem


def listed():
    return [entry.address for entry in registry.serving()]


def test_a_name_has_one_holder_at_a_time(flock, tmp_path):
    (tmp_path / "count").write_text("0")
    together(3, COUNTER, tmp_path / "count")
    assert (tmp_path / "count").read_text() == "75"


def test_ranks_that_start_together_get_one_server(flock, photos):
    addresses = together(2, RANK, photos)
    (entry,) = servers.started_by_clients()
    assert set(addresses) == {entry.address}
    assert "running already" not in registry.file_of(name_of(entry), "log").read_text()


def test_a_server_keeps_its_name_until_it_is_killed_or_stopped(flock, serve, photos):
    server = serve("--store", photos, "--workers=1")
    second = servers.run("--store", photos, "--workers=1")
    assert second.returncode == 2 and "running already" in second.stderr
    assert listed() == [server.address]
    server.kill()
    assert not listed()
    server.start()
    assert servers.call("stop").returncode == 0 and server.process.wait(30) == 0
    assert not list(registry.file_of("any", "lock").parent.iterdir())


def test_a_path_that_is_not_utf_8_is_served_and_an_ending_server_waited_for(tmp_path):
    with data.build(data.photos(tmp_path, 3), tmp_path / "store") as built:
        store = built.folder.rename(tmp_path / os.fsdecode(b"store\xff"))
    with ZmqDataset(store, PHOTO_OPS, server_args=["--workers=1"]) as ds:
        (entry,) = servers.started_by_clients()
        assert len(list(ds)) == 1 and entry.options.data.store == str(store)
        assert r"store\udcff" in servers.call("status").stdout
    os.kill(entry.pid, signal.SIGTERM)
    name = name_of(entry)
    with registry.hold(name, wait=True):
        rank = servers.python(RANK, store, stdin=subprocess.DEVNULL)
        until(lambda: "running already" in registry.file_of(name, "log").read_text(), "a refusal")
    assert rank.communicate()[0].strip() == entry.address
