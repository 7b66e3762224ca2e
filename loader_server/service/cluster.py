"""Join a Ray cluster, or start one that keeps to this machine."""

import contextlib
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from loader_client.protocol import paths
from loader_client.protocol.errors import printable
from loader_server.messages import Failure, lacking_extra

_NAMESPACE = "loader-server"


def load_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise lacking_extra("This", "ray") from None
    return ray


def _share_token(home: Path) -> None:
    """Give the head the token that the user's other programs look for, made as Ray would."""
    token = Path.home() / ".ray" / "auth_token"
    with contextlib.suppress(OSError):
        token.parent.mkdir(mode=0o700, exist_ok=True)
        with open(token, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(secrets.token_hex(32))
    with contextlib.suppress(OSError):
        (home / ".ray").mkdir(mode=0o700)
        shutil.copy(token, home / ".ray")


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Make a Ray that is imported and started in this block keep to this machine.

    Its head asks the cloud's metadata addresses where it runs, even with usage reports off,
    unless it finds a cluster file in its home folder. So it gets a home that holds one.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        _share_token(Path(home))
        settings = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback.
            "RAY_AUTH_MODE": "token",  # Or any user of the machine could run code in it.
            "RAY_USAGE_STATS_ENABLED": "0",
            "XDG_CACHE_HOME": str(paths.cache_home().parent),
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": home,
        }
        before = dict(os.environ)
        os.environ.update(settings)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextlib.contextmanager
def joined(address: str) -> Iterator[ModuleType]:
    with private_ray() if address == "local" else contextlib.nullcontext():
        ray = load_ray()
        local = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(
                address, namespace=_NAMESPACE, logging_level="ERROR", log_to_driver=False, **local
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Failure(
                f"Ray at {printable(address)} cannot be joined: {printable(error)}"
            ) from None
        try:
            yield ray
        finally:
            ray.shutdown()
