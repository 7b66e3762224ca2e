"""Refuse samples that change from one read to the next, as a store would freeze one draw."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, runtime_checkable

import numpy as np
import xxhash

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading.python_values import Sample, naming_sample
from loader_server.sources.reading.spool import as_array

# A flip with p=0.5 passes so many further reads once in 2**32 builds.
_READS = 32


@runtime_checkable
class Indexed(Protocol):
    """A map-style torch `Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


def unchanging(samples: object, parse: Callable[[object], Sample]) -> Iterator[Sample]:
    """Yield each sample once, and read some again wherever that is possible."""

    def parsed(number: int, given: object) -> Sample:
        with naming_sample(number):
            return parse(given)

    if isinstance(samples, Iterable):
        # It may wrap a stream, or shuffle, so a second pass comes last and may have any order.
        can_change, seen = not isinstance(samples, Iterator | list | tuple), set()
        for sample in itertools.starmap(parsed, enumerate(samples)):
            yield sample
            if can_change:
                seen.add(_digest(sample))
        digests: list[int] = []
        if can_change:
            again = itertools.chain.from_iterable(itertools.repeat(samples, _READS))
            # A stream that has ended may raise anything.
            with _keeping_generators(), contextlib.suppress(Exception):
                digests.extend(_digest(parse(given)) for given in itertools.islice(again, _READS))
        _refuse_unless(seen.issuperset(digests), "A sample")
    elif isinstance(samples, Indexed):
        probes = np.linspace(0, len(samples) - 1, min(len(samples), _READS // 2)).astype(int)
        with _keeping_generators():
            for index in probes.tolist():
                reads = range(1 + -(-_READS // len(probes)))
                seen = {_digest(parsed(index, samples[index])) for _ in reads}
                _refuse_unless(len(seen) == 1, f"Sample {index}")
        yield from (parsed(index, samples[index]) for index in range(len(samples)))
    else:
        raise LoaderError("build_store needs an iterable or a torch Dataset of samples.")


def _refuse_unless(is_same: bool, subject: str) -> None:
    if not is_same:
        raise LoaderError(
            f"{subject} changes from one read to the next, and a store would keep one draw for all "
            "epochs. Build it without the random transform, and give that to ZmqDataset, or use "
            "loader_client.DataLoader. To keep one draw, pass a generator of its samples."
        )


def _digest(sample: Sample) -> int:
    digest = xxhash.xxh3_64()
    for key in sorted(sample.fields):
        value = sample.fields[key]
        if isinstance(value, bytes | bytearray | memoryview):
            digest.update(bytes(value))
        elif isinstance(value, list) or hasattr(value, "shape") or hasattr(value, "getpixel"):
            # The spool reports pixels that cannot be loaded.
            with contextlib.suppress(OSError, ValueError):
                digest.update(as_array(value).tobytes())
        else:
            digest.update(ascii(value).encode())
    return digest.intdigest()


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
