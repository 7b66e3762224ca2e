"""Release 1's client, from the history, works with today's server."""

import os
import subprocess
from pathlib import Path

import pytest

from loader_client import ZmqDataset, ops
from tests.support import servers

RELEASE = "c16d0f0"
TRAINER = """
import sys, loader_client
from loader_client import ZmqDataset, ops
assert loader_client.__file__.startswith(sys.argv[2])
chain = [ops.RandomResizedCrop(32), ops.Normalize(0.5, 0.2)]
with ZmqDataset(sys.argv[1], chain, batch_size=3, shuffle=True) as ds:
    for batch in [*ds, *ds]:
        print(*(batch[key].numpy().tobytes().hex() for key in ("image", "label", "index")))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[1]
    archive = subprocess.run(["git", "-C", root, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("the checkout has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def test_its_client_gets_todays_batches(release, address):
    own = os.environ | {"PYTHONPATH": f"{release}:{release / 'client'}"}
    chain = [ops.RandomResizedCrop(32), ops.Normalize(0.5, 0.2)]
    with (
        servers.python(TRAINER, address, release, cwd=release, env=own) as trainer,
        ZmqDataset(address, chain, batch_size=3, shuffle=True) as ds,
    ):
        keys = ("image", "label", "index")
        wanted = [batch[key].numpy().tobytes().hex() for batch in [*ds, *ds] for key in keys]
        assert trainer.communicate()[0].split() == wanted
