"""`loader-server keygen`."""

from loader_client.protocol import keys
from loader_client.protocol.errors import printable
from loader_server.cli.commands import KeygenOptions
from loader_server.messages import say


def run(options: KeygenOptions) -> None:
    keys.generate(options.folder)
    say(
        f"Wrote keys to {printable(options.folder)}.\n"
        "A server (--keys DIR) needs server.key_secret and clients/.\n"
        "A client (keys=DIR) needs client.key_secret and server.key."
    )
