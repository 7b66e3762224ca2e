"""A step that returns huge samples is refused by their shapes, before they are copied."""

import resource

import numpy as np
import pytest
import torch

from loader_client import LoaderError, ZmqDataset, ops
from loader_server import op
from loader_server.cli.status import ask
from tests.support import servers


def of_side(side):
    return lambda image: np.broadcast_to(np.uint8(0), (3, side, side))


@op
def of_label(sample, rng):
    return sample | {"extra": np.broadcast_to(np.float32(0), (20_000, 20_000))}


REFUSALS = [
    ([of_side(12_000)], "the steps give 1.61 GiB, so a batch of 4 would take 6.44 GiB"),
    ([of_side(30_000), ops.Normalize(0.5, 0.5)], "2,700,000,000 values, past the limit"),
    ([of_label], "the steps give 1.49 GiB"),
]


def test_huge_samples_are_refused_under_a_cap_on_memory(photos):
    options = {"batch_size": 4, "dtype": torch.float32, "server_args": ["--workers=1"]}
    with ZmqDataset(photos, [ops.Resize((8, 8))], **options):
        (server,) = servers.started_by_clients()
        (worker,) = ask(server.address).workers
        resource.prlimit(worker.pid, resource.RLIMIT_DATA, (1 << 30,) * 2)  # Its forks inherit it.
        for steps, words in REFUSALS:
            refusal = pytest.raises(LoaderError, match=f"0.jpg.*{words}")
            with refusal, ZmqDataset(photos, steps, **options) as ds:
                next(iter(ds))
        assert ask(server.address).workers[0].pid == worker.pid
