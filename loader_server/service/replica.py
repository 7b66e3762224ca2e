"""A Ray actor that keeps a copy of a store on its node's disk, and a plain server over it."""

import dataclasses
import os
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from loader_client.protocol.errors import LoaderError
from loader_server.service import logs, registry
from loader_server.service.launch import Launch
from loader_server.service.options import ServeOptions
from loader_server.store import cache, layout
from loader_server.store.copying import Copy, Piece
from loader_server.store.options import Options

NAMESPACE = "loader-server"


@dataclass(frozen=True)
class Shipment:
    """A server's options, and the files that they name: its plugins and its mirror pairs."""

    options: ServeOptions
    plugins: list[tuple[str, bytes]]
    pairs: bytes | None


class Replica:
    """Ray restarts it empty. The command that made it notices, and sets it up again."""

    def __init__(self, fingerprint: str) -> None:
        self._host = ""
        self._folder = cache.home() / f"replica-{fingerprint}"
        self._copy: Copy | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._address: str | None = None

    def needs_store(self, manifest: bytes) -> bool:
        """If so, `write` it and `keep` it. Replicas on one node take turns, and share the copy."""
        if self._copy is None:
            self._copy = Copy(self._folder, manifest)
            if not self._copy.is_needed():
                self._end_copy()
        return self._copy is not None

    def _running_copy(self) -> Copy:
        if self._copy is None:
            raise ConnectionError("the replica was restarted during the copy")
        return self._copy

    def _end_copy(self) -> None:
        self._running_copy().close()
        self._copy = None

    def write(self, piece: Piece) -> None:
        self._running_copy().write(piece)

    def keep(self) -> None:
        self._running_copy().commit()
        self._end_copy()

    def _save(self, name: str, data: bytes) -> str:
        folder = self._folder / layout.CARRIED_FILES / registry.name_for(data.hex())
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / Path(name).name
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(data)
        draft.replace(path)
        return str(path)

    def start(self, shipment: Shipment) -> None:
        import ray

        data = shipment.options.data.once_built(str(self._folder))
        if shipment.pairs is not None:
            scheme = self._save("pairs.txt", shipment.pairs)
            data = dataclasses.replace(data, options=Options(landmark_scheme=scheme))
        host = ray.util.get_node_ip_address()
        binds = shipment.options.binds or (f"tcp://{f'[{host}]' if ':' in host else host}:*",)
        options = dataclasses.replace(
            shipment.options,
            data=data,
            plugins=tuple(self._save(*plugin) for plugin in shipment.plugins),
            binds=(*binds, registry.address_of(f"replica-{os.getpid()}")),
        )
        self._host = host
        self._log = logs.Log(registry.file_of(f"replica-{os.getpid()}", "log"))
        with self._log.pipe as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "loader_server.processes", str(os.getpid())]
                + Launch(options).command()[1:],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def address(self) -> str | None:
        """Where the server listens, "" while it starts, or None if there is none."""
        process = self._process
        if process is None or process.stdout is None or process.poll() is not None:
            return None
        if self._address is None and wait([process.stdout.fileno()], 0):
            line = process.stdout.readline().decode().strip().removeprefix("ready ")
            self._address = line.replace("//0.0.0.0:", f"//{self._host}:")
        return self._address or ""

    def clear(self) -> None:
        """Forget a server that has ended. Raises its reason, if it refused to start."""
        process, self._process, self._address = self._process, None, None
        if process is not None and process.stdout is not None:
            process.stdout.close()
            if process.wait() > 0:
                raise LoaderError(self._log.last_words())
