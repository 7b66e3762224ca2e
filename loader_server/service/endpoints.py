"""The sockets that a server listens on, and who may connect to them."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.utils import z85

from loader_client.protocol import keys, limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import say
from loader_server.service import registry

_SOCKET_PATH_BYTES = 103
_REFUSALS_LOGGED = 1000
# A request past the limit still arrives, to be answered with an error. Past this, it is cut off.
_FRAME_BYTES = 4 * limits.REQUEST_BYTES


def check_address(address: str) -> None:
    """Refuse what cannot be served, before any time goes into a build."""
    kind, _, rest = address.partition("://")
    if kind == "ipc" and rest and not rest.startswith("@") and "*" not in rest:
        if len(os.fsencode(rest)) > _SOCKET_PATH_BYTES:
            raise LoaderError(f"--bind {printable(address)} is too long for a socket. Shorten it.")
        return
    host, _, port = rest.rpartition(":")
    if kind != "tcp" or not host or not (port == "*" or port.isdecimal() and int(port) < 65536):
        raise LoaderError(f"--bind {printable(address)} must be ipc://PATH or tcp://HOST:PORT.")


@contextlib.contextmanager
def _private() -> Iterator[None]:
    before = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(before)


class Endpoints:
    """Owns a ROUTER for local clients, one for TCP, the lifeline listener, and their files."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], name: str, key_folder: Path | None
    ) -> None:
        self._context, self._key_folder = context, key_folder
        self._files = contextlib.ExitStack()
        self.local, self.remote = self._router(), self._router()
        self.addresses: list[str] = []
        self.gate: zmq.Socket[bytes] | None = None
        self.lifeline_path = registry.file_of(name, "life")
        self.lifelines = socket.socket(socket.AF_UNIX)
        self._take(self.lifeline_path)
        with _private():
            self.lifelines.bind(str(self.lifeline_path))
        self.lifelines.listen(limits.CLIENTS)
        self.lifelines.setblocking(False)
        if key_folder is not None:
            self._guard(key_folder)

    def _router(self) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.linger, router.router_mandatory, router.router_handover = 0, 1, 1
        router.maxmsgsize, router.backlog = _FRAME_BYTES, 2 * limits.CLIENTS
        router.sndhwm, router.rcvhwm = 4 * limits.SLOTS, 64
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        return router

    def _guard(self, folder: Path) -> None:
        self.remote.curve_publickey, self.remote.curve_secretkey = keys.read_pair(folder, "server")
        self.remote.curve_server, self.remote.zap_domain = True, b"loader-server"
        self._admitted, self._refused = keys.read_admitted(folder), set[tuple[bytes, bytes]]()
        # Without a handler here, CURVE would let in any client's key.
        self.gate = self._context.socket(zmq.REP)
        self.gate.linger = 0
        self.gate.bind("inproc://zeromq.zap.01")

    def answer_gate(self) -> None:
        assert self.gate is not None
        version, request, _, host, _, mechanism, *credentials = self.gate.recv_multipart()
        admitted = mechanism == b"CURVE" and credentials[0] in self._admitted
        self.gate.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])
        if not admitted:
            self._log_refusal(host, b"".join(credentials))

    def _log_refusal(self, host: bytes, key: bytes) -> None:
        """Once for each, since a refused client tries again and again."""
        if (host, key) not in self._refused and len(self._refused) < _REFUSALS_LOGGED:
            self._refused.add((host, key))
            say(
                f"Refused the key {z85.encode(key).decode()} from "
                f"{printable(host.decode(errors='replace'))}. To let it in, put its public half "
                f"into {printable(self._key_folder)}/clients and start the server again."
            )

    def _take(self, path: Path) -> None:
        """Make way for our socket, if what is there is the socket of a server that has died."""
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise LoaderError(
                    f"{printable(path)} exists and is no socket. Pass another --bind."
                )
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                if probe.connect_ex(str(path)) == 0:
                    raise LoaderError(f"Another program listens on {printable(path)}.")
            path.unlink()
        self._files.callback(path.unlink, missing_ok=True)

    def bind(self, address: str) -> None:
        try:
            if address.startswith("ipc://"):
                path = Path(os.path.abspath(address.removeprefix("ipc://")))
                self._files.enter_context(registry.hold(registry.name_for("address", str(path))))
                self._take(path)
                with _private():
                    self.local.bind(f"ipc://{path}")
                self.addresses.append(f"ipc://{path}")
            else:
                self.remote.ipv6 = "[" in address
                self.remote.bind(address.replace("//localhost:", "//127.0.0.1:"))
                bound = self.remote.getsockopt_string(zmq.LAST_ENDPOINT)
                self.addresses.append(bound)
        except registry.Taken:
            raise LoaderError(
                f"Another server has {printable(address)}. Stop it, or use it."
            ) from None
        except (zmq.ZMQError, OSError) as error:
            raise LoaderError(
                f"--bind {printable(address)} failed: {error.strerror}. Pass another address."
            ) from None

    def close(self) -> None:
        for each in (self.local, self.remote, self.gate, self.lifelines):
            if each is not None:
                each.close()
        self._files.close()
