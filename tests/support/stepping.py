"""Chains with Python steps: rendered in this process, or by one server for a whole test file."""

import contextlib
import tempfile

import cloudpickle
import numpy as np
import pytest

from loader_client import ZmqDataset
from loader_client.ops.contract import from_plain, to_plain
from loader_client.protocol import steps
from loader_client.recipes import depths, shipping
from loader_client.recipes.convert import as_ops
from loader_server.pipeline.pixels import BlobReader
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps.renderer import SteppedRenderer
from loader_server.store.folder import open_store
from tests.support import richer, servers


def built(samples, folder, **options):
    """As `build_store`, with no worker process."""
    return richer.store(folder, samples, **options)


def render(store, transform, indices=None, positions=None, **spec):
    """As `data.render`. The callables go through their file, and the ops through the wire."""
    chain = as_ops(transform)
    content, spec = shipping.packed(chain), {"keeps_type": "dtype" not in spec} | spec
    # A worker's fork has seen none of these classes. Here, loading would overwrite their methods.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    with open_store(store) as opened, shipping.hold(content):
        depths.check(chain, opened.schema, spec.get("fields"))
        indices = np.array(range(len(opened)) if indices is None else indices)
        positions = np.arange(len(indices)) if positions is None else np.array(positions)
        renderer = SteppedRenderer(
            BlobReader(opened),
            opened.description.mirror,
            Spec(from_plain(to_plain(chain)), len(indices), **spec),
            steps.digest_of(content),
        )
        batch = renderer.render(0, 0, positions, indices, np.empty(0), np.zeros(1, np.int64))
    result = batch.texts | {"notices": batch.notices, "as_written": sorted(batch.as_written)}
    for array in batch.arrays:
        if array.view < 0:
            result[array.key] = array.values(batch.out)
        else:
            result.setdefault(array.key, []).append(array.values(batch.out))
    return result


def in_python(transform):
    """The names of the steps that are not native."""
    return [step.name for step in as_ops(transform).steps if not step.is_native]


class KeptServers:
    """Servers that datasets start, and that outlast a test: their workers import torch once."""

    def __init__(self, stack):
        self._stack = stack
        self._home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ls-", dir="/tmp"))
        stack.callback(self._stop)

    @contextlib.contextmanager
    def in_use(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_RUNTIME_DIR", self._home)
            patch.setenv("XDG_CACHE_HOME", f"{self._home}/cache")
            yield

    def keep(self, source, **options):
        with self.in_use():
            self._stack.enter_context(ZmqDataset(source, batch_size=1, **options))

    def _stop(self):
        with self.in_use():
            servers.stop_started_by_clients()
        servers.until(lambda: not servers.processes_of(self._home), "the servers to end")
