"""The `ColumnMap`, which says how a source's columns become a sample's fields."""

from typing import Literal

import msgspec

from loader_client.protocol.fields import BOX_LABELS, BOXES, IMAGE, Field
from loader_server.fields.table import PIXEL_ROLES
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.spec import ColumnFlag, Reading

FILE_ROLES = (*PIXEL_ROLES, SECOND)
# Only a rule gives these roles. Optional text is in a batch only if `fields=` names it.
OPTIONAL_TEXT, CLASS_NAME = "optional text", "class name"


class Flags(msgspec.Struct, frozen=True):
    """What the user has said of a source's columns. `classes` are the names of `--classes`."""

    format: str | None = None
    columns: tuple[ColumnFlag, ...] = ()
    assumed: dict[str, str] = {}
    blank: str | None = None
    per_image: bool = False
    classes: tuple[str, ...] = ()
    like: Reading | None = None

    @property
    def groups_boxes(self) -> bool:
        return self.per_image or bool(self.like and self.like.field(BOXES))

    @property
    def filling(self) -> float | None:
        """The number that `--blank` puts in place of a blank, if it gives one."""
        return None if self.blank is None or self.blank.lower() == "skip" else float(self.blank)


class ColumnRole(msgspec.Struct, frozen=True):
    """One column's role, and why it has it. `number` counts from 1.

    Attributes:
        alias: The name that a layout gives a column without one.
        kind: What its cells were in the first rows, if that matters to later ones.
        width: How many numbers each of its cells holds, if they are lists of one length.
        is_signed: It holds flags of -1 and 1, which become 0 and 1.
        has_rival: It gives the splits, and the paths of the source's files tell several too.
        is_exact: Beside `values`, its whole numbers also get a field of their own.
    """

    name: str
    number: int
    role: str = ""
    why: str = ""
    origin: Literal["flag", "like", "format", "rule"] = "rule"
    alias: str = ""
    kind: str = ""
    width: int = 0
    is_signed: bool = False
    has_rival: bool = False
    is_exact: bool = False

    @property
    def flag_role(self) -> str:
        """The role as `--column` spells it, and as a store keeps it."""
        return {OPTIONAL_TEXT: "text", CLASS_NAME: "label"}.get(self.role, self.role)


class Numbering(msgspec.Struct, frozen=True):
    """How written classes become numbers.

    Attributes:
        by: A class keeps its `number`, gets the place of its `name` in `names`, or gets its place
            in the sorted `order` of all the names that the source turns out to have.
        span: For `number`, the lowest that is allowed and the one past the highest.
        giver: The flag that has named the classes, if one has.
    """

    by: Literal["number", "name", "order"] = "number"
    names: tuple[str, ...] = ()
    span: tuple[int, int] = (-(2**63), 2**63 - 1)
    giver: str = ""


class ColumnMap(msgspec.Struct):
    """All that the first rows have decided, so that later rows are read in the same way.

    Attributes:
        lists: The roles of the first list's columns, and then those of each joined one's.
        joins: For each joined list, the key column of the first list and of it, and a spelling.
        units: As in `Samples`.
        schema: The fields. It is empty only while the first rows are being mapped.
    """

    format: str
    flags: Flags
    lists: list[list[ColumnRole]]
    joins: list[tuple[str, str, str]] = []
    numbering: Numbering = Numbering()
    box_numbering: Numbering = Numbering()
    units: dict[str, int] = {}
    schema: tuple[Field, ...] = ()

    def numbering_of(self, key: str) -> Numbering:
        return self.box_numbering if key in (BOXES, BOX_LABELS) else self.numbering

    @property
    def uses(self) -> list[ColumnRole]:
        return [use for uses in self.lists for use in uses]

    @property
    def roles(self) -> dict[str, str]:
        """Each column's role by its name. Of two with one name, the first that is used counts."""
        roles: dict[str, str] = {}
        for use in self.uses:
            if roles.get(use.name, "skip") in ("skip", IMAGE):
                roles[use.name] = use.flag_role
        return roles
