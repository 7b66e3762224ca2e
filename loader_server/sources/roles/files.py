"""Which column names the image, and what further columns of paths are."""

from collections.abc import Sequence

from loader_client.protocol.fields import IMAGE
from loader_server.sources.roles.column_names import names_path
from loader_server.sources.roles.evidence import OPTIONAL_TEXT, Profile, Verdict, Verdicts
from loader_server.sources.roots import Root
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import SECOND

# The words that call a file a mask, and a target.
MASK_WORDS = frozenset(("mask", "label", "truth", "trimap", "matte"))
TARGET_WORDS = frozenset(("target", "output", "clean", "sharp", "hr", "hq", "high"))


def guess_image(free: Sequence[Profile], root: Root) -> Verdicts:
    def is_missing(column: Profile) -> bool:
        return not any(root.knows(clean_path(cell)) for cell in column.filled[:3])

    def rank(column: Profile) -> tuple[bool, bool]:
        is_second = not MASK_WORDS.isdisjoint(column.words) or {"target", "depth"} & {*column.words}
        return bool(is_second), is_missing(column)

    if images := [column for column in free if column.sort == "images"]:
        chosen = min(images, key=rank) if len(images) > 1 else images[0]
        return {chosen.at: Verdict(IMAGE, "its cells end as images do")}
    if named := [column for column in free if names_path(column.name)]:
        # Beside `image_id`, a bare `id` numbers the rows.
        named.sort(key=lambda column: column.words == ("id",))
        chosen = min(named, key=is_missing) if len(named) > 1 else named[0]
        return {chosen.at: Verdict(IMAGE, "its name says so")}
    if found := [column for column in free if column.sort == "text" and not is_missing(column)]:
        return {found[0].at: Verdict(IMAGE, "its cells name files")}
    return {0: Verdict(IMAGE, "it is the first")} if free and free[0].at == 0 else {}


def guess_files(free: Sequence[Profile], image: Profile, taken: set[str]) -> Verdicts:
    """What a lone second file holds is left to a look at the files."""
    paths = [column for column in free if column.sort == "images"]
    arrays = [column for column in free if column.sort == "arrays"]
    verdicts = {
        column.at: Verdict(OPTIONAL_TEXT, "it names the image again")
        for column in paths
        if all(map(_is_same_file, column.cells, image.cells)) and not _is_called_second(column)
    }
    others = [column for column in paths if column.at not in verdicts]
    depths = [column for column in (*others, *arrays) if "depth" in column.words][:1]
    others = [column for column in others if column not in depths]
    if depths and others and "depth" not in taken:
        verdicts[depths[0].at] = Verdict("depth", "its name says so")
    elif not others:
        others = depths or arrays * (len(free) == 1)
    named = [column for column in others if _is_called_second(column)]
    has_second = not taken.isdisjoint(("mask", "target_image"))
    for column in others:
        if len(others) == 1 and (column in depths or not has_second) or named == [column]:
            # Beside other labels, it may as well be the other eye's view or a pair to compare.
            is_sure = column in named or column in depths or len(free) == 1
            doubt = "is read as the image's mask or target"
            verdicts[column.at] = Verdict(SECOND, "it is a second path", "" if is_sure else doubt)
        else:
            doubt = "is one of several further columns of paths, and is not read"
            other = "mask" if MASK_WORDS & {*column.words} else "target_image"
            other = "text" if other in taken else other
            verdicts[column.at] = Verdict(OPTIONAL_TEXT, "it is a further path", doubt, other)
    return verdicts


def _is_called_second(column: Profile) -> bool:
    return not (MASK_WORDS | TARGET_WORDS).isdisjoint(column.words)


def _is_same_file(one: str, other: str) -> bool:
    short, long = sorted((clean_path(one), clean_path(other)), key=len)
    return f"/{long}".endswith(f"/{short}")
