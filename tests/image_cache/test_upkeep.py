"""The image cache in `status` and `clean`, and the caches of other boots and machines."""

import json
import socket

import pytest

from loader_server.image_cache import folders
from loader_server.image_cache.lease import CacheLease
from tests.support.entries import MB, healthy_epoch
from tests.support.servers import call


@pytest.fixture
def other_cache(monkeypatch):
    """Makes a cache as another boot would have left it."""

    def make(boot, host=None, is_leased=False):
        with monkeypatch.context() as patch:
            if host:
                patch.setattr(socket, "gethostname", lambda: host)
            folder = folders.current().with_name(f"images-1-{boot}")
            patch.setattr(folders, "current", lambda: folder)
            patch.setattr(folders, "is_outlived", lambda _: False)
            healthy_epoch(lease := CacheLease(None), range(3))
        lease.close()
        if is_leased:
            lease.ticket.file.touch()
        return folder

    return make


def test_a_loader_deletes_only_this_machines_earlier_boots(other_cache):
    other_cache("earlier", is_leased=True)
    foreign = other_cache("foreign", "another-host")
    healthy_epoch(CacheLease(None), [0])
    assert set(folders.existing()) == {foreign, folders.current()}


def test_status_shows_each_cache(other_cache):
    healthy_epoch(lease := CacheLease(None), range(17))
    earlier = other_cache("earlier")
    found = {
        row.pop("path"): row for row in json.loads(call("status", "--json").stdout)["image_caches"]
    }
    ours = {"bytes": lease.cache_bytes(), "images": 17, "loaders": 1, "owner": "this boot"}
    assert found[str(folders.current())] == ours
    assert found[str(earlier)]["owner"] == "an earlier boot"
    (line,) = [line for line in call("status").stdout.splitlines() if "this boot" in line]
    assert line.split()[0] == str(folders.current()) and line.split()[2:5] == ["MiB", "17", "1"]


def test_clean_deletes_earlier_boots_and_with_all_what_no_running_loader_holds(other_cache):
    healthy_epoch(CacheLease(8 * MB), range(40))
    healthy_epoch(lease := CacheLease(8 * MB), range(100, 110))
    other_cache("earlier")
    idle, busy = other_cache("idle", "another-host"), other_cache("busy", "a-third", is_leased=True)
    before = lease.cache_bytes()
    assert "earlier boot" in call("clean").stdout and lease.cache_bytes() == before
    assert set(folders.existing()) == {idle, busy, folders.current()}

    result = call("clean", "--all")
    assert result.returncode == 0 and result.stderr.count("Kept") == 2
    assert set(folders.existing()) == {busy, folders.current()}
    assert healthy_epoch(lease, range(110), fill=False) == set(range(100, 110))

    lease.close()
    assert call("clean", "--all").returncode == 0 and lease.cache_bytes() == 0
    assert not healthy_epoch(CacheLease(None), range(100, 110))
