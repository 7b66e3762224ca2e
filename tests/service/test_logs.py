import os

import pytest

from loader_client import LoaderError, ZmqDataset
from loader_client.protocol import paths
from loader_server.service import logs
from tests.support.servers import until

ONE = ["--workers=1"]


@pytest.mark.filterwarnings("ignore:The Python step loud")
def test_a_log_keeps_the_newest_output_within_its_limit(photos):
    folder = paths.runtime_folder()

    def loud(image):
        print("x" * logs.BYTES, flush=True)
        os.write(2, b"y" * logs.BYTES + b"the newest")
        (log,) = folder.glob("*.log")
        assert log.stat().st_size <= logs.BYTES
        return image.resize((8, 8))

    with ZmqDataset(photos, loud, server_args=ONE) as ds:
        assert len(list(ds)) == 1
        (log,) = folder.glob("*.log")
        until(lambda: log.read_bytes().endswith(b"y" * 4000 + b"the newest"), "the last output")


def test_a_failed_start_quotes_its_own_last_words_and_deletes_old_logs(photos, tmp_path):
    folder, plugin, reason = paths.runtime_folder(), tmp_path / "plugin.py", tmp_path / "reason"
    for age in range(40):
        (folder / f"{age}.log").touch()
        os.utime(folder / f"{age}.log", (1000 - age,) * 2)
    plugin.write_text(f"import os\nos.write(2, open({str(reason)!r}, 'rb').read())\nos._exit(9)")
    for text, wanted in (("x\n" * logs.BYTES + "first", "x\nfirst"), ("second", "^second")):
        reason.write_text(text)
        with pytest.raises(LoaderError, match=wanted):
            ZmqDataset(photos, server_args=[*ONE, "--plugin", str(plugin)])
    kept = {each.stem for each in folder.glob("*.log")}
    assert len(kept) == logs.KEPT_LOGS and "0" in kept and "39" not in kept
