import os

import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_client.protocol import paths
from loader_server.service import logs
from tests.support.servers import until

ONE = ["--workers=1"]


PLUGIN = """
import os, loader_server
from loader_client.protocol import paths
from loader_server.service import logs

@loader_server.op
def loud(sample, rng):
    print("x" * logs.BYTES, flush=True)
    os.write(2, b"y" * logs.BYTES + b"the newest")
    (log,) = paths.runtime_folder().glob("*.log")
    assert log.stat().st_size <= logs.BYTES
    return sample
"""


def test_a_log_keeps_the_newest_output_within_its_limit(photos, tmp_path):
    (tmp_path / "noisy.py").write_text(PLUGIN)
    chain, flags = (
        [ops.CenterCrop(8), ops.Custom("loud")],
        [*ONE, "--plugin", tmp_path / "noisy.py"],
    )
    with ZmqDataset(photos, chain, sampler=range(4), server_args=flags) as ds:
        assert len(list(ds)) == 1
        (log,) = paths.runtime_folder().glob("*.log")
        until(lambda: log.read_bytes().endswith(b"y" * 4000 + b"the newest"), "the last output")


def test_a_failed_start_quotes_its_own_last_words_and_deletes_old_logs(photos, tmp_path):
    folder, plugin, reason = paths.runtime_folder(), tmp_path / "plugin.py", tmp_path / "reason"
    for age in range(40):
        (folder / f"{age}.log").touch()
        os.utime(folder / f"{age}.log", (1000 - age,) * 2)
    code = f"os.write(2, open({str(reason)!r}, 'rb').read())\nos.kill(os.getppid(), signal.SIGUSR1)"
    plugin.write_text(f"import os, signal\n{code}\nsignal.pause()")
    for text, wanted in (("x\n" * logs.BYTES + "first", "x\nfirst"), ("second", "^second")):
        reason.write_text(text)
        with pytest.raises(LoaderError, match=wanted):
            ZmqDataset(photos, server_args=[*ONE, "--plugin", str(plugin)])
    kept = {each.stem for each in folder.glob("*.log")}
    assert len(kept) == logs.KEPT_LOGS and "0" in kept and "39" not in kept
