"""Two simulated GPUs, as slow as GPUs may be: work ends only when the host waits for it.

Results are computed at once on the CPU. What is checked is the order: a copy's source is pinned
and stays unchanged until the copy ends, and a stream waits for a tensor that another one made.
It follows CUDA's documentation, so it cannot show that a real GPU agrees. It is never undone.
"""

import contextlib
import threading
import types

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils import pin_memory

_ALREADY_PINNED = 712


def _read(address, size):
    with open("/proc/self/mem", "rb", 0) as memory:
        memory.seek(address)
        return memory.read(size)


def _addcmul(offset, first, second, *, value=1, out):
    """Round as torch's CUDA kernel does, which fuses the product only if `value` is 1."""
    product = first.double() * second.double() if value == 1 else (first * second).double()
    return out.copy_((offset.double() + value * product).float())


class Stream:
    """Work is numbered. `waits` holds (own number, other stream, its number)."""

    def __init__(self, gpus, index):
        self.gpus, self.index, self.queued, self.ended = gpus, index, 0, 0
        self.waits, self.copies = [], []
        gpus.all_streams.append(self)

    def queue(self):
        self.gpus.touch(self.index)
        self.queued += 1
        return self.queued

    def wait_event(self, event):
        self.waits.append((self.queue(), event.stream, event.number))

    def wait_stream(self, other):
        self.waits.append((self.queue(), other, other.queue()))

    def run_to(self, number):
        for at, other, theirs in self.waits:
            if self.ended < at <= number:
                other.run_to(theirs)
        for at, address, data in self.copies:
            if self.ended < at <= number:
                assert self.gpus.is_pinned(address), "a source was unpinned during its copy"
                assert _read(address, len(data)) == data, "a source changed during its copy"
        self.ended = max(self.ended, number)


class Event:
    def __init__(self, gpus):
        self.gpus, self.stream, self.number = gpus, None, 0

    def record(self, stream=None):
        self.stream = stream or self.gpus.current_stream()
        self.number = self.stream.queue()

    def query(self):
        self.gpus.touch()
        return self.stream.ended >= self.number

    def synchronize(self):
        self.gpus.touch()
        self.stream.run_to(self.number)


class Gpus(TorchFunctionMode):
    """A tensor on a GPU is one with `made`: its stream, and the number of the work that made it."""

    def __init__(self):
        super().__init__()
        self.is_started = self.is_broken = self.has_pending_error = False
        self.index, self.contexts, self.pinned, self.kept = 0, set(), {}, []
        self.all_streams, self.is_capturing, self.uploaded_bytes = [], False, 0
        self.streams = [Stream(self, 0), Stream(self, 1)]
        cudart = types.SimpleNamespace(cudaHostRegister=self.pin, cudaHostUnregister=self.unpin)
        vars(torch.cuda).update(
            Event=lambda **_: Event(self),
            Stream=lambda device=None: Stream(self, device.index if device else self.index),
            _sleep=lambda _: self.current_stream().queue(),
            cudart=lambda: self.init() or cudart,
            current_device=lambda: self.init() or self.index,
            current_stream=self.current_stream,
            device=self.device,
            device_count=lambda: 2,
            init=self.init,
            is_available=lambda: self.init() or True,
            is_current_stream_capturing=lambda: self.is_capturing,
            is_initialized=lambda: self.is_started,
            manual_seed_all=lambda _: None,
            set_device=self.set_device,
            stream=self.stream,
            synchronize=self.synchronize,
        )
        if hasattr(torch, "accelerator"):
            vars(torch.accelerator).update(
                current_accelerator=lambda **_: torch.device("cuda"),
                current_device_index=torch.cuda.current_device,
                is_available=torch.cuda.is_available,
                set_device_index=self.set_device,
            )
        pin_memory._pin_memory_loop = self.in_thread(pin_memory._pin_memory_loop)
        torch._C._cuda_hasPrimaryContext = self.contexts.__contains__
        torch.Tensor.record_stream = lambda tensor, stream: setattr(tensor, "shared_with", stream)

    def in_thread(self, function):
        """A mode holds only in the thread that entered it."""

        def within(*arguments):
            with self:
                return function(*arguments)

        return within

    def init(self):
        self.is_started = True

    def touch(self, index=None):
        self.init()
        self.contexts.add(self.index if index is None else index)
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def set_device(self, index):
        self.index = index
        self.touch()

    def current_stream(self):
        return self.streams[self.index]

    def synchronize(self, index=None):
        assert not self.is_capturing, "this ruins the graph that is being captured"
        assert threading.current_thread() is threading.main_thread(), "this could ruin a capture"
        for stream in self.all_streams:
            if stream.index == (self.index if index is None else index):
                stream.run_to(stream.queue())

    @contextlib.contextmanager
    def device(self, device):
        self.init()
        before, self.index = self.index, self.index if device.index is None else device.index
        try:
            yield
        finally:
            self.index = before

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.index, self.streams[stream.index]
        self.index, self.streams[stream.index] = stream.index, stream
        try:
            yield
        finally:
            self.index, self.streams[stream.index] = before
            self.contexts.add(self.index)

    def is_pinned(self, address):
        return any(0 <= address - start < size for start, size in self.pinned.copy().items())

    def pin(self, address, size, flags):
        self.touch()
        if self.is_pinned(address):
            self.has_pending_error = True
            return _ALREADY_PINNED
        self.pinned[address] = size
        return 0

    def unpin(self, address):
        self.contexts.add(self.index)
        _read(address, 1)  # It must still be mapped.
        del self.pinned[address]

    def _pinned_copy(self, tensor):
        if self.is_pinned(tensor.data_ptr()):
            return tensor
        self.kept.append(tensor.clone())
        self.pin(self.kept[-1].data_ptr(), tensor.nbytes, 0)
        return self.kept[-1]

    def _stream_for(self, device):
        return self.streams[self.index if device.index is None else device.index]

    def _upload(self, tensor, device, non_blocking=False):
        stream, address = self._stream_for(device), tensor.data_ptr()
        is_pinned = self.is_pinned(address) or not tensor.nbytes
        assert non_blocking and is_pinned, "this copy would block the trainer"
        copy = tensor.clone()
        self.uploaded_bytes += tensor.nbytes
        copy.made = stream, stream.queue()
        if tensor.nbytes:
            stream.copies.append((stream.queued, address, _read(address, tensor.nbytes)))
        return copy

    def __torch_function__(self, function, _, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        first = arguments[0] if arguments else None
        inputs = [each for each in tree_leaves(arguments) if hasattr(each, "made")]
        if name == "__get__":
            asked = function.__self__.__name__
            if inputs and asked in ("is_cpu", "is_cuda"):
                return asked == "is_cuda"
            if inputs and asked == "device":
                return torch.device("cuda", first.made[0].index)
            return function(*arguments)
        if name == "is_pinned":
            return self.is_pinned(first.data_ptr())
        if name == "pin_memory" or options.pop("pin_memory", False):
            return self._pinned_copy(
                first if name == "pin_memory" else function(*arguments, **options)
            )
        if name == "to" and getattr(arguments[-1], "type", None) == "cuda":
            return first if inputs else self._upload(*arguments, **options)
        device = torch.device(options.get("device") or "cpu")
        if device.type == "cuda":
            return self._launch(
                self._stream_for(device), function, arguments, options | {"device": "cpu"}
            )
        if not inputs or name.startswith("is_"):
            return function(*arguments, **options)
        stream = self.streams[inputs[0].made[0].index]
        for tensor in inputs:
            maker, number = tensor.made
            waited = any(other is maker and at >= number for _, other, at in stream.waits)
            assert maker is stream or waited, "a tensor is used before it is ready"
            assert maker is stream or tensor.shared_with is stream, "its block may be reused"
        if name == "cpu":
            stream.run_to(stream.queue())
            return first.clone()
        return self._launch(stream, _addcmul if name == "addcmul" else function, arguments, options)

    def _launch(self, stream, function, arguments, options):
        number = stream.queue()
        if self.has_pending_error:
            self.has_pending_error = False
            raise RuntimeError("CUDA error: part of the range is already mapped")
        try:
            result = function(*arguments, **options)
        except IndexError:
            self.is_broken = True
            return None
        if isinstance(result, torch.Tensor):
            result.made = stream, number
        return result
