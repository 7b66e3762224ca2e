"""Ray: join a cluster or start one, and keep replicas of a server alive on it."""

import contextlib
import os
import secrets
import shutil
import site
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from loader_client.protocol import paths
from loader_client.protocol.errors import printable
from loader_server.messages import Failure, lacking_extra
from loader_server.service.replica import NAMESPACE, Replica, Shipment
from loader_server.store import copying
from loader_server.store.reader import Store

_POLL_SECONDS = 0.25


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
    """Settings under which a Ray that starts now keeps to this machine. Enter before importing it.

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
            for name in settings:
                del os.environ[name]
            os.environ.update({name: before[name] for name in settings if name in before})


@contextlib.contextmanager
def joined(address: str) -> Iterator[ModuleType]:
    with private_ray() if address == "local" else contextlib.nullcontext():
        ray = load_ray()
        own = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(
                address, namespace=NAMESPACE, logging_level="ERROR", log_to_driver=False, **own
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Failure(
                f"Ray at {printable(address)} cannot be joined: {printable(error)}"
            ) from None
        try:
            yield ray
        finally:
            ray.shutdown()


class Keeper(threading.Thread):
    """Owns one replica, and sets it up whenever it is found without a server."""

    def __init__(self, name: str, store: Store, cpus: int, shipment: Shipment) -> None:
        super().__init__(daemon=True)
        self._ray, self._store, self._shipment = load_ray(), store, shipment
        actor = self._ray.remote(Replica).options(
            name=name, num_cpus=cpus, max_restarts=-1, scheduling_strategy="SPREAD"
        )
        self._replica = actor.remote(store.fingerprint)
        self.is_serving = False
        self.error: str | None = None
        self.stopping = threading.Event()

    def _call(self, method: str, *arguments: object) -> object:
        pending = getattr(self._replica, method).remote(*arguments)
        while not self._ray.wait([pending], timeout=_POLL_SECONDS)[0]:
            if self.stopping.is_set():
                raise ConnectionError("the command is ending")
        return self._ray.get(pending)

    def run(self) -> None:
        errors = self._ray.exceptions
        while not self.stopping.wait(_POLL_SECONDS):
            try:
                address = self._call("address")
                self.is_serving = bool(address)
                if address is None:
                    self._call("clear")
                    if self._call("needs_store", self._store.manifest):
                        self._copy_store()
                    self._call("start", self._shipment)
            except (ConnectionError, errors.ActorUnavailableError):
                self.is_serving = False
            except errors.RayError as error:
                self.is_serving = False
                lost = isinstance(error, errors.RayActorError) and not error.actor_init_failed
                if not lost:
                    self.error = str(getattr(error, "cause", None) or error)
                    return

    def _copy_store(self) -> None:
        for piece in copying.pieces(self._store):
            self._call("write", piece)
        self._call("keep")
