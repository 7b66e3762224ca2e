import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from loader_client import ZmqDataset, ops
from loader_server import build_store
from tests.gpu import checks, dropin_checks
from tests.gpu.simulated import Gpus
from tests.support import data, painted, servers
from tests.support.rewriting import captions, new_arrays, rewriting, with_new_fields

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def addresses(photos, tmp_path_factory):
    with servers.local_and_remote(photos, tmp_path_factory.mktemp("s")) as both:
        yield both


@pytest.mark.parametrize("check", checks.CHECKS, ids=lambda check: check.__name__)
def test_on_a_simulated_gpu(addresses, check):
    outcome = checks.run(check, *addresses, within=Gpus)
    assert outcome == "passed", outcome


def test_text_stays_on_the_host_and_any_array_goes_to_a_simulated_gpu(addresses):
    def check(real):
        with (
            rewriting(real, servers.free_address(), with_new_fields) as address,
            ZmqDataset(address, checks.CHAIN, device="cuda") as ds,
        ):
            (batch,) = ds
            assert batch.pop("caption") == captions(40)
            assert all(tensor.is_cuda for tensor in batch.values())
            assert torch.equal(batch["second"].cpu(), batch["image"].cpu())
            for key, wanted in new_arrays(40).items():
                assert batch[key].cpu().tolist() == wanted.tolist()

    outcome = checks.run(check, addresses[1], within=Gpus)
    assert outcome == "passed", outcome


def test_boxes_go_to_a_simulated_gpu_also_where_a_batch_has_none(tmp_path, serve):
    def check(address):
        with ZmqDataset(address, [ops.PadToBatch()], batch_size=1, device="cuda") as ds:
            batches = list(ds)
        assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
        wanted = [[sample["boxes"]] for sample in painted.samples(3)]
        assert [batch["boxes"].cpu().tolist() for batch in batches] == wanted

    server = serve("--store", painted.store(tmp_path / "store", 3), "--workers=1")
    outcome = checks.run(check, server.address, within=Gpus)
    assert outcome == "passed", outcome


def test_a_mask_goes_to_a_simulated_gpu_as_bytes_after_a_python_step_too(tmp_path):
    mask = np.random.default_rng(0).integers(256, size=(64, 64))
    store = build_store([{"image": data.picture(0, 64, 64), "mask": mask}], tmp_path, workers=1)

    def check():
        step = ops.Python(lambda image: image, moves_pixels=False)
        with Gpus() as gpus, ZmqDataset(store, step, fields=["mask"], device="cuda") as ds:
            ((masks,),) = ds
            assert masks.dtype == torch.int64 and masks.cpu().tolist() == [mask.tolist()]
            assert mask.size <= gpus.uploaded_bytes < 3 * mask.size

    outcome = checks.run(check)
    assert outcome == "passed", outcome


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize(
    "check", checks.CHECKS + dropin_checks.CHECKS, ids=lambda check: check.__name__
)
def test_on_a_real_gpu(addresses, check):
    arguments = addresses if check in checks.CHECKS else ()
    code = (
        f"from tests.gpu.checks import run; from {check.__module__} import {check.__name__}; "
        f"print(run({check.__name__}, *{arguments}))"
    )
    outcome = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip()
    if outcome.startswith("not run"):
        pytest.skip(outcome)
    assert outcome == "passed", outcome


def test_gpu_check_fails_where_there_is_no_gpu():
    result = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", "ARGS="],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode and "torch finds no GPU" in result.stderr
