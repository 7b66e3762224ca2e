"""A real disk that is easy to fill."""

import contextlib
import subprocess

import pytest


@contextlib.contextmanager
def mounted(folder):
    """Mount 8 MiB at this new folder, or skip the test."""
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]).returncode:
        pytest.skip("this user cannot mount a disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
