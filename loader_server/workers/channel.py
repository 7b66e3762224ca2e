"""Typed messages and descriptors over the socket between a pool and one worker."""

import os
import socket
import struct
from collections import deque
from typing import Generic, NamedTuple, TypeVar

import msgpack
import msgspec

_Message = TypeVar("_Message")
# The sizes of the message and of its payload, and whether the message holds surrogates.
_HEADER = struct.Struct("<QQ?")
_READ_BYTES = 1 << 16
_DESCRIPTOR_BYTES = socket.CMSG_SPACE(64)
_BUFFERS = (bytes, bytearray, memoryview)
_EMPTY = memoryview(b"")
_encode = msgspec.msgpack.Encoder().encode


class WithPayload(msgspec.Struct, kw_only=True):
    """A base for messages that carry many bytes. Neither side copies `payload`."""

    payload: memoryview = _EMPTY


class Frame(NamedTuple):
    """A message as it arrived."""

    message: memoryview
    payload: memoryview
    has_surrogates: bool


class Reader(Generic[_Message]):
    """Turns frames into messages of one type."""

    def __init__(self, kind: type[_Message]) -> None:
        self._kind, self._decode = kind, msgspec.msgpack.Decoder(kind).decode

    def read(self, frame: Frame) -> _Message:
        if frame.has_surrogates:
            plain = msgpack.unpackb(
                frame.message, unicode_errors="surrogatepass", strict_map_key=False
            )
            message = msgspec.convert(plain, self._kind, builtin_types=_BUFFERS)
        else:
            message = self._decode(frame.message)
        if isinstance(message, WithPayload):  # msgspec 0.19 decodes an empty view as all input.
            message.payload = frame.payload
        return message


def pack_with_surrogates(message: object, errors: str) -> bytes:
    """For a message that msgspec refuses, since it holds a file's name that is not UTF-8."""
    plain = msgspec.to_builtins(message, builtin_types=_BUFFERS)
    return msgpack.packb(plain, unicode_errors=errors)


class Channel:
    """The pool's end never blocks, so a stopped worker cannot stop it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: deque[int] = deque()
        self._unsent: deque[tuple[bytes | memoryview, int | None]] = deque()
        # What has arrived of the next frame: the start of its header, or its buffer and the part
        # of that which is still to be filled.
        self._head = b""
        self._whole = self._missing = _EMPTY

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: object, descriptor: int | None = None) -> None:
        payload = _EMPTY
        if isinstance(message, WithPayload) and message.payload:
            payload = memoryview(message.payload).cast("B")
            message = msgspec.structs.replace(message, payload=_EMPTY)
        try:
            data, has_surrogates = _encode(message), False
        except UnicodeEncodeError:
            data, has_surrogates = pack_with_surrogates(message, "surrogatepass"), True
        data = _HEADER.pack(len(data), len(payload), has_surrogates) + data
        self._unsent.append((data, None if descriptor is None else os.dup(descriptor)))
        if payload:
            self._unsent.append((payload, None))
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
            if sent == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = memoryview(data)[sent:], None

    def receive(self, wait: bool = True) -> list[Frame]:
        """The frames that have arrived, maybe none. A ConnectionError if the other end is gone."""
        flags = 0 if wait else socket.MSG_DONTWAIT
        try:
            if self._missing:
                return self._split(self._read_rest(flags))
            data, extras, _, _ = self.socket.recvmsg(_READ_BYTES, _DESCRIPTOR_BYTES, flags)
        except BlockingIOError:
            return []
        if extras or not data:
            self._note_read(len(data), extras)
        data, self._head = self._head + data, b""
        return self._split(memoryview(data))

    def _note_read(self, size: int, extras: list[tuple[int, int, bytes]]) -> None:
        for *_, numbers in extras:
            self.descriptors.extend(memoryview(numbers).cast("i"))
        if not size:
            raise ConnectionError("the other end is gone")

    def _read_rest(self, flags: int) -> memoryview:
        while self._missing:
            size, extras, _, _ = self.socket.recvmsg_into([self._missing], _DESCRIPTOR_BYTES, flags)
            self._note_read(size, extras)
            self._missing = self._missing[size:]
        whole, self._whole, self._missing = self._whole, _EMPTY, _EMPTY
        return whole

    def _split(self, data: memoryview) -> list[Frame]:
        frames: list[Frame] = []
        while len(data) >= _HEADER.size:
            size, payload_size, has_surrogates = _HEADER.unpack_from(data)
            middle = _HEADER.size + size
            end = middle + payload_size
            if end > len(data):
                self._whole = memoryview(bytearray(end))
                self._whole[: len(data)] = data
                self._missing = self._whole[len(data) :]
                return frames
            frames.append(Frame(data[_HEADER.size : middle], data[middle:end], has_surrogates))
            if end == len(data):
                return frames
            data = data[end:]
        self._head = bytes(data)
        return frames

    def close(self) -> None:
        self.socket.close()
        for _, descriptor in self._unsent:
            if descriptor is not None:
                os.close(descriptor)
        self._unsent.clear()
