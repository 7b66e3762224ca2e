"""`--assume`: what a file leaves open beyond its columns' roles, and what we guess in its place."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.settings import Decoding

# Each name's values. None stands for any.
CHOICES: dict[str, tuple[str, ...] | None] = {
    "box": ("xyxy", "xywh", "cxcywh", "yxyx"),
    "points": ("xy", "xyv"),
    "coordinates": ("pixels", "fractions", "percent"),
    "zeros": ("missing", "points"),
    "skeleton": None,
    "yolo": ("pose", "polygon", "box"),
    "trailing": ("0", "1", "2"),
    "train": ("0", "1"),
    "exif": ("apply", "ignore"),
    "alpha": ("drop", "mask"),
    "bits": tuple(map(str, range(1, 17))),
    "holes": ("keep", "zero"),
    "decimal": ("point", "comma"),
    "hash": ("comment", "sample"),
    "skipped": ("renumber",),
    "ending": None,
    "encoding": None,
}
# These speak of how one file was saved, so `--like` does not pass them on.
_OF_ONE_FILE = ("decimal", "hash", "ending", "encoding", "trailing", "skipped")
_OF_ONE_MAKE = ("box", "coordinates")


def assume_flag(name: str, value: str) -> str:
    """The flag as it must be typed into a shell."""
    return f"--assume {printable(shlex.quote(f'{name}={value}'))}"


def confirm_or(flags: str, otherwise: str) -> str:
    """How every warning of a guess ends."""
    return f"Pass {flags} if that is right{f', or else {otherwise}' if otherwise else ''}."


def parse_assumptions(words: Iterable[str]) -> dict[str, str]:
    given = {}
    for word in words:
        name, _, value = (part.strip() for part in word.partition("="))
        if name not in CHOICES or not value:
            raise LoaderError(
                f"--assume {printable(word)} must be NAME=VALUE. NAME is one of "
                f"{', '.join(CHOICES)}."
            )
        choices = CHOICES[name]
        if choices and value not in choices:
            raise LoaderError(
                f"--assume {name} must be one of {', '.join(choices)}, not {printable(value)}."
            )
        given[name] = value
    try:
        b"a".decode(given.get("encoding", "utf-8"), "replace")
    except (LookupError, ValueError):
        raise LoaderError(
            f"--assume encoding must be a name such as cp1252, shift_jis or gbk, not "
            f"{printable(given['encoding'])}."
        ) from None
    return given


def passed_on(
    own: Mapping[str, str], theirs: Mapping[str, str], their_format: str
) -> "Assumptions":
    """The flags' own, and those of `--like` that hold for data which is read like it."""
    open_ones = {name: theirs[name] for name in theirs if name not in (*_OF_ONE_FILE, *own)}
    inherited = {name: open_ones.pop(name) for name in _OF_ONE_MAKE if name in open_ones}
    return Assumptions({**open_ones, **own}, inherited=inherited, their_format=their_format)


@dataclass
class Assumptions:
    """Those of one source. Each guess leaves a warning that names its flag.

    Attributes:
        inherited: What `--like` says of the numbers of boxes and points. It counts only once a
            reader adopts it, for a file of the same make: corners and pixels may be this one's.
        their_format: That of `--like`.
    """

    given: Mapping[str, str] = field(default_factory=dict)
    guessed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    inherited: Mapping[str, str] = field(default_factory=dict)
    their_format: str | None = None

    def get(self, name: str) -> str | None:
        return self.given.get(name)

    def adopt(self) -> None:
        self.given = {**self.inherited, **self.given}

    def read_as(self, format_name: str | None) -> None:
        """For a format whose columns have no names."""
        if format_name == self.their_format:
            self.adopt()

    def settle(self, name: str, guess: str, doubt: str, other: str = "") -> str:
        """The flag's value, or else the guess. `doubt` is a sentence that says how it is read."""
        if name in self.given:
            return self.given[name]
        if self.guessed.get(name) != guess:
            self.warnings.append(f"{doubt} {self.advice(name, guess, other)}")
        return guess

    def advice(self, name: str, guess: str, other: str = "") -> str:
        """Note the guess, and say how to confirm or change it."""
        self.guessed[name] = guess
        other = other or " or ".join(each for each in CHOICES[name] or () if each != guess)
        return confirm_or(assume_flag(name, guess), f"--assume {name}={other}")

    @property
    def decoding(self) -> Decoding:
        given = self.given
        exif, alpha, bits = (
            given.get("exif", "apply"),
            given.get("alpha", ""),
            given.get("bits", 16),
        )
        return Decoding(exif, alpha, int(bits), given.get("holes", "keep"))

    def all(self) -> dict[str, str]:
        return {**self.guessed, **self.given}
