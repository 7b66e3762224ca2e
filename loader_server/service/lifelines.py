"""A plain Unix socket to each local client.

It carries the descriptors of the store and the ring, which ZeroMQ cannot. After that it is
silent, and its end tells either side at once that the other has died, however long it had paused.
"""

import contextlib
import os
import socket

import zmq

from loader_client.protocol import limits
from loader_server.service.streams import ClientStream


class Lifelines:
    """The lifelines that are open. `store` is the descriptor that keeps the store's version."""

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
                self._add(self._listener.accept()[0])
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

    def _add(self, connection: socket.socket) -> None:
        strangers = [other for other, stream in self._open.values() if stream is None]
        if len(strangers) >= limits.CLIENTS:
            self._remove(strangers[0])
        connection.setblocking(False)
        self._open[connection.fileno()] = connection, None
        self._poller.register(connection.fileno(), zmq.POLLIN)

    def _remove(self, connection: socket.socket) -> None:
        del self._open[connection.fileno()]
        self._poller.unregister(connection.fileno())
        connection.close()

    def release(self, stream: ClientStream) -> None:
        self._expected = {key: other for key, other in self._expected.items() if other != stream}
        if stream.lifeline is not None:
            self._remove(stream.lifeline)
