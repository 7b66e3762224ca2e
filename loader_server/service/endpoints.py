"""The sockets that a server listens on, who may connect to them, and the frames that they carry."""

import contextlib
import os
import socket
import stat
import typing
from collections.abc import Callable
from pathlib import Path

import zmq
from zmq.utils import z85

from loader_client.protocol import keys, limits, messages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Error, Malformed, Reply, Request
from loader_server.messages import say
from loader_server.service import registry
from loader_server.service.options import ServeOptions
from loader_server.service.scheduler import ClientStream, Peer
from loader_server.workers.channel import pack_with_surrogates

_REFUSALS_LOGGED = 1000
_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)
_REQUEST_TYPES = {kind.__struct_config__.tag for kind in typing.get_args(Request)}


class Endpoints:
    """A ROUTER for local clients, one for TCP, and the lifelines' listener. `stack` closes them."""

    def __init__(self, stack: contextlib.ExitStack, name: str, options: ServeOptions) -> None:
        self._files = stack.enter_context(contextlib.ExitStack())
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        stack.callback(self._context.destroy, 0)
        self.local, self.remote = self._router(), self._router()
        self.lifelines = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._bind_file(registry.file_of(name, "life"), self.lifelines.bind)
        self.lifelines.listen(limits.CLIENTS)
        self.lifelines.setblocking(False)
        self.gate = self._context.socket(zmq.REP)
        if options.keys:
            self._require_keys(Path(options.keys))
        self.addresses = list(map(self._bind, (*options.binds, registry.address_of(name))))

    def _router(self) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.linger, router.router_mandatory, router.router_handover = 0, 1, 1
        # A request somewhat past the limit still arrives, to be answered with an error.
        router.maxmsgsize, router.backlog = 4 * limits.REQUEST_BYTES, 2 * limits.CLIENTS
        router.sndhwm, router.rcvhwm = 4 * limits.SLOTS, 64
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        return router

    def _require_keys(self, folder: Path) -> None:
        self.remote.curve_publickey, self.remote.curve_secretkey = keys.read_pair(folder, "server")
        self.remote.curve_server, self.remote.zap_domain = True, b"loader-server"
        self._key_folder, self._admitted = folder, keys.read_admitted(folder)
        self._refused: set[tuple[bytes, bytes]] = set()
        # Without a handler here, CURVE would let in any client's key.
        self.gate.bind("inproc://zeromq.zap.01")

    def answer_gate(self) -> None:
        """Tell ZeroMQ whether a client's key is let in. Log a refusal once, as clients retry."""
        version, request, _, host, _, mechanism, *credentials = self.gate.recv_multipart()
        key = b"".join(credentials)
        admitted = mechanism == b"CURVE" and key in self._admitted
        self.gate.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])
        if not (admitted or (host, key) in self._refused or len(self._refused) >= _REFUSALS_LOGGED):
            self._refused.add((host, key))
            say(
                f"Refused the key {z85.encode(key).decode()} from "
                f"{printable(host.decode(errors='replace'))}. To let it in, put its public half "
                f"into {printable(self._key_folder)}/clients and start the server again."
            )

    def _bind_file(self, path: Path, bind: Callable[[str], object]) -> None:
        """Make a socket that is closed to other users. It may replace that of a dead server."""
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise LoaderError(f"{printable(path)} is no socket. Pass another --bind.")
            probe.settimeout(1)
            if probe.connect_ex(str(path)) == 0:
                raise LoaderError(f"Another program listens on {printable(path)}.")
            path.unlink()
        self._files.callback(path.unlink, missing_ok=True)
        before = os.umask(0o177)
        try:
            bind(str(path))
        finally:
            os.umask(before)

    def _bind(self, address: str) -> str:
        """Listen on an address, and return it in full."""
        try:
            if address.startswith("ipc://"):
                path = os.path.abspath(address.removeprefix("ipc://"))
                self._files.enter_context(registry.hold(registry.name_for("address", path)))
                self._bind_file(Path(path), lambda path: self.local.bind(f"ipc://{path}"))
                return f"ipc://{path}"
            self.remote.ipv6 = "[" in address
            self.remote.bind(address.replace("//localhost:", "//127.0.0.1:"))
            return self.remote.getsockopt_string(zmq.LAST_ENDPOINT)
        except registry.Taken:
            reason = f"Another server has {printable(address)}. Stop it, or use it."
        except (zmq.ZMQError, OSError) as error:
            reason = f"--bind {printable(address)} failed: {error.strerror}. Pass another address."
        raise LoaderError(reason)


def receive(router: zmq.Socket[bytes]) -> tuple[Peer, bytes, Request | Error]:
    """Return the next message's sender, its bytes, and its request or the reply that refuses it."""
    # A frame knows whether more follow. Asking the socket costs more than the rest.
    peer, first = (router, router.recv()), router.recv(copy=False)
    last = first
    while last.more:
        last = router.recv(copy=False)
    if last is not first or len(first) > limits.REQUEST_BYTES:
        return peer, b"", Error(error="A request is one frame, within the limit of 16 MiB.")
    try:
        request = messages.read_request(data := first.bytes)
    except Malformed as error:
        return peer, data, _refusal(data, str(error))
    return peer, data, request if request.version == messages.VERSION else _refusal(data, "")


def _refusal(data: bytes, reason: str) -> Error:
    """Return the error for a request. Another version or an unknown type goes before `reason`."""
    try:
        envelope = messages.read_envelope(data)
    except Malformed as error:
        return Error(error=str(error))
    if isinstance(envelope.version, int) and envelope.version != messages.VERSION:
        reason = messages.other_release(envelope.version, messages.VERSION)
    elif envelope.type not in _REQUEST_TYPES:
        reason = f"There is no request {printable(envelope.type, 40)}."
    return Error(error=reason, id=envelope.id if type(envelope.id) is int else None)


def send(peer: Peer, reply: Reply, frame: memoryview | None) -> bool:
    """Send a reply. Return False if the client has gone, or has thousands of replies unread."""
    try:
        data = messages.encode(reply)
    except UnicodeEncodeError:
        data = pack_with_surrogates(reply, "backslashreplace")
    router, identity = peer
    try:
        router.send(identity, _NOW | _MORE)
        router.send(data, _NOW if frame is None else _NOW | _MORE)
        if frame is not None:
            router.send(frame, _NOW, copy=False)
    except zmq.ZMQError:
        return False
    return True


class Lifelines:
    """A plain Unix socket to each local client.

    It carries the descriptors of the `store` and the ring, which ZeroMQ cannot. After that it is
    silent, and its end tells either side at once that the other has died, even after a long pause.
    """

    def __init__(self, listener: socket.socket, poller: zmq.Poller, store: int) -> None:
        self._listener, self._poller, self._store = listener, poller, store
        self._expected: dict[bytes, ClientStream] = {}
        self._open: dict[int, tuple[socket.socket, ClientStream | None]] = {}
        poller.register(listener.fileno(), zmq.POLLIN)

    def expect(self, stream: ClientStream) -> bytes:
        """Return the token by which the stream's client will make itself known."""
        self._expected[token := os.urandom(16)] = stream
        return token

    def attend(self, descriptor: int) -> ClientStream | None:
        """Handle a descriptor that is readable. Return the stream whose client has gone, if any."""
        if descriptor == self._listener.fileno():
            with contextlib.suppress(OSError):  # The client has gone again.
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._open[connection.fileno()] = connection, None
                self._poller.register(connection.fileno(), zmq.POLLIN)
        if descriptor not in self._open:
            return None
        connection, stream = self._open[descriptor]
        try:
            token = connection.recv(64)
            if stream is None and (stream := self._expected.pop(token, None)) and stream.ring:
                stream.lifeline, self._open[descriptor] = connection, (connection, stream)
                socket.send_fds(connection, [b"\0"], [self._store, stream.ring.file.fileno()])
                return None
        except BlockingIOError:
            return None
        except ConnectionError:
            pass
        if stream is None:
            self._remove(connection)
        return stream

    def _remove(self, connection: socket.socket) -> None:
        del self._open[connection.fileno()]
        self._poller.unregister(connection.fileno())
        connection.close()

    def release(self, stream: ClientStream) -> None:
        self._expected = {key: other for key, other in self._expected.items() if other != stream}
        if stream.lifeline is not None:
            self._remove(stream.lifeline)
