"""The flags that name a source, and say how it is read."""

import os
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES
from loader_server.sources.assumptions import Assumptions, parse_assumptions, passed_on
from loader_server.sources.formats import detect
from loader_server.sources.like import Reading
from loader_server.sources.roles.overrides import Overrides, parse_blank, parse_column
from loader_server.storage import tree

SHARD_FORMATS = ("webdataset", "parquet")
FORMATS = (*detect.FORMATS, *SHARD_FORMATS)


@dataclass(frozen=True)
class ListSpec:
    """The flags of the same names. Paths are absolute, or URLs without their secrets.

    Attributes:
        format: That of the first list. The others are detected.
        columns: The words of `--column`, each NAME=ROLE.
        assume: The words of `--assume`, each NAME=VALUE.
    """

    lists: tuple[str, ...]
    root: str | None = None
    format: str | None = None
    classes: str | None = None
    columns: tuple[str, ...] = ()
    like: str | None = None
    blank: str | None = None
    assume: tuple[str, ...] = ()
    per_image: bool = False

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise LoaderError(
                f"--format must be one of {', '.join(FORMATS)}, not {printable(self.format)}."
            )
        self.overrides(None)
        parse_assumptions(self.assume)

    @property
    def start(self) -> str:
        """The folder where relative paths start."""
        first = self.lists[0]
        return self.root or (first if tree.is_folder(first) else os.path.dirname(first))

    def overrides(self, like: Reading | None) -> Overrides:
        columns = tuple(map(parse_column, self.columns))
        knows_classes = bool(self.classes or like and like.names("label"))
        per_image = self.per_image or bool(like and like.field(BOXES))
        return Overrides(columns, parse_blank(self.blank), like, knows_classes, per_image)

    def assumptions(self, like: Reading | None) -> Assumptions:
        own = parse_assumptions(self.assume)
        return passed_on(own, like.assumed, like.format) if like else Assumptions(own)
