"""Whatever is killed, the trainer sees the same bytes in the same order."""

import os
import random
import signal
import subprocess
import threading
import time

import psutil
import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_client.protocol import paths
from tests.support import data, servers
from tests.support.data import FACE_OPS, PHOTO_OPS
from tests.support.servers import digest, digests, until

pytestmark = pytest.mark.filterwarnings("ignore:The server at .* was lost", "ignore:These ops")
SMALL = {"batch_size": 2, "shuffle": True}
ONE = {"server_args": ["--workers=1"]}  # Each worker takes a second or two to start.
PLUGIN = """
import os, signal, time
from loader_server import op

def kill_server():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(999)

@op
def fail(sample, rng, how):
    if sample["index"] == 7:
        {"crash": lambda: os.kill(os.getpid(), signal.SIGSEGV), "hang": lambda: time.sleep(999),
         "raise": lambda: 1 / 0, "server": lambda: kill_server()}[how]()
    return sample

@op
def slow(sample, rng, seconds):
    time.sleep(seconds)
    return sample
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "my_ops.py").write_text(PLUGIN)
    return tmp_path / "my_ops.py"


def with_faults(ds, epochs, faults):
    """The digests of a run in which `faults[step]` is called after that step, all batches kept."""
    kept, then = [], []
    for _ in range(epochs):
        for batch in ds:
            kept.append(batch)
            then.append(digest(batch))
            faults.get(len(kept), lambda: None)()
    assert list(map(digest, kept)) == then
    return then


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_worker_changes_no_batch(serve, faces, number):
    server, rng = serve("--store", faces, "--workers", 2), random.Random(0)
    chain = [ops.CropToLandmarks(200), *FACE_OPS[1:]]
    with ZmqDataset(server.address, chain, **SMALL) as ds:
        wanted, victims = digests(ds, 8), []

        def strike():
            for _ in range(4):
                victims.append(rng.choice([pid for pid in server.workers() if pid not in victims]))
                time.sleep(rng.random() / 50)
                os.kill(victims[-1], number)
                until(lambda: not servers.is_running(victims[-1]), "the worker to be replaced")

        striker = threading.Thread(target=strike)
        striker.start()
        while striker.is_alive():
            ds.set_epoch(0)
            assert digests(ds, 8) == wanted
    assert server.status()["worker_restarts"] == 4 and len(server.workers()) == 2


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("crash", r"images/7.jpg ends its worker every time \(SIGSEGV\)"),
        ("hang", r"images/7.jpg ends its worker every time \(no progress"),
        ("raise", r"(?s)images/7.jpg, failed:.*my_ops.py.*ZeroDivisionError"),
    ],
)
def test_a_deadly_sample_is_an_error_for_its_client_only(serve, photos, plugin, how, words):
    address = serve(
        "--store", photos, "--workers", 2, "--plugin", plugin, "--hang-timeout", 1
    ).address
    with ZmqDataset(address, PHOTO_OPS, **SMALL) as bystander:
        wanted = digests(bystander, 2)
        bystander.set_epoch(0)
        first = digests(bystander)
        with ZmqDataset(
            address, [ops.CenterCrop(9), ops.Custom("fail", how=how)], batch_size=4, timeout=3
        ) as ds:
            running = iter(ds)
            assert next(running)["index"].tolist() == [0, 1, 2, 3]
            with pytest.raises(LoaderError, match=words):
                next(running)
        assert first + digests(bystander) == wanted


def kill_started_server():
    (entry,) = servers.started_by_clients()
    workers = psutil.Process(entry.pid).children()
    os.kill(entry.pid, signal.SIGKILL)
    until(lambda: not any(servers.is_running(each.pid) for each in workers), "the workers to die")


def test_a_client_starts_its_killed_server_again(faces):
    with ZmqDataset(faces, FACE_OPS, **SMALL, **ONE) as ds:
        wanted = digests(ds, 2)
        ds.set_epoch(0)
        with pytest.warns(UserWarning, match="was lost"):
            assert with_faults(ds, 2, {3: kill_started_server, 24: kill_started_server}) == wanted
        assert ds.stats()["reconnects"] == ds.stats()["lost_servers"] == 2


def test_a_server_that_ends_at_every_try_is_given_up(photos, plugin):
    chain = [ops.CenterCrop(9), ops.Custom("fail", how="server")]
    flags = ["--workers=1", "--plugin", str(plugin)]
    with ZmqDataset(photos, chain, indices=[7], server_args=flags) as ds:
        with pytest.raises(LoaderError, match="lost 5 times in a row.*Its log is"):
            next(iter(ds))
        assert ds.stats()["lost_servers"] == 5


@pytest.mark.parametrize("remote", [False, True])
def test_any_other_client_waits_for_the_server_to_return(serve, faces, photos, remote):
    bind = servers.free_address() if remote else f"ipc://{paths.runtime_folder()}/own"
    server = serve("--store", faces, "--workers", 1, "--bind", bind, "--insecure")
    with ZmqDataset(bind, [ops.RandomResizedCrop(9)], **SMALL, timeout=20) as ds:
        wanted, restart = digests(ds), threading.Timer(0.5, server.start)
        ds.set_epoch(0)
        assert with_faults(ds, 1, {3: lambda: (server.kill(), restart.start())}) == wanted
        restart.join()
        server.kill()
        serve("--store", photos, "--workers", 1, "--bind", bind, "--insecure")
        with pytest.raises(LoaderError, match="other data"):
            digests(ds, 4)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_stays_away_is_an_error(serve, faces, number):
    server = serve("--store", faces, "--workers", 1)
    with ZmqDataset(server.address, FACE_OPS, **SMALL, timeout=1) as ds:
        next(iter(ds))
        server.process.send_signal(number)
        with pytest.raises(LoaderError, match="No sign of life for 1 s"):
            list(ds)
    server.kill()


def test_a_slow_batch_is_no_timeout(serve, photos, plugin):
    address = serve(
        "--store", photos, "--workers=1", "--plugin", plugin, *servers.over_tcp()
    ).address
    with ZmqDataset(
        address, [ops.CenterCrop(9), ops.Custom("slow", seconds=1)], indices=range(3), timeout=1
    ) as ds:
        assert len(next(iter(ds))["image"]) == 3 and not ds.stats()["reconnects"]


TRAINER = """
import os, sys, time
from loader_client import ZmqDataset, ops
ds = ZmqDataset(sys.argv[1], [ops.CenterCrop(9)], batch_size=2,
                server_args=["--workers=1"] * os.path.isdir(sys.argv[1]))
next(iter(ds))
child = os.fork() if sys.argv[2:] else -1
if not child:
    time.sleep(60)
    os._exit(0)
print(child, flush=True)
try:
    while True:
        list(ds)
except KeyboardInterrupt:
    pass
"""


def test_a_killed_client_leaves_nothing_even_with_a_forked_child(photos):
    with servers.python(TRAINER, photos, "fork") as trainer:
        child = int(trainer.stdout.readline())
        (entry,) = servers.started_by_clients()
        assert os.getpgid(entry.pid) != os.getpgid(trainer.pid)
        trainer.kill()
        try:
            until(lambda: not servers.is_running(entry.pid), "the server to leave")
        finally:
            os.kill(child, signal.SIGKILL)
    assert {each.suffix for each in paths.runtime_folder().iterdir()} == {".log"}


def test_after_all_are_killed_nothing_needs_cleaning_up(photos):
    before = set(os.listdir("/dev/shm"))
    with servers.python(TRAINER, photos) as trainer:
        trainer.stdout.readline()
        trainer.kill()
    kill_started_server()
    # The process that copies the log ends once it has written the server's last words.
    until(lambda: not servers.processes_of(os.environ["XDG_RUNTIME_DIR"]), "every process to end")
    assert set(os.listdir("/dev/shm")) <= before
    with ZmqDataset(photos, PHOTO_OPS, **ONE) as ds:
        assert len(list(ds)) == 1


def test_ctrl_c_ends_trainer_and_server_quietly(serve, photos):
    server = serve("--store", photos, "--workers=1")
    with servers.python(TRAINER, server.address, stderr=subprocess.STDOUT) as trainer:
        trainer.stdout.readline()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0 and not server.log()
        trainer.send_signal(signal.SIGINT)
        said = trainer.communicate(timeout=45)[0].splitlines()
        assert [line for line in said if "was lost" not in line] == [] and trainer.returncode == 0


@pytest.mark.parametrize("remote", [False, True])
def test_a_trainer_may_pause_and_fork(serve, faces, remote):
    address = serve("--store", faces, "--workers=1", *servers.over_tcp() * remote).address
    with ZmqDataset(address, FACE_OPS, **SMALL, timeout=1) as ds:
        wanted = digests(ds, 2)

        def fork():
            if not (child := os.fork()):
                ds.set_epoch(1)
                status = digests(ds) != wanted[25:]
                ds.close()
                os._exit(status)
            assert os.waitpid(child, 0)[1] == 0

        ds.set_epoch(0)
        assert with_faults(ds, 2, {2: lambda: time.sleep(3), 9: fork}) == wanted
        assert not ds.stats()["reconnects"]


def test_a_running_job_keeps_its_version_and_the_next_gets_the_new(tmp_path):
    file = data.photos(tmp_path, 20)
    with ZmqDataset(file, PHOTO_OPS, **SMALL, **ONE) as old:
        wanted = digests(old, 2)
        (entry,) = servers.started_by_clients()
        file.write_text(file.read_text().replace("/0.jpg 0", "/0.jpg 4"))
        with ZmqDataset(file, PHOTO_OPS, **ONE) as new:
            assert new.labels()[0] == 4
        os.kill(entry.pid, signal.SIGKILL)
        assert 'superseded": 1' in servers.run("status", "--json").stdout
        old.set_epoch(0)
        assert digests(old, 2) == wanted and old.labels()[0] == 0
    until(lambda: not list(paths.cache_home().glob("stores/*/readers/*")), "the old version to go")


def test_a_server_started_by_hand_is_used_until_it_is_stale(serve, tmp_path):
    file = data.photos(tmp_path, 6)
    server = serve("--list", file, "--encoding=original", "--workers=1", *servers.over_tcp())
    with ZmqDataset(file, PHOTO_OPS) as ds:
        assert len(server.status()["clients"]) == 1 and not servers.started_by_clients()
    data.save(tmp_path / "images/0.jpg", data.picture(9, 30, 30))
    with (
        pytest.warns(UserWarning, match="a fresh one with the same flags"),
        ZmqDataset(file, batch_size=1) as ds,
    ):
        assert ds.info.encoding == "original" and next(iter(ds))["image"].shape[-1] == 30
    other = serve("--list", file, "--workers", 1)
    with pytest.raises(LoaderError, match=f"(?s)Several servers .*{other.address}"):
        ZmqDataset(file)


def test_eight_ranks_make_one_build_and_one_server(tmp_path):
    code = """
import sys, time
from loader_client.transport import servers
print(servers.find(sys.argv[1], [], 60).addresses()[0])
"""
    file = data.faces(tmp_path, 60)
    ranks = [servers.python(code, file, stderr=subprocess.PIPE) for _ in range(8)]
    addresses, logs = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert "".join(logs).count("Built ") == 1
    assert {f"{entry.address}\n" for entry in servers.started_by_clients()} == set(addresses)
    assert len(set(addresses)) == 1


def test_a_store_that_is_cut_while_it_is_served_is_an_error(tmp_path):
    store = data.build(data.photos(tmp_path, 30))
    store.close()
    with ZmqDataset(store.folder, PHOTO_OPS, **SMALL, **ONE, timeout=5) as ds:
        next(iter(ds))
        for shard in (store.folder / "shards").iterdir():
            os.truncate(shard, 9000)
        with pytest.raises(LoaderError, match="damaged"):
            digests(ds, 3)


def test_a_lifeline_out_of_reach_is_an_error_and_fills_no_server(serve, photos):
    server = serve("--store", photos, "--workers", 1)
    next(paths.runtime_folder().glob("*.life")).unlink()
    with pytest.raises(LoaderError, match=r"\.life cannot be reached"):
        ZmqDataset(server.address)
    assert len(server.status()["clients"]) <= 5


def test_a_server_that_restarts_in_another_runtime_folder_is_followed(faces, monkeypatch):
    runtime = os.environ["XDG_RUNTIME_DIR"]
    with ZmqDataset(faces, FACE_OPS, **SMALL, timeout=float("inf"), server_args=None) as ds:
        wanted = digests(ds)
        kill_started_server()
        os.mkdir(f"{runtime}/new")
        monkeypatch.setenv("XDG_RUNTIME_DIR", f"{runtime}/new")
        ds.set_epoch(0)
        assert digests(ds) == wanted
    (entry,) = servers.started_by_clients()
    os.kill(entry.pid, signal.SIGKILL)
