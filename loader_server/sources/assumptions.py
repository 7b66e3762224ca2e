"""`--assume`, which says what a file leaves open beyond the roles of its columns."""

import re
import shlex
from collections.abc import Iterable, Mapping

from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.settings import Decoding

# These are the values of each name. An empty tuple allows any.
CHOICES: dict[str, tuple[str, ...]] = {
    "box": ("xyxy", "xywh", "cxcywh", "yxyx"),
    "points": ("xy", "xyv", "xyz"),
    "coordinates": ("pixels", "fractions", "percent"),
    "zeros": ("missing", "points"),
    "skeleton": (),
    "yolo": ("pose", "polygon", "box"),
    "trailing": ("0", "1", "2"),
    "train": ("0", "1"),
    "exif": ("apply", "ignore"),
    "alpha": ("drop", "mask"),
    "bits": tuple(map(str, range(1, 17))),
    "bands": ("first", "last"),
    "pixels": ("rgb", "mixed"),
    "holes": ("keep", "zero"),
    "decimal": ("point", "comma"),
    "hash": ("comment", "sample"),
    "skipped": ("renumber",),
    "ending": (),
    "encoding": (),
    "fields": (),
}
# These say how one file was saved, so `--like` does not pass them on.
OF_ONE_FILE = ("decimal", "hash", "ending", "encoding", "trailing", "skipped", "fields")
# `--like` passes these on only to the same columns, or to the same format if that has none.
OF_COORDINATES = ("box", "coordinates")
# `--assume fields` has one or more of these: a shard's name and a row.
PLACE = re.compile(r"(?s)(.+?):([0-9]{1,18})(?:,|$)")


def assume_flag(name: str, value: str) -> str:
    """Return the flag as it must be typed into a shell."""
    return f"--assume {printable(shlex.quote(f'{name}={value}'))}"


def unsettled(doubt: str, name: str, *values: str) -> LoaderError:
    """Return the refusal for a doubt that one of these values, or any of the name's, settles."""
    if "--assume" in doubt or not name:
        return LoaderError(f"{doubt}.")
    flags = ", or ".join(assume_flag(name, value) for value in values or CHOICES[name])
    return LoaderError(f"{doubt}. Pass {flags}.")


def parse_assumptions(words: Iterable[str]) -> dict[str, str]:
    given = {}
    for word in words:
        name, _, value = (part.strip() for part in word.partition("="))
        if name not in CHOICES or not value:
            raise LoaderError(
                f"--assume {printable(word)} must be NAME=VALUE. NAME is one of "
                f"{', '.join(CHOICES)}."
            )
        if CHOICES[name] and value not in CHOICES[name]:
            raise LoaderError(
                f"--assume {name} must be one of {', '.join(CHOICES[name])}, not "
                f"{printable(value)}."
            )
        given[name] = value
    try:
        b"a".decode(given.get("encoding", "utf-8"), "replace")
    except (LookupError, ValueError):
        raise LoaderError(
            f"--assume encoding must be a name such as cp1252, shift_jis or gbk, not "
            f"{printable(given['encoding'])}."
        ) from None
    if PLACE.sub("", given.get("fields", "")):
        raise LoaderError("--assume fields must name shards and rows, as in 7.tar:1051,9.tar:1.")
    return given


def decoding_of(assumed: Mapping[str, str]) -> Decoding:
    return Decoding(
        exif=assumed.get("exif", "apply"),
        alpha=assumed.get("alpha", ""),
        bits=int(assumed.get("bits", 16)),
        holes=assumed.get("holes", "keep"),
        bands=assumed.get("bands", ""),
        pixels=assumed.get("pixels", ""),
    )
