"""Refuse samples that change from one read to the next, as a store would freeze one draw."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading.python_values import ParsedSample

# A flip with p=0.5 passes so many further reads once in 2**32 builds.
_READS = 32
_CHANGES = (
    "The samples change from one read to the next, and a store would keep one draw for all epochs. "
    "Build it without the random transform, and give that to ZmqDataset, or use "
    "loader_client.DataLoader. To keep one draw, pass a generator of the samples."
)


def unchanging(
    samples: Any, parse: Callable[[int, object], ParsedSample]
) -> Iterator[ParsedSample]:
    """Yield each sample once, and read some again wherever that is possible."""
    if isinstance(samples, Iterator | list | tuple):
        yield from itertools.starmap(parse, enumerate(samples))
    elif isinstance(samples, Iterable):
        # It may wrap a stream, or shuffle, so the second pass comes last and may have any order.
        seen, later = set(), set[int]()
        for sample in itertools.starmap(parse, enumerate(samples)):
            seen.add(_digest(sample))
            yield sample
        again = itertools.islice(itertools.chain(*[samples] * _READS), _READS)
        # A stream that has ended may raise anything.
        with _keeping_generators(), contextlib.suppress(Exception):
            later.update(_digest(parse(0, given)) for given in again)
        if later - seen:
            raise LoaderError(_CHANGES)
    elif hasattr(samples, "__getitem__") and hasattr(samples, "__len__"):
        probes = np.linspace(0, len(samples) - 1, min(len(samples), _READS // 2), dtype=int)
        with _keeping_generators():
            for index in probes.tolist():
                reads = range(1 + _READS // len(probes))
                if len({_digest(parse(index, samples[index])) for _ in reads}) > 1:
                    raise LoaderError(_CHANGES)
        yield from (parse(index, samples[index]) for index in range(len(samples)))
    else:
        raise LoaderError("build_store needs an iterable or a torch Dataset of samples.")


def _digest(sample: ParsedSample) -> int:
    return hash(frozenset((key, _content(value)) for key, value in sample.fields.items()))


def _content(value: Any) -> object:
    """Return a hashable form of a text, a file, an array, an image or a list of boxes."""
    if hasattr(value, "tobytes"):
        return value.size, value.tobytes()
    return repr(value) if isinstance(value, list | dict) else value


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
