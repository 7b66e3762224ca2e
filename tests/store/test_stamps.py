"""A shard that changes while it is served gives an error, and never another batch."""

import contextlib
import mmap
import os
import shutil

import numpy as np
import pytest
from torchvision.transforms import Resize

from loader_client import LoaderError, ZmqDataset
from loader_server import build_store
from loader_server.pipeline.writers import ImageWriter
from loader_server.store import folder as folders
from loader_server.store import shards, stamps
from tests.support import data, stepping
from tests.support.servers import digests

_BOTH = np.arange(2)


@pytest.fixture
def folder(tmp_path):
    samples = [{"image": data.picture(at, 40, 40), "label": at, "caption": "a"} for at in _BOTH]
    return build_store(samples, tmp_path / "store", encoding="raw", workers=1)


def place_of(folder, value):
    """Return the file that has this value, and where the value starts."""
    with folders.open_store(folder) as store:
        (shard,) = store.listing.pixels if value == "pixels" else store.listing.index
    with (file := folder / "shards" / shard.file_name).open("rb") as opened:
        return file, shards.read_contents(opened.fileno(), shard)[value].offset


def flip(file, offset):
    """Change one bit and keep the times, as `rsync --inplace --times` may."""
    before = file.stat()
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
        mapped[offset] ^= 1
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("value", "is_planned"), [("rows", False), ("text", False), ("pixels", False), ("pixels", True)]
)
def test_a_changed_bit_is_an_error_for_each_later_batch(folder, value, is_planned):
    """A planned batch has its rows and its texts already."""
    with folders.open_store(folder) as store:
        maker = data.renderer(store, [], 2)
        data.rendered(maker, planned := maker.prepare(0, 0, _BOTH, _BOTH))
        flip(*place_of(folder, value))
        for _ in range(2):
            with pytest.raises(LoaderError, match=f"damaged: .*{place_of(folder, value)[0].name}"):
                data.rendered(maker, planned if is_planned else maker.prepare(0, 0, _BOTH, _BOTH))


def test_a_change_between_two_samples_of_a_python_step_is_an_error(tmp_path, monkeypatch):
    """Samples of different sizes are drawn one by one."""
    samples = [(data.picture(at, 40, 40 + at), at) for at in range(2)]
    folder = build_store(samples, tmp_path / "store", encoding="raw", workers=1)
    file, offset = place_of(folder, "pixels")
    draw, calls = ImageWriter.write, []

    def changing(*given):
        if not calls:
            calls.append(flip(file, offset + 40 * 40 * 3))
        return draw(*given)

    monkeypatch.setattr(ImageWriter, "write", changing)
    with pytest.raises(LoaderError, match="damaged"):
        stepping.render(folder, [lambda image: image, Resize((8, 8))])


@contextlib.contextmanager
def calm_worker(folder, monkeypatch):
    """Yield a server's sentry, and a worker's store that has served a batch and then calmed."""
    monkeypatch.setattr(stamps, "_CALM_SECONDS", 0)
    with (
        folders.open_store(folder) as store,
        contextlib.closing(stamps.Sentry(store.stamps, store.verified, store.first_blob)) as sentry,
    ):
        store.verified = stamps.join(store.stamps, *sentry.descriptors)
        data.levels(store, [])
        sentry.tend()
        try:
            yield sentry, store
        finally:
            del store.verified, store.stamps


@pytest.mark.parametrize("is_tended", [False, True])
def test_a_calm_worker_asks_for_no_times_and_sees_a_write_through_any_link(
    folder, tmp_path, monkeypatch, is_tended
):
    monkeypatch.setattr(stamps, "_LOOK_SECONDS", 1000)
    file, offset = place_of(folder, "pixels")
    os.link(file, tmp_path / "link")
    with calm_worker(folder, monkeypatch) as (sentry, store):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "stat", None)
            data.levels(store, [])
        flip(tmp_path / "link", offset)
        if is_tended:
            sentry.tend()
        with pytest.raises(LoaderError, match="damaged"):
            data.levels(store, [])


def test_a_write_that_inotify_does_not_report_is_seen_at_the_next_look(folder, monkeypatch):
    monkeypatch.setattr(stamps, "_LOOK_SECONDS", 0)
    file, offset = place_of(folder, "pixels")
    with (
        file.open("r+b") as opened,
        mmap.mmap(opened.fileno(), 0) as mapped,
        calm_worker(folder, monkeypatch) as (_, store),
    ):
        mapped[offset] ^= 1
        assert store.stamps.is_calm()
        with pytest.raises(LoaderError, match="damaged"):
            data.levels(store, [])


def test_what_keeps_the_bytes_ends_no_job_and_is_verified_once(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLING_NS", 0)
    harmless = [
        lambda file: os.link(file, tmp_path / file.name),
        lambda file: file.chmod(0o600),
        os.utime,
        lambda file: shutil.copyfile(shutil.copy(file, tmp_path / "same"), file),
        lambda file: os.replace(shutil.copy(file, tmp_path / "same"), file),
        os.unlink,
    ]
    with folders.open_store(folder) as store:
        wanted = data.levels(store, [])
        for act in harmless:
            for file in store.files():
                act(file)
            assert np.array_equal(data.levels(store, []), wanted)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(store, "is_intact", None)
                data.levels(store, [])


@pytest.mark.parametrize("value", ["rows", "pixels"])
def test_a_worker_that_starts_after_the_change_gives_the_error_too(serve, folder, value):
    server = serve("--store", folder, "--workers=1")
    with ZmqDataset(server.address, batch_size=2) as ds:
        digests(ds)
    flip(*place_of(folder, value))
    os.kill(server.workers()[0], 9)
    with (
        pytest.raises(LoaderError, match="damaged"),
        ZmqDataset(server.address, batch_size=2) as ds,
    ):
        digests(ds)


@pytest.mark.parametrize("value", ["rows", "pixels"])
def test_the_client_of_a_server_that_was_started_by_hand_hears_of_a_cut(serve, folder, value):
    server = serve("--store", folder, "--workers=1")
    with ZmqDataset(server.address, batch_size=2, timeout=5) as ds:
        digests(ds)
        os.truncate(place_of(folder, value)[0], 0)
        with pytest.raises(LoaderError, match="damaged: .* cut short"):
            digests(ds, 9)


def test_the_server_itself_touches_no_cut_shard(folder):
    with folders.open_store(folder) as store:
        os.truncate(place_of(folder, "rows")[0], 0)
        with pytest.raises(LoaderError, match="cut short"):
            store.name_of(0)
