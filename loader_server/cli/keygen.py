"""`loader-server keygen`: write the keys for serving over TCP."""

from argparse import Namespace

from loader_client.protocol import keys
from loader_client.protocol.errors import printable
from loader_server.messages import say


def run(flags: Namespace) -> None:
    keys.generate(flags.folder)
    say(
        f"Wrote keys to {printable(flags.folder)}.\n"
        "A server (--keys DIR) needs server.key_secret and clients/.\n"
        "A client (keys=DIR) needs client.key_secret and server.key."
    )
