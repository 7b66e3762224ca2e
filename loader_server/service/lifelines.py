"""A plain Unix socket to each local client.

It carries the descriptors of the store and the ring, which ZeroMQ cannot. After that it is
silent, and its end tells either side at once that the other has died, however long it had paused.
"""

import contextlib
import secrets
import socket
from collections.abc import Callable

import zmq

from loader_client.protocol import limits
from loader_server.service.streams import Stream


class Lifelines:
    def __init__(
        self,
        listener: socket.socket,
        poller: zmq.Poller,
        store: int,
        ended: Callable[[Stream], None],
    ) -> None:
        self._listener, self._poller, self._store, self._ended = listener, poller, store, ended
        self._expected: dict[bytes, Stream] = {}
        self._open: dict[int, tuple[socket.socket, Stream | None]] = {}
        poller.register(listener.fileno(), zmq.POLLIN)

    def expect(self, stream: Stream) -> bytes:
        """The token by which the stream's client will make itself known."""
        token = secrets.token_bytes(16)
        self._expected[token] = stream
        return token

    def attend(self, descriptor: int) -> None:
        if descriptor == self._listener.fileno():
            with contextlib.suppress(OSError):  # It has gone again.
                self._add(self._listener.accept()[0])
        elif descriptor in self._open:
            with contextlib.suppress(BlockingIOError):
                self._read(*self._open[descriptor])

    def _add(self, connection: socket.socket) -> None:
        strangers = [each for each, stream in self._open.values() if stream is None]
        if len(strangers) >= limits.CLIENTS:
            self._remove(strangers[0])
        connection.setblocking(False)
        self._open[connection.fileno()] = connection, None
        self._poller.register(connection.fileno(), zmq.POLLIN)

    def _read(self, connection: socket.socket, stream: Stream | None) -> None:
        with contextlib.suppress(ConnectionError):
            token = connection.recv(64)
            if stream is None and (stream := self._expected.pop(token, None)) and stream.ring:
                stream.lifeline = connection
                self._open[connection.fileno()] = connection, stream
                socket.send_fds(connection, [b"\0"], [self._store, stream.ring.descriptor])
                return
        if stream is None:
            self._remove(connection)
        else:
            self._ended(stream)

    def _remove(self, connection: socket.socket) -> None:
        del self._open[connection.fileno()]
        self._poller.unregister(connection.fileno())
        connection.close()

    def release(self, stream: Stream) -> None:
        self._expected = {key: each for key, each in self._expected.items() if each is not stream}
        if stream.lifeline is not None:
            self._remove(stream.lifeline)

    def close(self) -> None:
        for connection, _ in list(self._open.values()):
            self._remove(connection)
