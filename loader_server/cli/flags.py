"""The command line's flags, and the checks that need no data."""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import is_url, scheme_of
from loader_server.fields.mirror import SCHEMES
from loader_server.service.options import DataOptions, ServeOptions
from loader_server.sources.reading.table import FORMATS
from loader_server.sources.spec import CHOICES, COLUMN_ROLES, ListSpec
from loader_server.storage import secrets
from loader_server.store.options import ENCODINGS, MASK_VALUES, Options

COMMANDS = {
    "serve": "Build the store if it is missing or stale, then serve it. This is the default.",
    "build": "Build the store, and stop.",
    "check": "Say how a list is read and what is wrong with it, or verify a store.",
    "preview": "Draw samples with their labels on them.",
    "status": "Show servers, their clients, and the stores in the cache.",
    "stop": "End one of your servers.",
    "clean": "Delete what is cached in vain: unfinished, orphaned and old stores, kernels, images.",
    "compile": "Compile all kernels for this CPU now, so that no job waits for them.",
    "keygen": "Write the keys for serving over TCP.",
}
_SOCKET_PATH_BYTES = 103
_Add = Callable[..., object]


class _Parser(argparse.ArgumentParser):
    @property
    def version(self) -> str:
        from loader_client.protocol.messages import RELEASE  # It loads ZeroMQ.

        return f"loader-server {RELEASE}"

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and message.endswith((".tar", ".gz", ".parquet")):
            message += ". Put a glob or a range of shards in quotes, so that the shell leaves it"
        raise LoaderError(f"{printable(message)}. See `{self.prog} --help`.")


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be a number from {least:g} to {most:g}")
        return value

    return read


def _path(text: str) -> str:
    """Return a path with the links in its folders resolved, so that one list names one store."""
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def _path_or_url(text: str) -> str:
    if not is_url(text):
        return _path(text)
    return _path(text.removeprefix("file://")) if scheme_of(text) == "file" else secrets.admit(text)


def _scheme(text: str) -> str:
    return text if text in (*SCHEMES, "none") or not os.path.exists(text) else _path(text)


def _is_host_and_port(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return bool(host) and port.isdecimal() and int(port) < 65536


def _address(text: str) -> str:
    kind, _, rest = text.partition("://")
    if kind == "ipc" and rest and not rest.startswith("@") and "*" not in rest:
        if len(os.fsencode(rest)) > _SOCKET_PATH_BYTES:
            raise LoaderError(f"--bind {printable(text)} is too long for a socket. Shorten it.")
    elif kind != "tcp" or not _is_host_and_port(rest.replace(":*", ":0")):
        raise LoaderError(f"--bind {printable(text)} must be ipc://PATH or tcp://HOST:PORT.")
    return text


def _adder(add_argument: _Add) -> _Add:
    """Return a function that adds a flag from its usage and its help.

    A usage such as "--json" is a switch, "--out FILE" takes a value, and "--bind ADDRESS..." may
    be repeated.
    """

    def add(usage: str, text: str, **options: object) -> None:
        flag, _, value = usage.partition(" ")
        if value.endswith("..."):
            options["action"], text = "append", f"{text}; repeatable"
        options |= {"metavar": value.removesuffix("...")} if value else {"action": "store_true"}
        add_argument(flag, help=text, **options)

    return add


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = _adder(parser.add_argument_group("data").add_argument)
    add_path = functools.partial(add, type=_path_or_url)
    add_path(
        "--list PATH...",
        "a list, an annotation file, a folder, an archive, or shards as a quoted glob or "
        "{000..127} range; any of them as a URL; further label files are joined",
    )
    add_path("--root DIR", "where relative paths start (the list's folder)")
    add("--format NAME", f"{', '.join(FORMATS)} (detected)", choices=FORMATS)
    add_path("--classes FILE|FOLDER", "number class names as they are here")
    schemes = f"which points swap in a mirror: {', '.join(SCHEMES)} (detected)"
    add("--landmark-scheme NAME|FILE|none", schemes, type=_scheme)
    add(
        "--column NAME=ROLE...",
        "say what a column is; NAME is a header, a glob, or a number or range from 1; ROLE is one "
        f"of {', '.join(COLUMN_ROLES)}",
    )
    add_path("--like PATH", "read as this list or store was read")
    add("--per-image", "a sample for each image, with all its boxes", default=None)
    add("--blank skip|nan|NUMBER", "what an empty number gives")
    add("--assume NAME=VALUE...", f"settle a doubt; NAME is one of {', '.join(CHOICES)}")
    masks = f"what the second file of a pair is: {', '.join(MASK_VALUES)} (auto)"
    add("--mask-values NAME", masks, choices=MASK_VALUES)
    add("--strict", "stop at the first bad sample")
    add = _adder(parser.add_argument_group("store").add_argument)
    add("--store DIR|URL", "the store (in the cache)", type=_path_or_url)
    add("--encoding NAME", f"how pixels are kept: {', '.join(ENCODINGS)} (auto)", choices=ENCODINGS)
    add("--quality N", "of --encoding jpeg (90)", type=int)
    sides = "shrink images to this long side (0: keep; 512 for classes under a named --encoding)"
    add("--max-side N", sides, type=int)
    add("--subject-side N", "largest side of the crop around landmarks; 0 for none (320)", type=int)
    add("--subject-margin X", "that crop, in landmark boxes (2.5)", type=float)
    add("--workers N", "worker processes (the usable cores)", type=_number(int, 1, 1024))


def _add_serving_flags(parser: argparse.ArgumentParser) -> None:
    add = _adder(parser.add_argument_group("serving").add_argument)
    binds = "ipc://PATH or tcp://HOST:PORT, beside the private local socket"
    add("--bind ADDRESS...", binds, type=_address, default=[])
    add("--keys DIR", "CURVE keys from `loader-server keygen`", type=_path)
    add("--insecure", "allow TCP without keys")
    add("--metrics HOST:PORT", "serve Prometheus metrics")
    hangs = "replace a worker that spends this long on one sample (30)"
    add("--hang-timeout SECONDS", hangs, type=_number(float, 0.001, 1e9), default=30.0)
    kept = "the most that fixed chains' results may take in the image cache; 0 for none"
    add("--cache-bytes N", kept, type=_number(int, 0, 2**62))
    add("--ray ADDRESS", "build and serve on this Ray cluster, or 'local'")
    add("--replicas N", "servers on Ray (1)", type=_number(int, 1, 4096))


def _add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    add, add_argument = _adder(parser.add_argument), parser.add_argument
    add_argument("--version", action="version", help="print the version")
    if command in ("serve", "build", "check", "preview"):
        parser.usage = "%(prog)s [flags]"
        _add_data_flags(parser)
    if command in ("serve", "preview"):
        add("--plugin MODULE|FILE...", "load your own ops", default=[])
    if command in ("check", "status"):
        add("--json", "print JSON")
    match command:
        case "serve":
            _add_serving_flags(parser)
        case "build":
            add("--ray ADDRESS", "build on this Ray cluster, or 'local'")
        case "preview":
            add("--out FILE", "the PNG to write", type=Path, required=True)
            add("--pipeline FILE", 'a JSON list of ops: [{"op": "Resize", "size": 256}]')
        case "status":
            add_argument("address", nargs="?", help="one server (all of yours on this machine)")
            add("--keys DIR", "CURVE keys for that address", type=Path)
        case "stop":
            add_argument("address", nargs="?", help="any of its addresses (the only one that runs)")
        case "clean":
            add("--all", "also every store and image that nobody reads")
        case "compile":
            add("--workers N", "processes (the cores, up to 8)", type=_number(int, 1, 64))
        case "keygen":
            add_argument("folder", type=Path, metavar="DIR")


def parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """Return the name of the module whose `run` takes these flags, and the flags.

    A command that reads data also gets `DataOptions` as `data`, and `serve` gets `serving`.
    """
    named = words[0] if words and words[0] in COMMANDS else ""
    command, listed = named or "serve", (f"  {name:9}{text}" for name, text in COMMANDS.items())
    parser = _Parser(
        prog=f"loader-server {named}".strip(),
        description=COMMANDS[named] if named else "\n".join(["commands:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _add_flags(parser, command)
    flags = parser.parse_args(words[1:] if named else words)
    if "list" in flags:
        if not flags.list and (command == "build" or not flags.store):
            parser.error(f"Give --list FILE{'' if command == 'build' else ' or --store DIR'}")
        flags.data = _data_options(flags)
    if command == "serve":
        flags.serving = _serve_options(flags)
    flags.command = command
    return "upkeep" if command in ("stop", "clean", "compile", "keygen") else command, flags


def _data_options(flags: argparse.Namespace) -> DataOptions:
    def given(*names: str) -> dict:
        values = {name: value for name in names if (value := getattr(flags, name)) is not None}
        if not flags.list and (refused := values.keys() - {"landmark_scheme"}):
            flag = min(refused).replace("_", "-")
            raise LoaderError(f"--{flag} needs --list: a finished store cannot change.")
        return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}

    options = Options(**given(*(field.name for field in dataclasses.fields(Options))))
    reading = given("root", "format", "classes", "column", "like", "blank", "assume", "per_image")
    columns = reading.pop("column", ())
    return DataOptions(
        source=ListSpec(tuple(flags.list), columns=columns, **reading) if flags.list else None,
        options=options,
        store=flags.store,
        strict=flags.strict,
        workers=flags.workers,
    )


def _serve_options(flags: argparse.Namespace) -> ServeOptions:
    """Refuse what cannot be served, before any time goes into a build."""
    if flags.replicas and not flags.ray:
        raise LoaderError("--replicas needs --ray.")
    if flags.metrics and not _is_host_and_port(flags.metrics):
        raise LoaderError(f"--metrics {printable(flags.metrics)} must be HOST:PORT.")
    uses_tcp = flags.ray or any(address.startswith("tcp://") for address in flags.bind)
    if uses_tcp and not (flags.keys or flags.insecure):
        raise LoaderError(
            f"{'--ray' if flags.ray else '--bind'} serves over TCP, which lets all who reach the "
            "port read the data: on loopback, every user of the machine. Pass --keys DIR (from "
            "`loader-server keygen DIR`), or --insecure if you trust them all."
        )
    if flags.keys:
        from loader_client.protocol import keys  # It loads ZeroMQ.

        keys.read_pair(Path(flags.keys), "server")
        keys.read_admitted(Path(flags.keys))
    return ServeOptions(
        data=flags.data,
        plugins=tuple(flags.plugin),
        binds=tuple(flags.bind),
        keys=flags.keys,
        metrics=flags.metrics,
        hang_timeout=flags.hang_timeout,
        cache_bytes=flags.cache_bytes,
    )
