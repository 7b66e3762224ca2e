"""Which points the samples get, where the categories of COCO's JSON have different ones."""

from dataclasses import dataclass, field

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import listed
from loader_server.sources.request import Request

# The value of `--assume skeleton` that reads every category.
ALL = "all"


@dataclass(frozen=True)
class Skeletons:
    """
    Attributes:
        only: The id of the one category whose points are read.
        names: Empty where the skeletons differ.
        lacking: Where they differ, how many points each category lacks of the longest.
    """

    only: str | None = None
    names: list[str] = field(default_factory=list)
    lacking: dict[str, int] = field(default_factory=dict)


def choose(request: Request, found: dict[str, list[str]], classes: dict[str, str]) -> Skeletons:
    """`found` has the points' names and `classes` the categories', both by the categories' ids."""
    differ = len(set(map(tuple, found.values()))) > 1
    if only := _only(request, {classes[key]: key for key in found}, differ):
        return Skeletons(only, found[only])
    longest, like = max(map(len, found.values()), default=0), request.overrides.like
    if like and like.assumed.get("skeleton") == ALL and (theirs := like.field("landmarks")):
        differ |= not like.names("landmarks")
        longest = max(longest, theirs.shape[0])
    if differ:
        return Skeletons(lacking={key: longest - len(names) for key, names in found.items()})
    return Skeletons(names=next(iter(found.values()), []))


def _only(request: Request, ids: dict[str, str], differ: bool) -> str | None:
    file, names = printable(request.file), list(ids)
    if differ:
        doubt = (
            f"{file} has several skeletons ({listed(names[:9])}). All are read, so a "
            "landmark's meaning depends on the label, and flips need --landmark-scheme."
        )
        other = f"NAME for one, such as {printable(names[0], 40)}"
        request.assumed.settle("skeleton", ALL, doubt, other)
    if (wanted := request.assumed.get("skeleton") or ALL) not in (ALL, *names):
        raise LoaderError(
            f"{file} has no skeleton {printable(wanted)}. Give --assume skeleton one of "
            f"{listed([ALL, *names])}."
        )
    return ids.get(wanted)
