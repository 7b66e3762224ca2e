"""`--ray`: actors that each keep a copy of a store on their node, and a plain server over it."""

import contextlib
import dataclasses
import os
import re
import select
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from loader_client.protocol.errors import LoaderError
from loader_server import plugins
from loader_server.messages import Failure, say
from loader_server.service import logs, registry
from loader_server.service.cluster import joined, load_ray
from loader_server.service.options import Launch, ServeOptions
from loader_server.store import cache, publishing, versions
from loader_server.store.options import Options
from loader_server.store.reader import Store

_POLL_SECONDS = 0.25
_PATIENCE = 60.0


@dataclass(frozen=True)
class Shipment:
    """A server's options, and the files that they name: its plugins and its mirror pairs."""

    options: ServeOptions
    plugins: list[tuple[str, bytes]]
    pairs: bytes | None


class Replica:
    """The actor. Ray restarts it empty, and its `Keeper` then sets it up again."""

    def __init__(self, fingerprint: str) -> None:
        self._folder = cache.home() / f"replica-{fingerprint}"
        self._host = load_ray().util.get_node_ip_address()
        self._copy: publishing.Copy | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._address = ""

    def needs_store(self, manifest: bytes) -> bool:
        """Return whether to `write` the store. Replicas on one node take turns, and share it."""
        if self._copy is None:
            self._copy = publishing.Copy(self._folder, manifest)
            if not self._copy.is_needed():
                self._copy.close()
                self._copy = None
        return self._copy is not None

    def write(self, piece: publishing.Piece | None) -> None:
        """Write a piece of the store. None follows the last one."""
        if self._copy is None:
            raise ConnectionError("the replica was restarted during the copy")
        if piece is not None:
            return self._copy.write(piece)
        self._copy.commit()
        self._copy.close()
        self._copy = None

    def _save(self, name: str, data: bytes) -> str:
        folder = self._folder / versions.CARRIED_FILES / registry.name_for(data.hex())
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / Path(name).name
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(data)
        draft.replace(path)
        return str(path)

    def start(self, shipment: Shipment) -> None:
        data = shipment.options.data.once_built(str(self._folder))
        if shipment.pairs is not None:
            scheme = self._save("pairs.txt", shipment.pairs)
            data = dataclasses.replace(data, options=Options(landmark_scheme=scheme))
        host = f"[{self._host}]" if ":" in self._host else self._host
        name = f"replica-{os.getpid()}"
        options = dataclasses.replace(
            shipment.options,
            data=data,
            plugins=tuple(self._save(*plugin) for plugin in shipment.plugins),
            binds=(*(shipment.options.binds or [f"tcp://{host}:*"]), registry.address_of(name)),
        )
        self._log, self._address = logs.Log(registry.file_of(name, "log")), ""
        self._process = Launch(options, os.getcwd(), parent=os.getpid()).start(self._log)

    def address(self) -> str | None:
        """Return where the server listens, "" while it starts, or None if it must be started."""
        if self._process is None or self._process.stdout is None:
            return None
        if (status := self._process.poll()) is not None:
            if status > 0:
                raise LoaderError(self._log.last_words())
            return None
        if not self._address and select.select([self._process.stdout], [], [], 0)[0]:
            line = self._process.stdout.readline().decode().strip().removeprefix("ready ")
            self._address = line.replace("//0.0.0.0:", f"//{self._host}:")
        return self._address


class Keeper(threading.Thread):
    """A thread that owns one replica, and sets it up whenever it is found without a server."""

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
                    if self._call("needs_store", self._store.manifest):
                        for piece in publishing.pieces(self._store):
                            self._call("write", piece)
                        self._call("write", None)
                    self._call("start", self._shipment)
            except (ConnectionError, errors.ActorUnavailableError):
                self.is_serving = False
            except errors.RayError as error:
                self.is_serving = False
                lost = isinstance(error, errors.RayActorError) and not error.actor_init_failed
                if not lost:
                    self.error = str(getattr(error, "cause", None) or error)
                    return


def serve(address: str, count: int, options: ServeOptions, get_store: Callable[[], Store]) -> None:
    """Join Ray, get the store, and keep `count` replicas serving it until a signal comes."""
    if options.metrics or any(not bind.startswith("tcp://") for bind in options.binds):
        raise LoaderError("With --ray, leave out --metrics, and give --bind only tcp:// addresses.")
    data, scheme = options.data, options.data.scheme_override
    files = [(f"{found.module}.py", found.source) for found in plugins.find_all(options.plugins)]
    pairs = Path(scheme).read_bytes() if scheme and os.path.isabs(scheme) else None
    shipment = Shipment(options, files, pairs)
    with joined(address) as ray, contextlib.ExitStack() as stack:
        store = stack.enter_context(get_store())
        name = _name_of(store.fingerprint, shipment)
        if any(actor.startswith(f"{name}/") for actor in ray.util.list_named_actors()):
            raise LoaderError(f"ray:{name} is being served already. Use it, or stop it first.")
        gcs = ray.get_runtime_context().gcs_address
        with contextlib.suppress(registry.Taken):
            file = stack.enter_context(registry.hold(registry.name_for("ray", name, gcs)))
            needs_token = address == "local"
            entry = registry.OnRay(gcs, needs_token, path=data.path, addresses=(f"ray:{name}",))
            registry.publish(file, entry)
        keepers = []
        for number in range(count):
            keepers.append(Keeper(f"{name}/{number}", store, data.workers or 1, shipment))
            keepers[-1].start()
            stack.callback(keepers[-1].join)
        for keeper in keepers:
            stack.callback(keeper.stopping.set)
        with contextlib.suppress(KeyboardInterrupt):  # That is how serving ends.
            _watch(name, store, keepers)


def _name_of(fingerprint: str, shipment: Shipment) -> str:
    """Return the name to serve under. Scripts hold it, so it depends only on what is served."""
    data = shipment.options.data
    files = [("--plugin", name, source) for name, source in shipment.plugins]
    if shipment.pairs is not None:
        files.append(("--landmark-scheme", "pairs.txt", shipment.pairs))
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(data.path).stem)
    return f"{stem}-{registry.name_for(fingerprint, str(files), data.options.landmark_scheme)[:8]}"


def _watch(name: str, store: Store, keepers: list[Keeper]) -> None:
    is_ready, reported = False, set[Keeper]()
    deadline = time.monotonic() + _PATIENCE
    while True:
        time.sleep(0.1)
        store.renew()
        failed = [keeper for keeper in keepers if keeper.error]
        if failed and (not is_ready or len(failed) == len(keepers)):
            raise Failure(f"A replica cannot serve: {failed[0].error}")
        for keeper in set(failed) - reported:
            reported.add(keeper)
            say(f"A replica has given up: {keeper.error}")
        serving, is_late = sum(keeper.is_serving for keeper in keepers), time.monotonic() > deadline
        if not is_ready and is_late:
            deadline += _PATIENCE
            say(f"{serving} of {len(keepers)} replicas serve. The others copy, or wait for CPUs.")
        if not is_ready and (serving == len(keepers) or serving and is_late):
            is_ready = True
            print(f"ready ray:{name}", flush=True)


def follow(source: str) -> Iterator[list[str]]:
    """Yield the addresses of the replicas of "ray:NAME" whenever they change."""
    on_ray = [entry for entry in registry.running() if isinstance(entry, registry.OnRay)]
    near = [entry.cluster for entry in on_ray if source in entry.addresses]
    address = os.environ.get("RAY_ADDRESS") or (near[0] if near else "auto")
    if address.startswith("127."):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if any(entry.needs_token and entry.cluster == address for entry in on_ray):
        os.environ["RAY_AUTH_MODE"] = "token"
    asked: dict[str, object] = {}
    found: dict[str, str] = {}
    with joined(address) as ray:
        while True:
            before, prefix = dict(found), f"{source.removeprefix('ray:')}/"
            actors = [actor for actor in ray.util.list_named_actors() if actor.startswith(prefix)]
            for actor in actors:
                try:
                    if actor not in asked:
                        asked[actor] = ray.get_actor(actor).address.remote()
                    if ray.wait([asked[actor]], timeout=0.02)[0]:
                        found[actor] = ray.get(asked.pop(actor)) or ""
                except (ray.exceptions.RayError, ValueError):
                    found[actor] = ""
            found = {actor: found[actor] for actor in actors if found.get(actor)}
            if found != before:
                yield sorted(found.values())
            time.sleep(_POLL_SECONDS)
