"""The server's end of the wire: frames to requests, and replies to frames."""

import typing
from typing import NamedTuple

import zmq

from loader_client.protocol import limits, messages
from loader_client.protocol.errors import printable
from loader_client.protocol.messages import Error, Malformed, Reply, Request
from loader_server.workers.channel import pack_with_surrogates

_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)
_TYPES = {kind.__struct_config__.tag for kind in typing.get_args(Request)}


class Peer(NamedTuple):
    """A client: the ROUTER socket that it talks to, and its identity there."""

    router: zmq.Socket[bytes]
    identity: bytes


def receive(router: zmq.Socket[bytes]) -> tuple[Peer, bytes | None]:
    """The next message, or None in its place if it has several frames or is too large."""
    # A frame knows whether more follow. Asking the socket costs more than the rest.
    peer, first = Peer(router, router.recv()), router.recv(copy=False)
    last = first
    while last.more:
        last = router.recv(copy=False)
    return peer, first.bytes if last is first and len(first) <= limits.REQUEST_BYTES else None


def read(data: bytes) -> Request | Error:
    """The request, or the reply that says why this is none."""
    try:
        request = messages.read_request(data)
    except Malformed as error:
        return _refusal(data, str(error))
    return request if request.version == messages.VERSION else _refusal(data, "")


def _refusal(data: bytes, reason: str) -> Error:
    """Another version or an unknown type explains more than the first field that does not fit."""
    try:
        envelope = messages.read_envelope(data)
    except Malformed as error:
        return Error(error=str(error))
    if isinstance(envelope.version, int) and envelope.version != messages.VERSION:
        reason = messages.other_release(envelope.version, messages.VERSION)
    elif envelope.type not in _TYPES:
        reason = f"There is no request {printable(envelope.type, 40)}."
    return Error(error=reason, id=envelope.id if type(envelope.id) is int else None)


def send(peer: Peer, reply: Reply, frame: memoryview | None = None) -> bool:
    """False if the client has gone, or has thousands of replies unread."""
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
