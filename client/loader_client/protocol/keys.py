"""A folder of CURVE keys, as `loader-server keygen` writes it, in ZeroMQ's certificate format.

A server needs `server.key_secret` and `clients/*.key`; a client `client.key_secret` and
`server.key`.
"""

import os
from pathlib import Path

import zmq
from zmq.auth import certs
from zmq.utils import z85

from loader_client.protocol.errors import LoaderError, printable

_FILES = ("server.key", "server.key_secret", "client.key_secret", "clients/client.key")


def generate(folder: Path) -> None:
    if taken := [name for name in (*_FILES, "client.key") if os.path.lexists(folder / name)]:
        raise LoaderError(f"{printable(folder / taken[0])} exists already. Give a new folder.")
    before = os.umask(0o077)
    try:
        (folder / "clients").mkdir(parents=True, exist_ok=True)
        certs.create_certificates(folder, "server")
        certs.create_certificates(folder, "client")
        (folder / "client.key").rename(folder / "clients/client.key")
    except OSError as error:
        raise LoaderError(
            f"No keys can be written in {printable(folder)}: {error.strerror}."
        ) from None
    finally:
        os.umask(before)


def _read(file: Path) -> tuple[bytes, bytes]:
    try:
        public, secret = certs.load_certificate(file)
        is_secret = file.suffix == ".key_secret"
        if len(z85.decode(public)) != 32 or is_secret and zmq.curve_public(secret or b"") != public:
            raise ValueError("the halves don't match")
    except (OSError, ValueError, KeyError, IndexError, zmq.ZMQError):
        raise LoaderError(
            f"{printable(file)} is missing or is no key. `loader-server keygen DIR` writes keys."
        ) from None
    return public, secret or b""


def read_pair(folder: Path, name: str) -> tuple[bytes, bytes]:
    return _read(folder / f"{name}.key_secret")


def read_server_key(folder: Path) -> bytes:
    return _read(folder / "server.key")[0]


def read_admitted(folder: Path) -> set[bytes]:
    """Return the clients' public keys, as raw bytes."""
    files = sorted((folder / "clients").glob("*.key"))
    if not files:
        raise LoaderError(
            f"{printable(folder / 'clients')} holds no *.key, so nobody could connect."
        )
    return {z85.decode(_read(file)[0]) for file in files}
