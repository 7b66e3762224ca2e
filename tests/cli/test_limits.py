"""A command that is interrupted, or meets a limit of the job, says so and blames nothing else."""

import functools
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support import data, servers
from tests.support.servers import COMMAND, until

MIB = 1 << 20
NO_BLAME = ("Traceback", "Replace it", "damaged", "disk has", "--bind")


def under(limit, value):
    return {"preexec_fn": functools.partial(resource.setrlimit, limit, (value, value))}


def without_privilege(*words):
    """root ignores `ulimit -u` and a file's mode, unless it gives up that right."""
    if os.geteuid():
        return list(map(str, words))
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv, or another user than root")
    return ["setpriv", "--ruid=61234", "--bounding-set=-all", *map(str, words)]


def said_by(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert not [word for word in NO_BLAME if word in result.stderr], result.stderr
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    ("command", "number"), [("build", signal.SIGINT), ("check", signal.SIGTERM)]
)
def test_an_interrupted_command_exits_with_128_and_the_signal(tmp_path, command, number):
    data.save(tmp_path / "0.png", data.picture(0, 1500, 1500), compress_level=0)
    for at in range(1, 400):
        os.link(tmp_path / "0.png", tmp_path / f"{at}.png")
    file = data.listing(tmp_path, [f"{at}.png 0" for at in range(400)])
    words = [*COMMAND, command, "--list", file, "--workers=1"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: len(servers.processes_of(os.environ["XDG_RUNTIME_DIR"])) > 1, "a worker")
        process.send_signal(number)
        assert process.communicate(timeout=30)[1].endswith("Stopped.\n")
    assert process.returncode == 128 + number


def test_an_image_that_does_not_fit_in_memory_is_not_called_damaged(tmp_path):
    file = data.photos(tmp_path, 2)
    data.save(tmp_path / "images/1.jpg", np.zeros((13000, 13000), np.uint8))
    command = [*COMMAND, "build", "--list", file, "--store", tmp_path / "store", "--max-side=0"]
    status, said = said_by(command, **under(resource.RLIMIT_AS, 700 * MIB))
    assert status == 1 and "Out of memory: `ulimit -v` is 716800" in said
    assert not (tmp_path / "store/manifest.json").exists()


@pytest.mark.parametrize(
    ("command", "limit", "value", "words"),
    [
        ("build", resource.RLIMIT_AS, 150 * MIB, "`ulimit -v` is 153600"),
        ("serve", resource.RLIMIT_AS, 450 * MIB, "`ulimit -v` is 460800"),
        ("build", resource.RLIMIT_NOFILE, 9, "`ulimit -n` is 9"),
        ("serve", resource.RLIMIT_NOFILE, 20, "`ulimit -n` is 20"),
        ("build", resource.RLIMIT_NPROC, 1, "`ulimit -u` is 1"),
        ("serve", resource.RLIMIT_NPROC, 2, "`ulimit -u` is 2"),
    ],
)
def test_a_low_ulimit_is_named(tmp_path, photos, command, limit, value, words):
    source = ["--store", photos] if command == "serve" else ["--list", data.photos(tmp_path, 2)]
    line = [*COMMAND, command, *source]
    line = without_privilege(*line) if limit == resource.RLIMIT_NPROC else line
    status, said = said_by(line, **under(limit, value))
    assert status == 1 and words in said, said


def test_a_read_only_store_is_used_while_it_is_fresh(tmp_path):
    file, store = data.photos(tmp_path, 3), tmp_path / "store"
    data.build(file, store).close()
    build = without_privilege(*COMMAND, "build", "--list", file, "--store", store)
    from_python = "import sys, loader_server; loader_server.build_store([], sys.argv[1])"
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    try:
        assert said_by(build)[0] == 0
        file.write_text("images/0.jpg 1\n")
        status, said = said_by(build)
        assert status == 2 and "is read-only, and is not up to date" in said
        words = without_privilege(sys.executable, "-c", from_python, store)
        assert "is read-only" in subprocess.run(words, capture_output=True, text=True).stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", store], check=True)
