"""Typed messages and descriptors over the socket between a pool and one worker."""

import functools
import os
import socket
import struct
from collections import deque
from typing import Any

import msgpack
import msgspec

_SIZE = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_DESCRIPTOR_BYTES = socket.CMSG_SPACE(64)
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_BUFFERS = (bytes, bytearray, memoryview)
_encode_into = msgspec.msgpack.Encoder().encode_into
_decoder_of = functools.cache(msgspec.msgpack.Decoder)


def pack_with_surrogates(message: object, errors: str) -> bytes:
    """Encode a message that msgspec refuses, because it holds a file name that is not UTF-8."""
    plain = msgspec.to_builtins(message, builtin_types=_BUFFERS)
    return msgpack.packb(plain, unicode_errors=errors)


def decode(frame: memoryview, kind: Any) -> Any:
    """Return the message in a frame, which is of this type or union of types."""
    try:
        return _decoder_of(kind).decode(frame)
    except (UnicodeDecodeError, msgspec.DecodeError):  # Which one depends on msgspec's version.
        plain = msgpack.unpackb(frame, unicode_errors="surrogatepass", strict_map_key=False)
        return msgspec.convert(plain, kind, builtin_types=_BUFFERS)


class Channel:
    """One end of the socket. The pool's end never blocks, so a stopped worker cannot stop it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: deque[int] = deque()
        self.unsent: deque[tuple[bytearray, list[int]]] = deque()
        self._unread = bytearray()

    def send(self, message: object, descriptor: int | None = None) -> None:
        data = bytearray(_SIZE.size)
        try:
            _encode_into(message, data, _SIZE.size)
        except UnicodeEncodeError:
            data = bytearray(_SIZE.size) + pack_with_surrogates(message, "surrogatepass")
        _SIZE.pack_into(data, 0, len(data))
        self.unsent.append((data, [] if descriptor is None else [os.dup(descriptor)]))
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            data, descriptors = self.unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self.socket, [data], descriptors)
                    os.close(descriptors.pop())
                else:
                    sent = self.socket.send(data)
            except (BlockingIOError, ConnectionError):
                return  # If the other end is gone, reading finds that out.
            if sent == len(data):
                self.unsent.popleft()
            else:
                del data[:sent]

    def receive(self, wait: bool = True) -> list[memoryview]:
        """Return the frames that have arrived. Raise `ConnectionError` if the other end is gone."""
        frames: list[memoryview] = []
        flags = 0 if wait else _DONT_WAIT
        while not frames:
            try:
                data, extras, _, _ = self.socket.recvmsg(_READ_BYTES, _DESCRIPTOR_BYTES, flags)
            except BlockingIOError:
                break
            if not data:
                raise ConnectionError("the other end is gone")
            for *_, numbers in extras:
                self.descriptors.extend(memoryview(numbers).cast("i"))
            self._unread += data
            while len(unread := self._unread) >= _SIZE.size:
                if len(unread) < (end := _SIZE.unpack_from(unread)[0]):
                    break
                frames.append(memoryview(unread)[_SIZE.size : end])
                self._unread = unread[end:]
        return frames

    def close(self) -> None:
        self.socket.close()
        while self.unsent:
            for descriptor in self.unsent.pop()[1]:
                os.close(descriptor)
