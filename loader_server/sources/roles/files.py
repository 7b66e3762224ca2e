"""Which column names the image, and what further columns of paths are."""

from collections.abc import Sequence

from loader_client.protocol.fields import IMAGE
from loader_server.sources.column_names import names_path
from loader_server.sources.roles.evidence import OPTIONAL_TEXT, Profile, Verdict, Verdicts
from loader_server.sources.roles.vocabulary import INPUT_WORDS, MASK_WORDS, TARGET_WORDS
from loader_server.sources.roots import Root
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import SECOND

_INPUT_WORDS = INPUT_WORDS | {"source"}
_NO_IMAGE = MASK_WORDS | {"target", "depth"}
_SECOND = Verdict(SECOND, "it is a second path")


def guess_image(free: Sequence[Profile], root: Root) -> Verdicts:
    if images := [column for column in free if column.content == "images"]:
        return _choose_image(_likeliest(images, root))
    if named := [column for column in free if names_path(column.name)]:
        # Beside `image_id`, a bare `id` numbers the rows.
        named.sort(key=lambda column: column.words == ("id",))
        chosen = min(named, key=lambda x: _is_missing(x, root)) if named[1:] else named[0]
        return {chosen.at: Verdict(IMAGE, "its name says so")}
    for column in free:
        if column.content == "text" and not _is_missing(column, root):
            return {column.at: Verdict(IMAGE, "its cells name files")}
    return {0: Verdict(IMAGE, "it is the first")} if free and free[0].at == 0 else {}


def _is_missing(column: Profile, root: Root) -> bool:
    return not any(root.knows(clean_path(cell)) for cell in column.filled[:3])


def _likeliest(images: list[Profile], root: Root) -> list[Profile]:
    """Those that are not called a second file, and then those whose files are there."""
    if len(images) == 1:  # Ranking looks for files.
        return images
    ranks = [(not _NO_IMAGE.isdisjoint(x.words), _is_missing(x, root)) for x in images]
    return [column for column, rank in zip(images, ranks, strict=True) if rank == min(ranks)]


def _choose_image(equals: list[Profile]) -> Verdicts:
    """A list's first one is meant. A shard's order is often only that of the alphabet."""
    first, verdict = equals[0], Verdict(IMAGE, "its cells end as images do", other="target_image")
    inputs = [column for column in equals if not _INPUT_WORDS.isdisjoint(column.words)]
    if not first.holds_files:
        is_swapped = inputs and first not in inputs and _is_called_second(first)
        doubt = "is read as the image, though it is called a target" if is_swapped else ""
        return {first.at: verdict._replace(doubt=doubt)}
    plain = [column for column in equals if not _is_called_second(column)]
    called = [column for column in equals if column.words in (("image",), ("img",))]
    chosen, *others = called[:1] or inputs or plain or equals
    doubt = "is read as the image, as it comes first" if others else ""
    return {chosen.at: verdict._replace(doubt=doubt)}


def guess_files(free: Sequence[Profile], image: Profile, taken: set[str]) -> Verdicts:
    """What a lone second file holds is left to a look at the files."""
    paths, arrays = ([x for x in free if x.content == sort] for sort in ("images", "arrays"))
    again = Verdict(OPTIONAL_TEXT, "it names the image again")
    verdicts = {column.at: again for column in paths if _repeats(column, image)}
    others = [column for column in paths if column.at not in verdicts]
    return verdicts | _further_files(others, arrays, taken, is_alone=len(free) == 1)


def _further_files(
    paths: list[Profile], arrays: list[Profile], taken: set[str], is_alone: bool
) -> Verdicts:
    """A depth may stand beside the second file. `is_alone` says that there is no other label."""
    depth = next((column for column in (*paths, *arrays) if "depth" in column.words), None)
    if depth is None:
        return _choose_second(paths or (arrays if is_alone else []), taken, is_alone)
    if not (others := [column for column in paths if column is not depth]):
        return {depth.at: _SECOND}
    verdicts = {} if "depth" in taken else {depth.at: Verdict("depth", "its name says so")}
    return verdicts | _choose_second(others, taken, is_alone)


def _choose_second(columns: list[Profile], taken: set[str], is_alone: bool) -> Verdicts:
    verdicts = {column.at: _unread(column, taken) for column in columns}
    named = list(filter(_is_called_second, columns))
    if len(named) == 1:
        verdicts[named[0].at] = _SECOND
    elif len(columns) == 1 and taken.isdisjoint(("mask", "target_image")):
        # Beside other labels, it may as well be the other eye's view or a pair to compare.
        doubt = "" if is_alone else "is read as the image's mask or target"
        verdicts[columns[0].at] = _SECOND._replace(doubt=doubt)
    return verdicts


def _unread(column: Profile, taken: set[str]) -> Verdict:
    doubt = "is one of several further columns of paths, and is not read"
    other = "mask" if MASK_WORDS & {*column.words} else "target_image"
    return Verdict(
        OPTIONAL_TEXT, "it is a further path", doubt, "text" if other in taken else other
    )


def _repeats(column: Profile, image: Profile) -> bool:
    may_repeat = not column.holds_files and not _is_called_second(column)
    return may_repeat and all(map(_is_same_file, column.cells, image.cells))


def _is_called_second(column: Profile) -> bool:
    return not (MASK_WORDS | TARGET_WORDS).isdisjoint(column.words)


def _is_same_file(one: str, other: str) -> bool:
    short, long = sorted((clean_path(one), clean_path(other)), key=len)
    return f"/{long}".endswith(f"/{short}")
