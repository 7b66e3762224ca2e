"""A lease lasts as long as its loader, and no longer."""

import errno
import fcntl
import os
import signal

import pytest

from loader_client.protocol.errors import LoaderError
from loader_server import locks, machine
from loader_server.image_cache import folders
from loader_server.image_cache.cache import ImageCache
from loader_server.image_cache.lease import CacheLease, claims
from tests.support import servers
from tests.support.entries import MB, epoch, finish, healthy_epoch, start


def running():
    return claims(folders.current()).loaders


def test_a_lease_ends_when_it_is_closed_or_collected_but_not_in_a_child():
    first, second = CacheLease(None), CacheLease(None)
    finish(start(first.close))
    assert running() == 2
    first.close()
    assert running() == 1
    del second
    assert not folders.leases(folders.current())


def test_a_killed_trainers_lease_ends_though_its_worker_lives_on_and_that_evicts_nothing(tmp_path):
    healthy_epoch(CacheLease(None), range(20))

    def trainer():
        lease = CacheLease(None)
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        servers.until((tmp_path / "go").exists, "the trainer's end")
        epoch(ImageCache(lease.ticket), range(20, 30))
        (tmp_path / "done").touch()
        os._exit(0)

    process = start(trainer)
    servers.until(lambda: process.exitcode, "the trainer's end")
    (file,) = folders.leases(folders.current())
    servers.until(lambda: not locks.is_locked(file), "the worker to let go of the lease")
    (tmp_path / "go").touch()
    servers.until((tmp_path / "done").exists, "the worker's epoch")
    assert running() == 0 and len(healthy_epoch(CacheLease(None), range(20))) == 20


def test_a_loader_that_reads_no_image_writes_no_byte_and_the_folder_is_private():
    with ImageCache((lease := CacheLease(None)).ticket).reading():
        pass
    assert not any(file.stat().st_size for file in folders.current().iterdir())
    assert lease.cache_bytes() == 0 and folders.current().stat().st_mode & 0o777 == 0o700


def test_the_largest_bound_holds_and_the_default_is_half_of_the_memory(monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 20 * MB)
    leases = []
    for cache_bytes, expected in [(3 * MB, 3), (None, 10), (5 * MB, 10), (12 * MB, 12)]:
        leases.append(CacheLease(cache_bytes))
        assert claims(folders.current()).bound == expected * MB


def test_a_file_system_without_locks_is_refused_with_a_fix(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(LoaderError, match="needs file locks.*XDG_CACHE_HOME"):
        CacheLease(None)
    assert not folders.leases(folders.current())
