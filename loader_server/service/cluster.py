"""Join a Ray cluster or start one, and build a store's parts there, to the same bytes as here."""

import contextlib
import io
import os
import secrets
import shutil
import signal
import site
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from msgspec.structs import replace

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.shortages import Resource, Shortage
from loader_client.protocol.urls import scheme_of
from loader_server.messages import Failure, lacking_extra, say
from loader_server.sources.files import Files
from loader_server.storage import objects
from loader_server.store import pool, reuse
from loader_server.store.encode import Encoder
from loader_server.store.parts import Part, PartOrder
from loader_server.store.shards import Shard

_NAMESPACE = "loader-server"
# A larger file of this machine is built here, as its bytes would crowd Ray's memory.
_LARGEST_CARRIED = 1 << 30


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
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            ray.init(
                address, namespace=_NAMESPACE, logging_level="ERROR", log_to_driver=False, **local
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Failure(
                f"Ray at {printable(address)} cannot be joined: {printable(error)}"
            ) from None
        try:
            for number, handler in handlers.items():  # Ray has set its own.
                signal.signal(number, handler)
            yield ray
        finally:
            ray.shutdown()


def _build(order: PartOrder) -> Iterator[tuple[Shard, bytes] | Part | str]:
    """Yield each of the part's shards with its bytes and then the part, or an error's text."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            part = pool.make_part(order, Path(folder), np.zeros(1, np.int64), lambda count: None)
        except LoaderError as error:
            yield str(error)
            return
        for shard in part.shards:
            yield shard, Path(folder, shard.file_name).read_bytes()
    yield part


def _carried(order: PartOrder, stage: Path) -> PartOrder | None:
    """Return the order with this machine's files in it, so that the nodes need no shared disk.

    Return None for a part that is better made here: one that is huge, or that can reuse pixels.
    """
    if not (source := order.source):
        references = (reference for task in order.tasks for reference in task.references)
        files = Files({reference: order.files.fetch(reference) for reference in references})
        encoder, donors = Encoder(order.plan.schema, order.plan.settings), reuse.Donors(stage)
        if donors and any(map(donors.having, encoder.keys_of(order.tasks, files))):
            return None
        return replace(order, files=files)
    path, seen = source.shard.path, source.shard.seen
    if scheme_of(path):
        return order
    if seen.size > _LARGEST_CARRIED:
        return None
    with io.BufferedReader(objects.Blocks(path, seen)) as file:
        content = file.read()
    objects.check_unchanged(path, seen)
    return replace(order, source=replace(source, known=[(0, content)], is_carried=True))


def build_on_ray(
    orders: Iterable[PartOrder], folder: Path, report: Callable[[int], None]
) -> Generator[PartOrder, None, None]:
    ray = load_ray()
    build = ray.remote(max_retries=2)(_build)
    most, done = max(int(ray.cluster_resources().get("CPU", 1)), 1) + 1, 0
    running: deque[tuple[PartOrder, Any]] = deque()
    untaken = iter(orders)
    while True:
        while len(running) < most and (order := next(untaken, None)):
            carried = _carried(order, folder)
            running.append((order, carried and build.remote(carried)))
        if not running:
            return
        order, results = running.popleft()
        if not results or not _receive(order, results, folder):
            if results or order.source:
                say(f"{printable(order.name_of(0))} is built on this machine, as Ray failed at it.")
            with pool.local_builder(1) as builder:
                list(builder([order], folder, lambda count: report(0)))
        done += order.size
        report(done)
        yield order


def _receive(order: PartOrder, results: Any, folder: Path) -> bool:
    """Write what Ray has built of a part. Return False if only this machine can build it.

    Ray does not say which sample ended a worker, and a node may lack a file that a shard names,
    or have another in its place.
    """
    ray = load_ray()
    try:
        while True:
            while not ray.wait([results], timeout=60)[0]:
                say("Waiting for Ray to run the build's tasks. Has it free CPUs?")
            if not isinstance(result := ray.get(next(results)), tuple):
                break
            shard, content = result
            (folder / shard.file_name).write_bytes(content)
    except ray.exceptions.WorkerCrashedError:
        return False
    except ray.exceptions.RayError as error:
        if isinstance(error, ray.exceptions.OutOfMemoryError | MemoryError):
            raise Shortage(Resource.MEMORY, "A build task failed on Ray.") from None
        raise Failure(
            f"A build task failed on Ray. Is loader-server installed on every node?\n{error}"
        ) from None
    if is_built := isinstance(result, Part) and reuse.is_current(result, folder):
        reuse.put_note(folder, order.key, result)
    return is_built
