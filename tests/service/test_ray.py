import subprocess
import sys

import numpy as np
import psutil
import pytest

from loader_client import ZmqDataset
from loader_server.cli.status import ask
from loader_server.store import folder as folders
from tests.support import data, packed, servers
from tests.support.data import FACE_OPS, PHOTO_OPS
from tests.support.servers import digest, digests, until

SMALL = {"batch_size": 2, "shuffle": True}


@pytest.fixture(autouse=True)
def _own_ray(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # At Ray's 15, the other tests starve these.
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def replicas(ds):
    return [link.address for link in ds._session.fetcher.connection.links if link.greeting]


@pytest.mark.filterwarnings("ignore:The server at .* was lost")
def test_a_killed_ray_node_changes_no_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef" * 4)
    file = data.faces(tmp_path, 50)
    (tmp_path / "images/9.jpg").unlink()
    plain = data.build(file)
    with ZmqDataset(plain.folder, FACE_OPS, **SMALL, server_args=["--workers=1"]) as ds:
        wanted = digests(ds, 3)
    command = [sys.executable, "-m", "tests.support.ray_nodes"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as nodes:

        def order(line):
            print(line, file=nodes.stdin, flush=True)
            assert nodes.stdout.readline() == "done\n"

        cluster = nodes.stdout.readline().strip()
        builds_here_what_a_node_saw_otherwise(tmp_path / "tables", cluster)
        flags = ["--ray", cluster, "--replicas", 2, "--workers", 1, "--insecure"]
        with (
            servers.Server("--list", file, "--store", tmp_path / "store", *flags) as server,
            ZmqDataset(server.address, FACE_OPS, **SMALL) as ds,
        ):
            assert folders.open_store(tmp_path / "store").fingerprint == plain.fingerprint

            def runs_with(count):
                ds.set_epoch(0)
                assert digests(ds) == wanted[:25]
                return len(replicas(ds)) == count

            def both_serve():
                return runs_with(2) and all(ask(each).samples_served for each in replicas(ds))

            until(both_serve, "both replicas to serve", 60, pause=0.2)
            ds.set_epoch(0)
            seen = []
            for batch in (batch for _ in range(3) for batch in ds):
                seen.append(digest(batch))
                if len(seen) == 30:
                    order("kill")
            assert seen == wanted
            until(lambda: runs_with(1), "the lost replica to be dropped", 60, pause=0.2)
            order(tmp_path / "other disk")
            until(lambda: runs_with(2), "the replica to return on the new node", 120, pause=0.2)
            assert list(
                (tmp_path / "other disk").glob("loader-server/stores/replica-*/manifest.json")
            )
        assert server.process.returncode == 0


def test_ray_local_needs_a_token_and_builds_and_serves_the_same_bytes(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")  # This is the default of older versions.
    source = packed.shards(tmp_path / "data", 3, 4)
    packed.archive(tmp_path / "data/part-003.tar", {"x.jpg": b"junk", "x.cls": b"1"})
    flags = "--ray", "local", "--workers", 1, "--insecure"
    server = serve("--list", source, "--store", tmp_path / "ray", *flags)
    assert "x.jpg is no image" in server.log() and "on this machine" not in server.log()
    name, children = server.address, psutil.Process(server.process.pid).children()
    (head,) = (each for each in children if each.name() == "gcs_server")
    assert head.environ()["RAY_AUTH_MODE"] == "token"

    data.build(source, tmp_path / "here").close()
    here, ray = (packed.contents(tmp_path / store / "shards") for store in ("here", "ray"))
    manifests = {(tmp_path / store / "manifest.json").read_bytes() for store in ("here", "ray")}
    assert here == ray and len(manifests) == 1
    with pytest.warns(UserWarning, match="skipped"), ZmqDataset(name, PHOTO_OPS) as ds:
        (batch,) = ds
    wanted = data.render(tmp_path / "here", PHOTO_OPS)["image"]
    assert name.startswith("ray:") and np.array_equal(batch["image"], wanted)


def builds_here_what_a_node_saw_otherwise(tmp_path, cluster):
    tmp_path.mkdir()
    packed.files(tmp_path, 2)
    # Only the command finds a file under the last name, as the nodes work in another folder.
    for at, other in enumerate(["missing.jpg", "/proc/self/cwd/00000.jpg"]):
        images = [{"bytes": None, "path": path} for path in ("00000.jpg", "00001.jpg", other)]
        packed.parquet(tmp_path / f"{at}.parquet", packed.dataset(3, image=images))
    flags = ["--list", tmp_path / "*.parquet", "--store", tmp_path / "store", "--ray", cluster]
    ended = servers.run("build", *flags, cwd=tmp_path)
    assert ended.returncode == 0 and "1.parquet:1 is built on this machine" in ended.stderr
    assert "0.parquet:1 is built" not in ended.stderr
    with folders.open_store(tmp_path / "store") as store:
        assert bytes(tmp_path / "missing.jpg") in dict(store.watched())
