"""`--like`: how other data was read."""

from collections.abc import Sequence

import msgspec

from loader_client.protocol.fields import IMAGE_ID, TEXT, Field
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import ROLES
from loader_server.sources.column_names import are_numbers
from loader_server.sources.table import FILE_KEYS

NAMED_COLUMNS = ("attributes", "values")


class Reading(msgspec.Struct, frozen=True):
    """How a list was read.

    Attributes:
        roles: `Table.roles`, in its order. Empty if the columns are not known.
        assumed: As `--assume` would say it.
    """

    format: str
    roles: dict[str, str]
    schema: tuple[Field, ...]
    mirror: Mirror
    assumed: dict[str, str] = {}

    def field(self, name: str) -> Field | None:
        return next((field for field in self.schema if field.name == name), None)

    def names(self, key: str) -> list[str]:
        """Of that field's classes, columns or points, if they are more than numbers."""
        names = list(field.names) if (field := self.field(key)) else []
        return [] if are_numbers(names) else names

    @property
    def file_keys(self) -> list[str]:
        return [field.name for field in self.schema if field.name in FILE_KEYS]

    @property
    def column_roles(self) -> dict[str, str]:
        """`roles`, or else as many of them as the schema tells."""
        if self.roles:
            return self.roles
        roles: dict[str, str] = {}
        for field in self.schema:
            if field.name == IMAGE_ID:  # It may come from no column.
                continue
            if field.name in NAMED_COLUMNS:
                roles |= {name: field.name for name in field.names if not name.isdigit()}
            elif field.kind == TEXT:
                roles[field.name] = "text"
            elif field.name not in ROLES and (field.dtype, field.shape) == ("int64", ()):
                roles.setdefault(field.name, "integer")
        return roles

    def spelled(self, names: Sequence[str]) -> list[str]:
        """The names, each in the letter case that it has there."""
        roles = self.column_roles
        theirs = {name.casefold(): name for name in roles if name not in names}
        return [name if name in roles else theirs.get(name.casefold(), name) for name in names]

    def roles_of(self, names: Sequence[str]) -> dict[int, str]:
        roles = self.column_roles
        return {at: roles[name] for at, name in enumerate(self.spelled(names)) if name in roles}
