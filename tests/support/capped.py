"""Run a process under caps that tell a quick refusal from one that takes gigabytes or minutes."""

import functools
import resource
import subprocess

from tests.support.servers import COMMAND


def run(*words, memory=768 << 20, seconds=60):
    """Return its exit status and all that it printed. Each of its children gets the same memory."""
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (memory, memory))
    ended = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=seconds, preexec_fn=cap
    )
    return ended.returncode, ended.stdout + ended.stderr


def build(source, *flags, **caps):
    """As `run`, for a build, which must not end in a traceback."""
    status, said = run(*COMMAND, "build", "--list", source, "--workers=1", *flags, **caps)
    assert "Traceback" not in said, said
    return status, said
