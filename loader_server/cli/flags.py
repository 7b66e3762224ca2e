"""The command line, parsed once into each command's options."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import is_url, scheme_of
from loader_server.cli import commands
from loader_server.fields.mirror import SCHEMES
from loader_server.service.options import DataOptions, ServeOptions
from loader_server.sources.assumptions import CHOICES
from loader_server.sources.column_flags import COLUMN_ROLES
from loader_server.sources.reading.table import FORMATS
from loader_server.sources.spec import ListSpec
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
_OPTION_NAMES = [field.name for field in dataclasses.fields(Options)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and message.endswith((".tar", ".gz", ".parquet")):
            message += ". Put a glob or a range of shards in quotes, so that the shell leaves it"
        raise LoaderError(f"{printable(message)}. See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata  # It is slow to load.

        try:
            print(f"loader-server {metadata.version('loader-server')}")
        except metadata.PackageNotFoundError:
            print("loader-server, from a checkout that is not installed")
        parser.exit()


def _positive(kind: Callable[[str], float], most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(f"must be a number above 0, up to {most:g}")
        return value

    return read


def _path(text: str) -> str:
    """Links in the folders are resolved, so that two ways to one list name one store."""
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def _path_or_url(text: str) -> str:
    if not is_url(text):
        return _path(text)
    return _path(text.removeprefix("file://")) if scheme_of(text) == "file" else secrets.admit(text)


def _scheme(text: str) -> str:
    return text if text in (*SCHEMES, "none") or not os.path.exists(text) else _path(text)


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--list",
        action="append",
        type=_path_or_url,
        metavar="PATH",
        help="a list, an annotation file, a folder, an archive, or shards as a quoted glob or "
        "{000..127} range; any of them as a URL; repeat it to join label files",
    )
    add(
        "--root",
        type=_path_or_url,
        metavar="DIR",
        help="where relative paths start (the list's folder)",
    )
    add("--format", choices=FORMATS, metavar="NAME", help=f"{', '.join(FORMATS)} (detected)")
    add(
        "--classes",
        type=_path_or_url,
        metavar="FILE|FOLDER",
        help="number class names as they are here",
    )
    add(
        "--landmark-scheme",
        type=_scheme,
        metavar="NAME|FILE|none",
        help=f"which points swap in a mirror: {', '.join(SCHEMES)} (detected)",
    )
    add(
        "--column",
        action="append",
        metavar="NAME=ROLE",
        help="say what a column is; NAME is a header, a glob, or a number or range from 1; ROLE is "
        f"one of {', '.join(COLUMN_ROLES)}; repeatable",
    )
    add("--like", type=_path_or_url, metavar="PATH", help="read as this list or store was read")
    add(
        "--per-image",
        action="store_true",
        default=None,
        help="a sample for each image, with all its boxes",
    )
    add("--blank", metavar="skip|nan|NUMBER", help="what an empty number gives")
    add(
        "--assume",
        action="append",
        metavar="NAME=VALUE",
        help=f"settle a warning's doubt; NAME is one of {', '.join(CHOICES)}; repeatable",
    )
    add("--mask-values", choices=MASK_VALUES, help="what the second file of a pair is (auto)")
    add("--strict", action="store_true", help="stop at the first bad sample")
    add = parser.add_argument_group("store").add_argument
    add("--store", type=_path_or_url, metavar="DIR|URL", help="the store (in the cache)")
    add("--encoding", choices=ENCODINGS, help="how pixels are kept (auto)")
    add("--quality", type=int, metavar="N", help="of --encoding jpeg (90)")
    add(
        "--max-side",
        type=int,
        metavar="N",
        help="shrink images to this long side (0: keep; 512 for classes under a named --encoding)",
    )
    add(
        "--subject-side",
        type=int,
        metavar="N",
        help="largest side of the crop around landmarks; 0 for none (320)",
    )
    add("--subject-margin", type=float, metavar="X", help="that crop, in landmark boxes (2.5)")
    add(
        "--workers",
        type=_positive(int, 1024),
        metavar="N",
        help="worker processes (the usable cores)",
    )


def _add_serving_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("serving").add_argument
    add(
        "--bind",
        action="append",
        metavar="ADDRESS",
        help="ipc://PATH or tcp://HOST:PORT, beside the private local socket; repeatable",
    )
    add("--keys", type=_path, metavar="DIR", help="CURVE keys from `loader-server keygen`")
    add("--insecure", action="store_true", help="allow TCP without keys")
    add("--metrics", metavar="HOST:PORT", help="serve Prometheus metrics")
    add(
        "--hang-timeout",
        type=_positive(float, 1e9),
        default=ServeOptions.hang_timeout,
        metavar="SECONDS",
        help="replace a worker that spends this long on one sample (30)",
    )
    add("--ray", metavar="ADDRESS", help="build and serve on this Ray cluster, or 'local'")
    add("--replicas", type=_positive(int, 4096), metavar="N", help="servers on Ray (1)")


def _parser_of(command: str) -> argparse.ArgumentParser:
    """Without a command, it is that of `serve`, and its help lists the others."""
    others = "".join(f"  {name:9}{text}\n" for name, text in COMMANDS.items())
    parser = _Parser(
        prog=f"loader-server {command}".strip(),
        usage="%(prog)s [flags]" if command not in ("status", "stop", "keygen") else None,
        description=COMMANDS[command] if command else f"commands:\n{others}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command = command or "serve"
    add = parser.add_argument
    add("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version")
    if command in ("serve", "build", "check", "preview"):
        _add_data_flags(parser)
    if command in ("serve", "preview"):
        add(
            "--plugin",
            action="append",
            default=[],
            metavar="MODULE|FILE",
            help="load your own ops; repeatable",
        )
    if command == "serve":
        _add_serving_flags(parser)
    if command == "build":
        add("--ray", metavar="ADDRESS", help="build on this Ray cluster, or 'local'")
    if command in ("check", "status"):
        add("--json", action="store_true", help="print JSON")
    if command == "preview":
        add("--out", type=Path, required=True, metavar="FILE", help="the PNG to write")
        add(
            "--pipeline", metavar="FILE", help='a JSON list of ops: [{"op": "Resize", "size": 256}]'
        )
    if command == "status":
        add("address", nargs="?", help="one server (all of yours on this machine)")
        add("--keys", type=Path, metavar="DIR", help="CURVE keys for that address")
    if command == "stop":
        add("address", nargs="?", help="any of its addresses (the only server that runs)")
    if command == "clean":
        add("--all", action="store_true", help="also every store and image that nobody reads")
    if command == "compile":
        add(
            "--workers", type=_positive(int, 64), metavar="N", help="processes (the cores, up to 8)"
        )
    if command == "keygen":
        add("folder", type=Path, metavar="DIR")
    return parser


def parse(words: Sequence[str]) -> tuple[str, commands.CommandOptions]:
    """The command's name, which is that of its module too, and its options."""
    command = words[0] if words and words[0] in COMMANDS else ""
    parser = _parser_of(command)
    flags = parser.parse_args(words[bool(command) :])
    return command or "serve", _options_of(command, flags, parser)


def parse_serving(words: Sequence[str]) -> ServeOptions:
    parser = _parser_of("serve")
    return _serve_options(parser.parse_args(words), parser)


def _options_of(
    command: str, flags: argparse.Namespace, parser: argparse.ArgumentParser
) -> commands.CommandOptions:
    match command:
        case "build":
            if not flags.list:
                parser.error("Give --list FILE")
            return commands.BuildOptions(_data_options(flags, parser), flags.ray)
        case "check":
            return commands.CheckOptions(_data_options(flags, parser), flags.json)
        case "preview":
            data = _data_options(flags, parser)
            return commands.PreviewOptions(data, tuple(flags.plugin), flags.out, flags.pipeline)
        case "status":
            return commands.StatusOptions(flags.address, flags.keys, flags.json)
        case "stop":
            return commands.StopOptions(flags.address)
        case "clean":
            return commands.CleanOptions(flags.all)
        case "compile":
            return commands.CompileOptions(flags.workers)
        case "keygen":
            return commands.KeygenOptions(flags.folder)
    return _serve_options(flags, parser)


def _data_options(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> DataOptions:
    if not flags.list and not flags.store:
        parser.error("Give --list FILE or --store DIR")
    for name in (
        *_OPTION_NAMES,
        "root",
        "format",
        "classes",
        "column",
        "like",
        "blank",
        "assume",
        "per_image",
    ):
        if not flags.list and name != "landmark_scheme" and getattr(flags, name) is not None:
            parser.error(f"--{name.replace('_', '-')} needs --list: a finished store cannot change")
    source = None
    if flags.list:
        source = ListSpec(
            lists=tuple(flags.list),
            root=flags.root,
            format=flags.format,
            classes=flags.classes,
            columns=tuple(flags.column or ()),
            like=flags.like,
            blank=flags.blank,
            assume=tuple(flags.assume or ()),
            per_image=bool(flags.per_image),
        )
    given = {name: getattr(flags, name) for name in _OPTION_NAMES}
    return DataOptions(
        source=source,
        options=Options(**{name: value for name, value in given.items() if value is not None}),
        store=flags.store,
        strict=flags.strict,
        workers=flags.workers,
    )


def _serve_options(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> ServeOptions:
    data = _data_options(flags, parser)
    if flags.replicas and not flags.ray:
        parser.error("--replicas needs --ray")
    return ServeOptions(
        data=data,
        plugins=tuple(flags.plugin),
        binds=tuple(flags.bind or ()),
        keys=flags.keys,
        insecure=flags.insecure,
        metrics=flags.metrics,
        hang_timeout=flags.hang_timeout,
        ray=flags.ray,
        replicas=flags.replicas,
    )
