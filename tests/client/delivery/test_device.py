import mmap

import torch

from loader_client.delivery.cuda import Copies
from loader_client.transport.slots import Recycler, Slots


class Event:
    """Stands for a copy that ends when the test says so."""

    has_passed = False

    def query(self):
        return self.has_passed

    def synchronize(self):
        self.has_passed = True


def test_a_slot_is_free_only_when_its_last_view_is_gone():
    slots = Slots(1, 4096, mmap.mmap(-1, 4096))
    view = torch.from_numpy(slots.view(slots.take(), 64).view("f4").reshape(4, 4))[1:].T
    assert not slots.has_any
    del view
    assert slots.take() == 0


def test_a_slot_is_free_only_after_its_copy_has_ended():
    slots, copies = Slots(3, 4096, mmap.mmap(-1, 3 * 4096)), Copies()
    events = [Event() for _ in range(3)]
    for event in events:
        copies.add(event, slots.view(slots.take(), 64))
    copies.release(keep_at_most=3)
    assert not slots.has_any
    events[0].has_passed = True
    copies.release(keep_at_most=3)
    assert slots.take() == 0 and not slots.has_any
    copies.release(keep_at_most=1)
    assert slots.take() == 1 and not slots.has_any
    assert events[1].has_passed and not events[2].has_passed


def test_a_private_buffer_is_reused_only_after_its_last_view():
    recycler = Recycler()
    view = torch.from_numpy(recycler.take(64).view("f4")[2:])
    address = view.data_ptr() - 8
    other = recycler.take(64)
    assert other.ctypes.data != address
    del view
    assert recycler.take(64).ctypes.data == address
