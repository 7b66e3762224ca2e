import itertools
import os
import time
from pathlib import Path

import psutil
import pytest

from loader_client.protocol.shortages import Shortage
from loader_server.messages import Failure
from loader_server.workers.pool import Crash, Runner
from tests.support.job_worker import Job, Reply


@pytest.fixture(autouse=True)
def _workers_find_their_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def run(jobs, workers=1, **options):
    module = "tests.support.job_worker"
    return Runner(module, Reply, workers, lambda _, at: f"sample {at}", **options).run(jobs)


def test_replies_come_in_order_and_jobs_are_taken_only_a_little_ahead():
    numbers = itertools.count()
    jobs = (Job([f"sleep {int(at == 0)}", str(at)]) for at in numbers)
    before = set(psutil.Process().children())
    outcomes = run(jobs, workers=2)
    replies = list(itertools.islice(outcomes, 4))
    outcomes.close()
    assert [reply.samples[1] for reply in replies] == ["0", "1", "2", "3"]
    assert len({reply.pid for reply in replies}) == 2 and next(numbers) <= 4 + 6
    assert set(psutil.Process().children()) <= before


def test_workers_start_only_as_needed_and_bring_no_thread():
    own = psutil.Process()
    children, threads = set(own.children()), own.num_threads()
    assert not list(run([], workers=8))
    for _ in run([Job(["a"])], workers=8):
        assert len(set(own.children()) - children) == 1 and own.num_threads() <= threads


def test_large_payloads_and_names_that_are_not_utf_8_arrive_whole():
    jobs = [Job([name], size) for name in ("a", os.fsdecode(b"\xff.jpg")) for size in (0, 100_000)]
    for job, reply in zip(jobs, run(jobs), strict=True):
        assert reply.samples == job.samples and bytes(reply.payload) == bytes(range(251)) * job.size


@pytest.mark.parametrize(
    ("order", "how"), [("SIGSEGV", "SIGSEGV"), ("sleep 999", "no progress for 0.3 s")]
)
def test_a_deadly_sample_is_named_and_the_other_jobs_go_on(order, how):
    jobs = [Job(["a"]), Job(["b", "c", order, "d"]), Job(["e"])]
    first, crash, last = run(jobs, hang_seconds=0.3)
    assert (first.samples, last.samples) == (["a"], ["e"])
    assert isinstance(crash, Crash) and (crash.sample, crash.how) == (2, how)


@pytest.mark.parametrize("order", ["SIGKILL", "SIGSTOP"])
def test_a_worker_that_is_lost_once_loses_no_job(tmp_path, order):
    (reply,) = run([Job([f"{order} {tmp_path / 'done'}"])])
    assert isinstance(reply, Reply) and (tmp_path / "done").exists()


def test_neither_a_long_job_nor_a_slow_caller_is_a_hang(capfd):
    for _ in run([Job(["a"]), Job(["sleep 0.1"] * 7, 10_000)], hang_seconds=0.5):
        time.sleep(0.6)
    assert "replaced" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("order", "error", "words"),
    [
        ("SIGKILL", Shortage, r"ends on sample 1 \(SIGKILL\). Out of memory"),
        ("allocate", Shortage, "ends on sample 1. Out of memory"),
        ("raise", Failure, "failed on sample 1"),
    ],
)
def test_a_shortage_or_a_fault_of_ours_ends_the_run(order, error, words):
    with pytest.raises(error, match=words):
        list(run([Job(["a", order])]))
