"""Columns without names that fit no layout: a split, an id and a class are sure, and no more."""

import itertools
from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources.roles import files, labels
from loader_server.sources.roles.advice import APART, as_flag
from loader_server.sources.roles.evidence import ID, NUMBERS, Profile, Verdict, Verdicts
from loader_server.sources.roles.geometry import role_for
from loader_server.sources.roles.overrides import column_flags
from loader_server.sources.table import Unclear


def guess_or_refuse(free: Sequence[Profile], image: Profile, where: str) -> Verdicts:
    """Words that may be a text or several cells in place of a class only get their warning."""
    paths = files.guess_files(free, image, set())
    verdicts = guess([column for column in free if column.at not in paths], image.at)
    if any(verdict.doubt and verdict.other not in ("text", APART) for verdict in verdicts.values()):
        raise unclear(verdicts, where)
    return paths | verdicts


def guess(free: Sequence[Profile], image: int) -> Verdicts:
    """The likeliest roles. Those with a doubt are only good for advice."""
    verdicts = labels.guess_split(free)
    rest = [column for column in free if column.at not in verdicts]
    if image > 0 and rest and rest[0].at == 0 and _counts_rows(rest[0], is_alone=len(rest) == 1):
        verdicts[rest.pop(0).at] = Verdict(ID, "it stands before the path, and numbers the rows")
    verdicts |= _guess_class(rest)
    others = [column for column in rest if column.at not in verdicts]
    role = role_for(len(others), NUMBERS) if len(others) > 2 else NUMBERS
    box = _four_in_a_row(others) if len(others) > 4 else []
    for column in others:
        own = ("box" if column in box else NUMBERS) if box else role
        own = own if column.content == "numbers" else "skip"
        verdicts[column.at] = Verdict(own, "it has no name", "is no sure reading")
    return verdicts


def _four_in_a_row(columns: list[Profile]) -> list[Profile]:
    """Numbers that other columns set apart from the rest, as in `x, y, x, y, cat, 640, 480`."""
    numeric = enumerate(column for column in columns if column.content == "numbers")
    groups = itertools.groupby(numeric, lambda each: each[1].at - each[0])
    runs = ([column for _, column in run] for _, run in groups)
    return next((run for run in runs if len(run) == 4), [])


def _guess_class(columns: list[Profile]) -> Verdicts:
    """The first words, or else a whole number at either end that no x y pair needs."""
    if words := [column for column in columns if column.content != "numbers"]:
        return {words[0].at: labels.guess_only_text(words[0])}
    ends = [columns[0], columns[-1]] if len(columns) % 2 else []
    if wholes := [column for column in ends if not column.has_fractions]:
        label = min(wholes, key=lambda column: np.nan_to_num(column.numbers).max())
        return {label.at: Verdict("label", "it is the one whole number left over")}
    return {}


def _counts_rows(column: Profile, is_alone: bool) -> bool:
    """Beside the path alone, numbers that differ may be classes unless they count up."""
    if column.has_fractions or not column.is_distinct:
        return False
    return not is_alone or column.content == "numbers" and bool((np.diff(column.numbers) > 0).all())


def unclear(verdicts: Verdicts, where: str, may_be_points: bool = False) -> LoaderError:
    """The error for columns without names that could be several things."""
    roles = {at: as_flag(each.role) for at, each in verdicts.items()}
    flags = " ".join(
        column_flags([(at, "") for at in sorted(roles) if roles[at] == role], role)
        for role in dict.fromkeys(roles[at] for at in sorted(roles))
    )
    if "box" in roles.values():
        flags += " --assume box=xyxy (or xywh, or cxcywh)"
    as_pairs = "--format points if they are x y pairs, or " if may_be_points else ""
    return Unclear(
        f"{where}: the {len(roles)} cells beside the path could be several things. Add a header "
        f"row that names them, or give their roles by number, as in {flags}. Pass {as_pairs}"
        "--format class if they are one name."
    )
