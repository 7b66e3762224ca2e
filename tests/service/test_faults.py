"""Whatever is killed, the trainer sees the same bytes in the same order."""

import contextlib
import itertools
import multiprocessing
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
from loader_client.transport import connection
from loader_server.service import registry
from tests.support import data, servers
from tests.support.data import FACE_OPS, PHOTO_OPS
from tests.support.servers import digest, digests, until

pytestmark = pytest.mark.filterwarnings("ignore:The server at .* was lost", "ignore:These ops")
SMALL = {"batch_size": 2, "shuffle": True}
ONE = {"server_args": ["--workers=1"]}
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


def test_a_killed_or_stopped_worker_changes_no_batch(serve, faces):
    server, rng = serve("--store", faces, "--workers", 2), random.Random(0)
    chain = [ops.CropToLandmarks(200), *FACE_OPS[1:]]
    with ZmqDataset(server.address, chain, **SMALL) as ds:
        wanted = digests(ds, 2)

        def strike():
            # The first two are forks of the server, and the third was started afresh.
            for number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL):
                victim = server.workers()[0]
                time.sleep(rng.random() / 50)
                os.kill(victim, number)
                until(lambda pid=victim: pid not in server.workers(), "the worker to be replaced")

        striker = threading.Thread(target=strike)
        striker.start()
        while striker.is_alive():
            ds.set_epoch(0)
            assert digests(ds, 2) == wanted
    assert server.status()["worker_restarts"] == 3 and len(server.workers()) == 2


def test_a_deadly_sample_is_an_error_for_its_client_only(serve, photos, plugin):
    flags = "--workers=2", "--plugin", plugin, "--hang-timeout=0.5"
    address = serve("--store", photos, *flags).address
    with ZmqDataset(address, PHOTO_OPS, **SMALL) as bystander:
        wanted = digests(bystander)
        for how, words in [
            ("raise", r"(?s)images/7.jpg, failed:.*my_ops.py.*ZeroDivisionError"),
            ("crash", r"images/7.jpg ends its worker every time \(SIGSEGV\)"),
            ("hang", r"images/7.jpg ends its worker every time \(no progress"),
        ]:
            chain = [ops.CenterCrop(9), ops.Custom("fail", how=how)]
            with ZmqDataset(address, chain, batch_size=4, sampler=range(8), timeout=3) as ds:
                running = iter(ds)
                assert next(running)["index"].tolist() == [0, 1, 2, 3]
                with pytest.raises(LoaderError, match=words):
                    next(running)
            bystander.set_epoch(0)
            assert digests(bystander) == wanted


def kill_started_server():
    (entry,) = servers.started_by_clients()
    workers = psutil.Process(entry.pid).children()
    os.kill(entry.pid, signal.SIGKILL)
    until(lambda: not any(servers.is_running(each.pid) for each in workers), "the workers to die")


def test_a_client_starts_its_killed_server_again_even_in_another_folder(faces, monkeypatch):
    def kill_and_move():
        kill_started_server()
        os.mkdir(moved := f"{os.environ['XDG_RUNTIME_DIR']}/new")
        monkeypatch.setenv("XDG_RUNTIME_DIR", moved)

    with ZmqDataset(faces, FACE_OPS, **SMALL, timeout=float("inf"), server_args=None) as ds:
        wanted = digests(ds, 2)
        ds.set_epoch(0)
        with pytest.warns(UserWarning, match="was lost"):
            assert with_faults(ds, 2, {3: kill_started_server, 24: kill_and_move}) == wanted
        assert ds.stats()["reconnects"] == ds.stats()["lost_servers"] == 2
    kill_started_server()


def test_a_server_that_ends_at_every_try_is_given_up(photos, plugin, monkeypatch):
    monkeypatch.setattr(connection, "_MOST_ENDS", 2)
    chain = [ops.CenterCrop(9), ops.Custom("fail", how="server")]
    flags = ["--workers=1", "--plugin", str(plugin)]
    with ZmqDataset(photos, chain, indices=[7], server_args=flags) as ds:
        with pytest.raises(LoaderError, match="lost 2 times in a row.*Its log is"):
            next(iter(ds))
        assert ds.stats()["lost_servers"] == 2


def test_any_other_client_waits_for_the_server_to_return(serve, faces, photos):
    binds = servers.free_address(), f"ipc://{paths.runtime_folder()}/own"
    flags = "--workers=1", "--insecure", "--bind", binds[0], "--bind", binds[1]
    server, chain = serve("--store", faces, *flags), [ops.RandomResizedCrop(9)]
    with ZmqDataset(binds[0], chain, **SMALL) as far, ZmqDataset(binds[1], chain, **SMALL) as near:
        wanted, restart = digests(far), threading.Timer(0.1, server.start)
        assert with_faults(near, 1, {3: lambda: (server.kill(), restart.start())}) == wanted
        restart.join()
        far.set_epoch(0)
        assert digests(far) == wanted
        server.kill()
        serve("--store", photos, *flags)
        for ds in (far, near):
            with pytest.raises(LoaderError, match="other data"):
                digests(ds, 4)


def test_a_server_that_stays_away_is_an_error(serve, faces):
    server = serve("--store", faces, "--workers", 1)
    with ZmqDataset(server.address, FACE_OPS, **SMALL, timeout=0.7) as ds:
        next(iter(ds))
        for number in (signal.SIGSTOP, signal.SIGKILL):
            server.process.send_signal(number)
            with pytest.raises(LoaderError, match="No sign of life for 0.7 s"):
                list(ds)


def test_a_batch_may_be_slow_and_a_trainer_may_pause_and_fork(serve, photos, plugin):
    server = serve("--store", photos, "--workers=1", "--plugin", plugin, *servers.over_tcp())
    remote, local = server.address, registry.serving()[0].address
    with (
        ZmqDataset(remote, PHOTO_OPS, **SMALL, timeout=1) as far,
        ZmqDataset(local, PHOTO_OPS, **SMALL, timeout=1) as near,
    ):
        wanted = digests(far, 2)

        def fork():
            if not (child := os.fork()):
                far.set_epoch(1), near.set_epoch(1)
                status = not digests(far) == digests(near) == wanted[20:]
                far.close(), near.close()
                os._exit(status)
            assert os.waitpid(child, 0)[1] == 0

        def pause():
            """Wait for a batch that takes longer than the timeout, and than a link's patience."""
            chain = [ops.CenterCrop(9), ops.Custom("slow", seconds=0.8)]
            with ZmqDataset(remote, chain, sampler=range(3), timeout=1) as slow:
                assert len(next(iter(slow))["image"]) == 3 and not slow.stats()["reconnects"]

        far.set_epoch(0)
        both = itertools.chain(zip(far, near, strict=True), zip(far, near, strict=True))
        for step, batches in enumerate(both):
            {2: pause, 9: fork}.get(step, lambda: None)()
            assert list(map(digest, batches)) == [wanted[step]] * 2
        assert step == 39 and not far.stats()["reconnects"] and not near.stats()["reconnects"]


@contextlib.contextmanager
def killed_trainer(store, forks):
    """Kill a process in the middle of a pass, and give the entry of the server that it started."""

    def train():
        ds = ZmqDataset(store, PHOTO_OPS, **SMALL, **ONE)
        next(iter(ds))
        if (child := os.fork() if forks else None) != 0:
            theirs.send(child)
        time.sleep(60)

    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, theirs:
        if not (trainer := os.fork()):
            try:
                train()
            finally:
                os._exit(0)
        assert ours.poll(60)
        child = ours.recv()
    (entry,) = servers.started_by_clients()
    assert os.getpgid(entry.pid) != os.getpgid(trainer)
    os.kill(trainer, signal.SIGKILL)
    os.waitpid(trainer, 0)
    try:
        yield entry
    finally:
        if child:
            os.kill(child, signal.SIGKILL)


def test_a_killed_client_leaves_nothing_even_with_a_forked_child(photos):
    with killed_trainer(photos, forks=True) as entry:
        until(lambda: not servers.is_running(entry.pid), "the server to leave")
    assert {each.suffix for each in paths.runtime_folder().iterdir()} == {".log"}


def test_after_all_are_killed_nothing_needs_cleaning_up(photos):
    before = set(os.listdir("/dev/shm"))
    with killed_trainer(photos, forks=False):
        kill_started_server()
    # The process that copies the log ends once it has written the server's last words.
    until(lambda: not servers.processes_of(os.environ["XDG_RUNTIME_DIR"]), "every process to end")
    assert set(os.listdir("/dev/shm")) <= before
    with ZmqDataset(photos, PHOTO_OPS, **ONE) as ds:
        assert len(list(ds)) == 1


TRAINER = """
import sys
from loader_client import ZmqDataset, ops
ds = ZmqDataset(sys.argv[1], [ops.CenterCrop(9)], batch_size=2)
try:
    print(len(list(ds)), flush=True)
    while True:
        list(ds)
except KeyboardInterrupt:
    pass
"""


def test_ctrl_c_ends_trainer_and_server_quietly(serve, photos):
    server = serve("--store", photos, "--workers=1")
    with servers.python(TRAINER, server.address, stderr=subprocess.STDOUT) as trainer:
        trainer.stdout.readline()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0 and not server.log()
        trainer.send_signal(signal.SIGINT)
        said = trainer.communicate(timeout=45)[0].splitlines()
        assert [line for line in said if "was lost" not in line] == [] and trainer.returncode == 0


def test_a_running_job_keeps_its_version_and_the_next_gets_the_new(tmp_path):
    file = data.photos(tmp_path, 20)
    data.build(file).close()
    with ZmqDataset(file, PHOTO_OPS, **SMALL, **ONE) as old:
        wanted = digests(old, 2)
        (entry,) = servers.started_by_clients()
        file.write_text(file.read_text().replace("/0.jpg 0", "/0.jpg 4"))
        data.build(file).close()
        with ZmqDataset(file, PHOTO_OPS, **ONE) as new:
            assert new.labels()[0] == 4
        os.kill(entry.pid, signal.SIGKILL)
        assert 'superseded": 1' in servers.call("status", "--json").stdout
        old.set_epoch(0)
        assert digests(old, 2) == wanted and old.labels()[0] == 0
    servers.stop_started_by_clients()
    until(lambda: not list(paths.cache_home().glob("stores/*/readers/*")), "the old version to go")


def test_a_server_started_by_hand_is_used_until_it_is_stale(serve, tmp_path):
    file = data.photos(tmp_path, 6)
    data.build(file, encoding="original").close()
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


def test_ranks_make_one_build_and_one_server(tmp_path):
    code = """
import sys, time
from loader_client.transport import servers
print(servers.find(sys.argv[1], [], 60).addresses()[0])
"""
    file = data.faces(tmp_path, 20)
    ranks = [servers.python(code, file, stderr=subprocess.PIPE) for _ in range(3)]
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
