"""The warnings of doubtful roles, with the flags that confirm each reading or change it."""

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import RESERVED
from loader_server.sources.column_names import listed
from loader_server.sources.roles.evidence import ID, NUMBERS, OPTIONAL_TEXT, Roles
from loader_server.sources.roles.overrides import column_flags
from loader_server.sources.table import FILE_KEYS, SECOND, Doubt

# The roles that only one column can have.
SINGLE = (IMAGE, *FILE_KEYS, "label", "split")
# In the place of another role.
APART = (
    "part all cells alike, and give their roles by number and no --format, as in "
    "--column 2=label --column 3=skip"
)
_AS_FLAG = {NUMBERS: "values", OPTIONAL_TEXT: "skip", ID: "skip", SECOND: "target_image"}


def as_flag(role: str) -> str:
    """How `--column` confirms it, as some roles come only from a guess."""
    return _AS_FLAG.get(role, role)


def doubts_of(roles: Roles) -> dict[Doubt, str]:
    """Each with the flags that confirm its reading. Columns with the same doubt share one."""
    groups: dict[tuple[str, str, str], list[tuple[int, str]]] = {}
    for at, verdict in sorted(roles.verdicts.items()):
        if verdict.doubt:
            key = verdict.doubt, as_flag(verdict.role), verdict.other
            groups.setdefault(key, []).append((at, roles.columns[at].name))
    doubts = {}
    for (text, role, other), columns in groups.items():
        said = f"{roles.sheet.opening}: {_subject(columns)} {printable(text)}."
        doubts[Doubt(said, _changing(columns, other))] = column_flags(columns, role)
    return doubts


def _subject(columns: list[tuple[int, str]]) -> str:
    shown = [name or str(at + 1) for at, name in columns]
    if len(shown) == 1:
        return f"the column {listed(shown)}"
    named = listed(shown) if len(shown) < 7 else printable(f"{shown[0]} to {shown[-1]}")
    return f"each of the columns {named}"


def _changing(columns: list[tuple[int, str]], other: str) -> str:
    if other == APART:
        return other
    flags = column_flags(columns[:1] if other in SINGLE else columns, other)
    if other == "text" and columns[0][1] in RESERVED:
        flags = "--column caption=text, once you have renamed the column to caption"
    return f"another role, as in {flags}" if other else ""
