"""A step that returns huge samples is refused by their shapes, before they are copied."""

import sys

from tests.support import capped

SCRIPT = """
import sys, numpy as np, torch
from loader_client import LoaderError, ZmqDataset, ops
from loader_server import op

def of_side(side):
    return lambda image: np.broadcast_to(np.uint8(0), (3, side, side))

@op
def of_label(sample, rng):
    return sample | {"extra": np.broadcast_to(np.float32(0), (20_000, 20_000))}

options = dict(batch_size=4, dtype=torch.float32, server_args=["--workers=1"])
with ZmqDataset(sys.argv[1], [ops.Resize((8, 8))], **options):
    for steps in [of_side(12_000)], [of_side(30_000), ops.Normalize([0.5], [0.5])], [of_label]:
        try:
            with ZmqDataset(sys.argv[1], steps, **options) as ds:
                next(iter(ds))
        except LoaderError as error:
            print(error)
"""


def test_huge_samples_are_refused_under_a_cap_on_memory(photos):
    status, said = capped.run(sys.executable, "-c", SCRIPT, photos, memory=1500 << 20, seconds=120)
    assert status == 0, said
    assert "0.jpg: the steps give 1.61 GiB, so a batch of 4 would take 6.44 GiB" in said
    assert "0.jpg, gives an image of 2,700,000,000 values, past the limit" in said
    assert "0.jpg: the steps give 1.49 GiB" in said
