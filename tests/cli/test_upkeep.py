"""stop, clean, status and --version."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from loader_client.protocol import paths
from loader_client.protocol.messages import RELEASE
from loader_server.kernels import cache_prefix
from loader_server.service import registry
from loader_server.store import folder as folders
from loader_server.store.staging import BuildStage
from tests.support import data
from tests.support.servers import COMMAND, call, free_address, over_tcp, run, until


def test_version_is_the_packages():
    assert run("--version").stdout == f"loader-server {RELEASE}\n"


def test_stop_ends_the_server_that_status_shows(serve, photos):
    remote = serve("--store", photos, "--workers", 1, *over_tcp())
    local = serve("--store", photos, "--workers", 1)
    assert f"also at {remote.address}" in call("status").stdout
    for words in ([], [free_address()]):
        refused = call("stop", *words)
        assert refused.returncode == 2
        assert remote.address in refused.stderr and local.address in refused.stderr
    assert call("stop", remote.address.replace("127.0.0.1", "localhost")).returncode == 0
    assert remote.process.wait(30) == 0 and local.process.poll() is None
    assert call("stop").returncode == 0 and local.process.wait(30) == 0
    assert "No server of yours" in call("stop").stderr


def test_clean_deletes_only_what_is_of_no_use(tmp_path):
    names = ("fresh", "orphan", "orphan in use", "annotated orphan")
    stores = {name: data.build(data.photos(tmp_path / name, 2)) for name in names}
    for name in names:
        if name != "orphan in use":
            stores[name].close()
        if name != "fresh":
            shutil.rmtree(tmp_path / name)
    notes = stores["annotated orphan"].folder / "notes.txt"
    notes.write_text("mine")
    unfinished = paths.cache_home() / "stores/unfinished"
    with folders.locked(unfinished):
        stage = BuildStage(unfinished)
    (stage.path / "draft").write_bytes(b"half")
    stage.close()
    old, other_cpu = (paths.cache_home() / name for name in ("kernels-0", f"{cache_prefix()}-x"))
    old.mkdir()
    other_cpu.mkdir()

    listed = json.loads(call("status", "--json").stdout)["stores"]
    gone = {Path(each["list"]).parent.name for each in listed if each["source_gone"]}
    assert gone == set(names[1:]) and call("status").stdout.count("(source gone)") == 3

    def left():
        return {name for name, store in stores.items() if (store.folder / "manifest.json").exists()}

    result = call("clean")
    assert result.returncode == 0 and "a job reads it" in result.stderr
    assert left() == {"fresh", "orphan in use"} and not stores["orphan"].folder.exists()
    assert not unfinished.exists() and not old.exists() and other_cpu.exists()
    stores["orphan in use"].close()
    assert call("clean", "--all").returncode == 0 and not left() and notes.read_text() == "mine"
    assert len(data.build(tmp_path / "fresh/train.txt")) == 2


def test_status_and_stop_know_a_server_that_still_builds(tmp_path):
    data.save(tmp_path / "big.png", data.picture(0, 1500, 1500), compress_level=0)
    for at in range(2000):
        os.link(tmp_path / "big.png", tmp_path / f"{at}.png")
    file = data.listing(tmp_path, [f"{at}.png 0" for at in range(2000)])
    with subprocess.Popen([*COMMAND, "--list", file, "--workers=1"]) as process:
        try:
            until(registry.running, "the server's entry")
            assert f"pid {process.pid} builds the store of {file}" in call("status").stdout
            assert call("stop").returncode == 0 and process.wait(30) == 128 + signal.SIGTERM
        finally:
            process.kill()
