"""The `ColumnMap`, which says how a source's columns become a sample's fields."""

from typing import Literal

import msgspec

from loader_client.protocol.fields import BOX_LABELS, BOXES, IMAGE, Field
from loader_server.fields.table import EXTRA_ROLES, PIXEL_ROLES
from loader_server.sources.column_flags import ColumnFlag
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.spec import Reading

FILE_ROLES = (*PIXEL_ROLES, SECOND)
# A sample has at most one file in each of these roles.
SINGLE_FILE_ROLES = tuple(role for role in FILE_ROLES if role not in EXTRA_ROLES)
# Only a rule gives these roles. Optional text is in a batch only if `fields=` names it.
OPTIONAL_TEXT, CLASS_NAME = "optional text", "class name"
# This is why a column is skipped whose name is a batch key.
NO_CELLS = "it has no cells"
# A store keeps such a role as `--column` spells it.
_AS_FLAG = {OPTIONAL_TEXT: "text", CLASS_NAME: "label"}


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


class ColumnRole(msgspec.Struct, frozen=True):
    """One column's role, and why it has it.

    Attributes:
        origin: A flag, `--like`, the format or a rule gave the role.
        alias: The name that a layout gives a column without one.
        unit: The unit that a layout gives its coordinates.
        is_signed: It holds flags of -1 and 1, which become 0 and 1.
        width: How many numbers each of its cells holds, if they are lists of one length.
        kind: What its cells were in the first rows, or `blank` if only its name has spoken for it.
        has_rival: It gives the splits, and the paths of the source's files tell several too.
        is_exact: Beside `values`, its whole numbers also get a field of their own.
    """

    name: str
    number: int
    role: str
    why: str
    origin: Literal["flag", "like", "format", "rule"] = "rule"
    alias: str = ""
    unit: str = ""
    is_signed: bool = False
    width: int = 0
    kind: str = ""
    has_rival: bool = False
    is_exact: bool = False

    @property
    def meaning(self) -> str:
        return self.alias or self.name

    @property
    def key(self) -> str:
        """The name of its field, if it holds files."""
        return self.name if self.role in EXTRA_ROLES else self.role

    @property
    def flag_role(self) -> str:
        return _AS_FLAG.get(self.role, self.role)


class Join(msgspec.Struct, frozen=True):
    """How a further list's rows are found: by which two columns, and in which spelling."""

    first_column: str
    joined_column: str
    spelling: str


class Numbering(msgspec.Struct, frozen=True):
    """How written classes become numbers.

    Attributes:
        by: A class keeps its `number`, gets the place of its `name` in `names`, or gets its place
            in the sorted `order` of all the names that the source turns out to have.
        names: The names that are known beforehand.
        span: For `number`, the lowest that is allowed and the one past the highest.
        giver: The flag that has named the classes, if one has.
    """

    by: Literal["number", "name", "order"] = "number"
    names: tuple[str, ...] = ()
    span: tuple[int, int] = (-(2**63), 2**63 - 1)
    giver: str = ""


class ColumnMap(msgspec.Struct, frozen=True):
    """All that the first rows have decided, so that later rows are read in the same way.

    Attributes:
        lists: The roles of the first list's columns, and then those of each joined one's.
        units: As in `Samples`.
        schema: The fields. It is empty only while the first rows are being mapped.
    """

    format: str
    flags: Flags
    lists: tuple[tuple[ColumnRole, ...], ...]
    joins: tuple[Join, ...] = ()
    numbering: Numbering = Numbering()
    box_numbering: Numbering = Numbering()
    units: dict[str, int] = {}
    schema: tuple[Field, ...] = ()

    def numbering_of(self, key: str) -> Numbering:
        return self.box_numbering if key in (BOXES, BOX_LABELS) else self.numbering

    @property
    def roles(self) -> dict[str, str]:
        """Each column's role by its name. Of two with one name, the first that is used counts."""
        roles: dict[str, str] = {}
        for column in (column for columns in self.lists for column in columns):
            if roles.get(column.name, "skip") in ("skip", IMAGE):
                roles[column.name] = column.flag_role
        return roles
