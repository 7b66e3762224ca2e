import mmap

import pytest
import torch

from loader_client import ZmqDataset
from loader_client.cuda import Copies
from loader_client.slots import Recycler, Slots
from tests.support.data import PHOTO_OPS
from tests.support.servers import digest, digests, free_address


class Event:
    """Stands for a copy that ends when the test says so."""

    has_passed = False

    def query(self):
        return self.has_passed

    def synchronize(self):
        self.has_passed = True


def test_a_slot_is_free_only_when_its_last_view_is_gone():
    slots = Slots(1, 4096, mmap.mmap(-1, 4096))
    view = torch.from_numpy(slots.view(slots.free.pop(), 64).view("f4").reshape(4, 4))[1:].T
    assert not slots.free
    del view
    assert list(slots.free) == [0]


def test_a_slot_is_free_only_after_its_copy_has_ended():
    slots, copies, events = (
        Slots(3, 4096, mmap.mmap(-1, 3 * 4096)),
        Copies(),
        [Event() for _ in range(3)],
    )
    for event in events:
        copies.add(event, slots.view(slots.free.pop(), 64))
    copies.release(keep_at_most=3)
    assert not slots.free
    events[0].has_passed = True
    copies.release(keep_at_most=3)
    assert list(slots.free) == [0]
    copies.release(keep_at_most=1)
    assert list(slots.free) == [0, 1] and events[1].has_passed and not events[2].has_passed


def test_a_private_buffer_is_reused_only_after_its_last_view():
    recycler = Recycler()
    view = torch.from_numpy(recycler.take(64).view("f4")[2:])
    address = view.data_ptr() - 8
    other = recycler.take(64)
    assert other.ctypes.data != address
    del view
    assert recycler.take(64).ctypes.data == address


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("path", ["pinned slots", "staging", "tcp"])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "memory_format": torch.channels_last}], ids=str
)
def test_batches_on_the_gpu_equal_those_on_the_cpu(serve, photos, path, options, monkeypatch):
    address = serve("--store", photos, *["--bind", free_address()] * (path == "tcp")).address
    if path == "staging":
        monkeypatch.setattr("loader_client.cuda.Uploader._pin", lambda *_: False)
    with ZmqDataset(address, PHOTO_OPS, batch_size=2, **options) as ds:
        wanted = digests(ds, 3)
    with ZmqDataset(address, PHOTO_OPS, batch_size=2, device="cuda", **options) as ds:
        kept = []
        for _ in range(3):
            for batch in ds:
                torch.cuda._sleep(2_000_000)
                kept.append({key: tensor.clone() for key, tensor in batch.items()})
    assert all(tensor.is_cuda for tensor in kept[0].values()) and list(map(digest, kept)) == wanted
