"""msgpack messages and descriptors over the socket between the dispatcher and one worker."""

import os
import socket
from collections import deque
from typing import Any

import msgpack

from loader_client.protocol import limits
from loader_client.protocol.untyped import Message

_READ_BYTES = 1 << 16


class Channel:
    """The dispatcher's end never blocks, so a stopped worker cannot stop it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: deque[int] = deque()
        self._unsent: deque[tuple[memoryview, int | None]] = deque()
        self._unpacker = msgpack.Unpacker(
            read_size=_READ_BYTES,
            max_buffer_size=limits.BATCH_BYTES + (1 << 20),
            unicode_errors="surrogatepass",
        )

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message, descriptor: int | None = None) -> None:
        data = msgpack.packb(message, unicode_errors="surrogatepass")
        self._unsent.append((memoryview(data), None if descriptor is None else os.dup(descriptor)))
        self.flush()

    def flush(self) -> None:
        while self._unsent:
            data, descriptor = self._unsent[0]
            try:
                if descriptor is None:
                    sent = self.socket.send(data)
                else:
                    sent = socket.send_fds(self.socket, [data], [descriptor])
                    os.close(descriptor)
            except (BlockingIOError, ConnectionError):
                return  # If the other end is gone, reading finds that out.
            self._unsent[0] = data[sent:], None
            if sent == len(data):
                self._unsent.popleft()

    def receive(self, wait: bool = True) -> list[Any]:
        """The messages that one read completes. A ConnectionError if the other end is gone."""
        try:
            flags = 0 if wait else socket.MSG_DONTWAIT
            data, extras, _, _ = self.socket.recvmsg(_READ_BYTES, socket.CMSG_SPACE(64), flags)
        except BlockingIOError:
            return []
        for *_, numbers in extras:
            self.descriptors.extend(memoryview(numbers).cast("i"))
        if not data:
            raise ConnectionError("the other end is gone")
        self._unpacker.feed(data)
        return list(self._unpacker)

    def close(self) -> None:
        self.socket.close()
        for _, descriptor in self._unsent:
            if descriptor is not None:
                os.close(descriptor)
        self._unsent.clear()
