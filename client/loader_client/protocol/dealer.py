"""A ZeroMQ socket to one server, which explains a handshake that fails."""

import contextlib
from pathlib import Path

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from loader_client.protocol import keys, limits, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Request

_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_HUNG_UP = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_NOW = int(zmq.DONTWAIT)


def _as_builtin(value: object) -> object:
    """Convert a subclass of a plain type, such as one of numpy's, which msgspec does not take."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise NotImplementedError(f"{type(value).__name__} has no form on the wire")


_encode = msgspec.msgpack.Encoder(enc_hook=_as_builtin).encode


class Dealer:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], address: str, key_folder: Path | None
    ) -> None:
        self.address, self._has_keys = address, key_folder is not None
        self.socket = socket = context.socket(zmq.DEALER)
        self.monitor: zmq.Socket[bytes] | None = None
        self._hang_ups, self.is_turned_away = 0, False
        socket.linger, socket.maxmsgsize = 0, limits.BATCH_BYTES
        socket.sndhwm = socket.rcvhwm = 4 * limits.SLOTS
        try:
            if address.startswith("tcp://"):
                socket.ipv6 = "[" in address
                self.monitor = socket.get_monitor_socket(_REFUSED | _HUNG_UP)
                if key_folder is not None:
                    pair = keys.read_pair(key_folder, "client")
                    socket.curve_publickey, socket.curve_secretkey = pair
                    socket.curve_serverkey = keys.read_server_key(key_folder)
            socket.connect(address)
        except (zmq.ZMQError, LoaderError, UnicodeError) as error:
            self.close()
            if isinstance(error, LoaderError):
                raise
            raise shortages.stated_by(error) or LoaderError(
                f"{printable(address)} is no address. Write ipc://PATH or tcp://HOST:PORT."
            ) from None

    def send(self, request: Request) -> None:
        try:
            data = _encode(request)
        except UnicodeEncodeError as error:
            raise LoaderError(
                f"'{printable(error.object, 80)}' is not valid Unicode, so it cannot be sent to a "
                "server. Write fields and the ops' arguments as UTF-8 text."
            ) from None
        if len(data) > limits.REQUEST_BYTES:
            raise LoaderError(
                "The request is past the limit of 16 MiB. Are an op's parameters huge?"
            )
        with contextlib.suppress(zmq.Again):  # Nothing is connected, so the caller will time out.
            self.socket.send(data, _NOW)

    def refusal(self) -> str | None:
        """Read the monitor, and return the reason once it is clear that we won't be let in."""
        assert self.monitor is not None
        event = recv_monitor_message(self.monitor)["event"]
        # A server hangs up on a wrong server key, and so does one that is killed just then.
        self._hang_ups += 1
        if event == _HUNG_UP and self._hang_ups < 4:
            return None
        where = printable(self.address)
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self.is_turned_away = True
            return (
                f"{where} refused our key. Put its public half into the server's clients/ folder."
            )
        if self._has_keys:
            return f"{where} refused our keys: its own is not our server.key, or it has no --keys."
        return f"{where} refused the connection. If it has --keys, pass keys=DIR here too."

    def close(self, linger: int = 0) -> None:
        if self.monitor is not None and not self.monitor.closed:
            self.socket.disable_monitor()
            self.monitor.close(0)
        self.socket.close(linger)
