"""A command forks its workers only where that is safe, and however it was launched."""

import os
import signal

import pytest

from tests.support import data, servers

IS_SAFE = """
import os
from loader_server import processes
processes.allow_forks()
before = processes.is_safe_to_fork()
{}
print(before, processes.is_safe_to_fork())
"""
WITHOUT_PROC = "listdir = os.listdir; os.listdir = lambda path: listdir('/missing' + path)"
# An FTP or SFTP file system is cached with its connection, and has no thread.
WITH_A_FILE_SYSTEM = "import fsspec"


@pytest.mark.parametrize("change", [WITHOUT_PROC, WITH_A_FILE_SYSTEM], ids=["proc", "fsspec"])
def test_workers_start_afresh_where_a_fork_is_in_doubt(change):
    assert servers.python(IS_SAFE.format(change)).communicate()[0] == "True False\n"


def test_ctrl_c_during_a_fork_is_not_lost():
    code = """
import os, signal
from loader_server import processes
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    processes.fork(lambda: None)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert servers.python(code).communicate()[0] == "interrupted\n"


def test_a_build_needs_neither_stdout_nor_a_launcher_that_heeds_sigchld(tmp_path):
    def as_a_daemon():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.close(1)

    flags = "--list", data.photos(tmp_path, 2), "--store", tmp_path / "store", "--workers=1"
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = servers.run("build", *flags, preexec_fn=as_a_daemon, env=settings)
    assert result.returncode == 0 and "2 samples" in result.stderr, result.stderr
