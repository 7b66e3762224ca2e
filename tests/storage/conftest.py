import os

import pytest

from tests.support import web
from tests.support.data import without_workers  # noqa: F401


@pytest.fixture(scope="session")
def _event_loop():
    """fsspec's loop has sockets for good, which no test should be blamed for."""
    import fsspec.asyn

    fsspec.asyn.get_loop()


@pytest.fixture
def site(_event_loop, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", os.devnull)
    with web.showing(tmp_path / "site") as own:
        yield own
