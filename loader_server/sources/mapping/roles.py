"""Give each column its role: as a flag or the format states it, or else by its name and cells."""

import re

import numpy as np
from msgspec.structs import replace

from loader_client.protocol import fields as keys
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOXES, IMAGE, IMAGE_ID, TEXT
from loader_client.protocol.urls import is_url
from loader_server.fields.table import BARRED_TO_EXTRAS, EXTRA_ROLES, RESERVED, ROLES, second_files
from loader_server.sources import notation
from loader_server.sources.mapping import cells, coordinates
from loader_server.sources.mapping.cells import LISTS
from loader_server.sources.mapping.column_map import CLASS_NAME, FILE_ROLES, OPTIONAL_TEXT, Flags
from loader_server.sources.mapping.columns import Columns, Series, flags_for, give, unclear
from loader_server.sources.notation import is_split, names_class, names_path, says_only, split_in
from loader_server.sources.reading.rows import FILE, OBJECTS, SECOND, Hint
from loader_server.sources.spec import Reading

CROWD = re.compile(r"(?i)(is.?)?(crowd|difficult|group.?of)|ignore")
# Only one column of a source can have each of these roles.
SINGLE_ROLES = (*(role for role in FILE_ROLES if role not in EXTRA_ROLES), "label", "split", BOXES)
_NO_CELLS = "it has no cells"
_OF_A_SPLIT = {"is", "in", "for", "flag", "set", "split"}
_SECOND_WORDS = notation.MASK_WORDS | notation.TARGET_WORDS | notation.CONTROL_WORDS | {"depth"}
_PLURAL = re.compile(r"(?i)tag|(label|classe|categorie|target|genre|attribute|keyword|finding)s")
_OTHER_FILE = re.compile(r"(?i)\.(txt|json|xml|csv|pts|mat|npz|pkl|pth?|h5|nii|gz|dcm|exr|flo)$")
_PREFIXED_CLASS = re.compile(r"(?!(is|has|n|id|count|pred\w*) ).* label( (id|name|text|str))?")
_CAPTION = re.compile(
    r"(caption|text|txt|desc|description|prompt|sentence|title|summary|comment|question|answer"
    r"|transcript|transcription|report|alt)s?"
)
_ASIDE = re.compile(
    r"(?i)source|url|link|note|remark|comment|licen|author|annotator|photogr|date|time|created|"
    r"updated|hash|md5|sha\d|(\b|_)id\b"
)
# Fewer names than this are classes even if they do not repeat, as in a short list.
_FEW_CLASSES = 12


def give_stated(columns: Columns, is_joined: bool) -> None:
    """Give the roles that `--column`, `--like` and the format state, and find the image."""
    flags, names = columns.flags, [column.name for column in columns]
    named = {columns[i]: x.role for x in flags.columns for i in x.matched(names, x.role == IMAGE)}
    # The numbers of a joined list without a header mean other columns than those of `--like`.
    like = flags.like if columns.has_header or not is_joined else None
    stated = {x: x.hint.role for x in columns if x.hint.role not in ("", OBJECTS)}
    for wishes, origin, why in (
        (named, "flag", "--column says so"),
        (_liked(columns, like) if like else {}, "like", "--like says so"),
        (stated, "format", "its format says so"),
    ):
        taken = {column.use.role for column in columns} & {*SINGLE_ROLES, "box"}
        for column, role in wishes.items():
            if not column.use.role and (role not in taken or origin == "like"):
                give([column], "skip" if role in taken else role, why, origin)
    if not columns.having(IMAGE):
        give([_image(columns)], IMAGE, "it names the images")
    # A glob leaves the image alone, so that '*=skip' means all the others.
    kept = {*columns.having(IMAGE), *(x for x in columns if x.hint.role in ("skip", "name"))}
    for flag in flags.columns:
        matched = (columns[index] for index in flag.matched(names))
        give((x for x in matched if x not in kept), flag.role, "--column says so", "flag")


def their_roles(like: Reading) -> dict[str, str]:
    """Return the roles of its columns, or as many of them as its schema tells."""
    lists = (field for field in like.schema if field.name in ("attributes", "values"))
    roles = {name: field.name for field in lists for name in field.names if not name.isdigit()}
    return like.roles or roles | {field.name: TEXT for field in like.schema if field.kind == TEXT}


def _liked(columns: Columns, like: Reading) -> dict[Series, str]:
    """Return the roles that `--like` gives, but not those that a format or a layout gives too."""
    theirs = their_roles(like) if columns.has_header or like.format == "csv" else {}
    spelled = {name.casefold(): name for name in theirs} | {name: name for name in theirs}
    files, liked = list(second_files(like.schema, theirs).names), {}
    for column in columns:
        name = spelled.get(column.name) or spelled.get(column.name.casefold())
        if name is None or theirs[name] == IMAGE_ID or column.hint.role and theirs[name] != "skip":
            continue
        # A lone second file stays open, so that `--mask-values` can overrule its kind.
        liked[column] = SECOND if [theirs[name]] == files else theirs[name]
        if theirs[name] == TEXT and (field := like.field(name)) and field.is_optional:
            liked[column] = OPTIONAL_TEXT
    return liked


def _has_urls(column: Series) -> bool:
    return any(map(is_url, column.paths(1)))


def _image(columns: Columns) -> Series:
    paths = columns.free("file") or columns.free("path")
    paths = [column for column in paths if not _has_urls(column)] or paths
    called = [column for column in paths if column.words == (IMAGE,)]
    inputs = [column for column in paths if not notation.INPUT_WORDS.isdisjoint(column.words)]
    found = [column for column in paths if _SECOND_WORDS.isdisjoint(column.words)] or paths
    # The order of a shard's members is often only that of the alphabet.
    if columns.free("file") and len(found := called or inputs or found) > 1:
        raise unclear(found, "could each be the image", flags_for(found[:1], IMAGE))
    ids = [column for column in columns.free("text", "number") if names_path(column.name)]
    # Beside `image_id`, a bare `id` only numbers the rows.
    found += sorted(ids, key=lambda column: (column.words == ("id",), column.kind != "text"))
    found += [column for column in columns.free("text", "number") if column.use.number == 1]
    if not found:
        raise unclear(columns, "may name no images", "--column NAME=image")
    return found[0]


def give_by_names(columns: Columns) -> None:
    """Apply the rules in their order. Each takes what the earlier ones have left."""
    _give_objects(columns)
    _give_files(columns)
    coordinates.give_box(columns)
    coordinates.give_points(columns)
    if columns.having(BOXES) or columns.flags.groups_boxes:
        ids = (column for column in columns.free("number", "text") if column.name == IMAGE_ID)
        give(ids, IMAGE_ID, "a detector's targets have it")
    _give_split(columns)
    if not columns.having("label"):
        _give_named_class(columns)
    coordinates.refuse_others(columns)
    _give_rest(columns)


def _give_objects(columns: Columns) -> None:
    """Find a list of boxes, and the lists beside it that say more of each box."""
    called = [x for x in columns.free() if "box" in notation.words(x.name.rpartition(".")[2])]
    empty = [x for x in called if x.kind == "blank" and x.array.type.num_fields and "." in x.name]
    listed = [column for column in called if column.kind == "lists"] + empty
    for column in listed or [x for x in called if x.hint.role == OBJECTS]:
        give([column], BOXES, "it lists boxes", "format" if column.hint.role else "rule")
    for boxes in columns.having(BOXES):
        prefix = boxes.name[: boxes.name.rfind(".") + 1]
        flagged = [column for column in columns.having("label") if column.kind in LISTS]
        give(flagged, BOX_LABELS, "it has a class for each box", "flag")
        siblings = [column for column in columns.free() if column.name.startswith(prefix)]
        for column in siblings if prefix else columns.free(*LISTS):
            name, is_stated = column.name.rpartition(".")[2], column.hint.role == OBJECTS
            fits = {
                BOX_LABELS: names_class(name) or says_only(name, "name"),
                BOX_CROWD: CROWD.fullmatch(name),
                keys.BOX_LANDMARKS: says_only(name, "point"),
                keys.BOX_MASKS: is_stated and name == "mask",
                "skip": is_stated or says_only(name, "id", "area", "mask"),
            }
            if not (role := next(filter(fits.get, fits), None)):
                raise unclear([column], "may say more of each box than we read", "skip", BOX_LABELS)
            give([column], role, "it belongs to a list of boxes", "format" if is_stated else "rule")


def _give_files(columns: Columns) -> None:
    """Give the roles of further files. What a lone one holds is left to a look at it."""
    image = columns.having(IMAGE)[0]
    # A shard holds its files, so a path or a URL there only tells where one came from.
    kinds = ["file"] if image.kind == "file" and not image.hint.role else ["file", "path"]
    paths = [column for column in columns.free(*kinds) if _has_urls(column) == _has_urls(image)]
    depths = [column for column in paths if "depth" in column.words]
    if len(depths) == 1 and (len(paths) > 1 or columns.having(*FILE_ROLES[1:])):
        give(depths, "depth", "its name says so")
        paths.remove(depths[0])
    open_roles = [role for role in ("mask", "target_image") if not columns.having(role, SECOND)]
    # A column such as `path` beside `filename` may name the image again.
    is_alone = open_roles[1:] and all(x in paths and not names_path(x.name) for x in columns.free())
    is_plain = all(_SECOND_WORDS & {*column.words} or column.kind == "file" for column in paths)
    if len(paths) == 1 and (is_alone or is_plain):
        give(paths, SECOND, "it names a second file")
    elif paths:
        fixes = [*(flags_for(paths[:1], role, paths[1:]) for role in open_roles), *EXTRA_ROLES]
        raise unclear(paths, "may name masks, targets or other pixels", *fixes, "skip")


def _give_split(columns: Columns) -> None:
    """Find the column of splits. Without one, refuse any flag whose name speaks of a split."""
    found = (x for x in columns.free("text", "number") if holds_splits(x))
    if not columns.having("split") and (column := next(found, None)):
        give([column], "split", "its name or its cells say so")
    given = columns.having("split")
    has_split_column = any(split_in(column.name) is None for column in given)
    for column in () if has_split_column else columns.free("truth", "number"):
        # `train`, `train_station` and `covid_test` say what an image shows.
        said = notation.tokens(column.name)
        is_plain = _OF_A_SPLIT.intersection(said) or len(said) == 1 and said != ["train"]
        is_called = is_plain and split_in(column.name) is not None
        if (is_called or notation.names_split(column.name)) and column.holds_only(0, 1):
            fixes = ["split"] if is_called and not given else []
            raise unclear([column], "may tell the split", *fixes, "attributes")


def holds_splits(column: Series) -> bool:
    """Return whether it is called a split, or holds splits of which one is a word such as `val`."""
    first = [cell for cell in column.texts(0, 20) if cell.lower() not in notation.BLANKS]
    if notation.names_split(column.name) or first and all(split_in(x) is None for x in first):
        return notation.names_split(column.name)
    written = [cell for cell in column.distinct if cell.lower() not in notation.BLANKS]
    if names_class(column.name):  # A train may be a class, but not the only one.
        return all(map(is_split, written)) and len(written) > 1
    found = [split_in(cell) for cell in written]
    has_several = len({*found} - {None}) > 1 and 2 * found.count(None) <= len(found)
    is_clear = all(map(is_split, written)) or has_several and not column.name.isdigit()
    return is_clear and any(map(is_split, written))


def _give_named_class(columns: Columns) -> None:
    """Find the column that is called a class, with any other that names its numbers."""
    # The first samples of shards may be those of a split without labels.
    blank = [x for x in columns.free("blank") if x.rows.is_shard and not x.array.type.num_fields]
    free = columns.free("text", "truth", "number", *LISTS) + blank
    found = [column for column in free if names_class(column.name)]
    found = found or [x for x in free if _PREFIXED_CLASS.fullmatch(" ".join(x.words))]
    numbers = [column for column in found if column.kind == "number"]
    texts = [x for x in free if x.kind == "text" and (x in found or x.words == ("name",))]
    if len(numbers) == 1 and texts and {*found} <= {*numbers, texts[0]}:
        pairs = set(zip(numbers[0].texts(), texts[0].texts(), strict=True))
        named = [number for number, name in pairs if number and name]
        if len(named) == len(set(named)) and not numbers[0].has_fractions:
            give(numbers, "label", "its name says so")
            give(texts[:1], CLASS_NAME, f"it names each number of {numbers[0].name}")
            return
    if len(found) == 1:
        give_class(found[0], columns.flags, "its name says so")
    elif not all(x in numbers and (x.holds_only(0, 1) or x.has_fractions) for x in found):
        raise unclear(found, "could each be the class", flags_for(found[:1], "label", found[1:]))


def give_class(column: Series, flags: Flags, why: str) -> None:
    """Give a column that holds a sample's classes the role that fits its cells."""
    role, is_text, doubt = "label", column.kind == "text", ""
    if column.kind in LISTS:
        role = "tags" if column.kind == "names" else _role_of_lists(column)
    elif column.kind == "number" and column.has_fractions and not _has_marks(column, "[ ,]"):
        role = "values"
    elif not (flags.classes or flags.like or flags.format == "class"):
        if column.kind == "number" and np.unique(column.known).tolist() == [-1, 1]:
            raise unclear([column], "may be a flag, or a class with gaps", "attributes", "label")
        names = column.distinct
        is_short = len(names) < _FEW_CLASSES and all(len(name.split()) < 4 for name in names)
        paths = (notation.PATH_END.search(name) or _OTHER_FILE.search(name) for name in names)
        if has_several_names(column):
            doubt = "may hold several names in a cell"
        elif is_text and ("file" in column.words or any(paths)):
            doubt = "may name files"
        elif is_text and 2 * len(names) > len(column.rows) and not is_short:
            doubt = "may be no class, as its cells hardly repeat"
    if doubt:
        raise unclear([column], doubt, "tags", TEXT, "label" if is_text else "skip")
    give([column], role, why)


def _has_marks(column: Series, marks: str) -> bool:
    """Return whether a number is written with such marks, unless the file has decimal commas."""
    is_open = column.hint.is_written and column.hint.decimal != "comma"
    return is_open and column.has_match(rf"\d{marks}\d")


def _role_of_lists(column: Series) -> str:
    """Return the role of lists of numbers that stand in the place of a class."""
    is_even, has_fractions = not column.parsed[1].any(), (np.modf(column.items()[1])[0] > 0).any()
    if has_fractions and is_even and np.allclose(column.known.sum(axis=1), 1, atol=0.02):
        return "values"
    if column.kind == "lists":
        raise unclear([column], "hold lists of lists", "skip")
    if has_fractions or column.hint.is_written and column.distinct[0][0] not in "[(":
        fixes = coordinates.fitting_roles([column])
        raise unclear([column], "hold several numbers", *fixes, "tags")
    is_flags = is_even and column.known.shape[1] > 1 and column.holds_only(0, 1)
    return "attributes" if is_flags else "tags"


def has_several_names(column: Series) -> bool:
    is_single = column.kind == "text" and not _PLURAL.search(column.name)
    marks = re.compile(r"[|;\t]|,\S" if is_single else r"[|;,\s]")
    return any(marks.search(cell.strip()) for cell in column.distinct)


def _give_rest(columns: Columns) -> None:
    """Make numbers flags or values. A list's text is in a batch only if `fields=` asks for it."""
    unnamed = [x for x in columns.free() if re.fullmatch(r"(?i)(unnamed\b.*)?", x.name.strip())]
    empty = [x for x in columns.free("blank") if x.name in RESERVED or x.array.type == FILE]
    give(unnamed, "skip", "it has no name")
    give(empty, "skip", _NO_CELLS)
    is_lone = len({*columns} - {*columns.free("blank"), *columns.having("skip")}) == 2
    for column in columns.free():
        kind, hint, is_shard = column.kind, column.hint, column.rows.is_shard
        is_caption = any(map(_CAPTION.fullmatch, notation.tokens(column.name)))
        is_part = kind in LISTS and column.name not in column.rows.table.column_names
        if is_part or kind in ("other", "lists"):
            raise unclear([column], "may hold labels that we cannot read", "skip")
        is_text = is_shard or is_caption or hint.is_served and kind == "text"
        if is_lone and not is_text and kind in ("text", "truth", "names"):
            give_class(column, columns.flags, "it is the only label")
        elif kind in ("number", "truth", "numbers"):
            _give_numbers(column, columns.flags)
        elif is_shard or is_caption and (is_lone or not hint.is_written):
            give([column], TEXT, "it holds text")
        elif kind == "text" and any(map(_OTHER_FILE.search, column.texts(0, 20))):
            raise unclear([column], "may name label files, which we do not read", "skip", TEXT)
        elif hint.is_served:
            give([column], TEXT, "it holds text")
        elif _spells_numbers(column):
            raise unclear([column], "hold numbers as strings", "values", TEXT, "skip")
        else:
            why = "it holds other text, which fields= or --column can ask for"
            give([column], "skip" if columns.flags.like else OPTIONAL_TEXT, why)
    # A list with nothing to train on but values may have its class among the words that repeat.
    # A flag that never changes, such as an annotator's number, is nothing to train on.
    others = columns.having(IMAGE, "skip", "split", "values", OPTIONAL_TEXT)
    others += [x for x in columns.having("attributes") if x.holds_only(0) or x.holds_only(1)]
    texts = columns.having(OPTIONAL_TEXT) if len(others) == len(columns) else []
    texts = [column for column in texts if not _ASIDE.search(column.name)]
    if found := [x for x in texts if 1 < len(x.distinct) < cells.is_filled(x.array).sum()]:
        raise unclear(found, "may hold the class", flags_for(found[:1], "label"), "skip")


def _spells_numbers(column: Series) -> bool:
    kind = cells.kind_of(column.array, Hint(is_written=True))
    return kind in ("number", "truth") and not names_path(column.name)


def _give_numbers(column: Series, flags: Flags) -> None:
    if (name := column.name.strip().lower()) in ("id", "index"):
        is_large = name == "id" and (abs(column.known) > 2**24).any() and not flags.like
        exact = TEXT if np.any(column.wholes[1:]) else "integer"
        give([column], exact if is_large else "skip", "it numbers the rows")
    elif column.hint.is_written and _CAPTION.fullmatch("".join(column.words[-1:])):
        raise unclear([column], "are called a text, but the cells are numbers", TEXT, "values")
    elif column.kind == "numbers" and column.parsed[1].any():
        raise unclear([column], "hold lists of several lengths", "tags", TEXT, "skip")
    elif column.holds_only(0, 1) or column.holds_only(-1, 1):
        give([column], "attributes", "its cells are flags")
    elif column.kind == "number" and _has_marks(column, " "):
        raise unclear([column], "may hold several numbers in a cell", "values", TEXT)
    else:
        give([column], "values", "its cells are numbers")


def finish(columns: Columns) -> None:
    """Check the roles against each other and against the cells, and note what those tell."""
    labels, like = columns.having("label"), columns.flags.like
    if sorted(column.kind for column in labels) == ["number", "text"]:
        (names,) = (column for column in labels if column.kind == "text")
        give([names], CLASS_NAME, "it names the classes", names.use.origin)
    for role in SINGLE_ROLES:
        if len(rivals := columns.having(role)) > 1:
            others = [*EXTRA_ROLES, "skip"] if role in FILE_ROLES else ["skip"]
            fixes = (flags_for(rivals[1:], other) for other in others)
            raise unclear(rivals, f"have the role {role}, which only one can have", *fixes)
    for column in columns:
        use, role, name = column.use, column.use.role, column.name
        is_taken = name in (*BARRED_TO_EXTRAS, SECOND) or name in RESERVED and columns.having(name)
        is_named = role in (TEXT, OPTIONAL_TEXT, "integer", "array")
        if is_named and name in RESERVED or role in EXTRA_ROLES and is_taken:
            raise unclear([column], "cannot be served under the name of a batch key", "skip")
        is_opaque = column.holds_bytes or column.kind == "other" and role in ROLES
        if is_opaque and role not in ("skip", *(FILE_ROLES if column.kind == "file" else ())):
            raise unclear([column], f"cannot be read as {role}", "skip")
        if role == "attributes":
            use = replace(use, is_signed=column.holds_only(-1, 1) and not column.holds_only(1))
        elif role == "values" and name not in RESERVED and not use.alias:
            is_whole = column.is_rounded and not np.any(column.wholes[1:])
            use = replace(use, is_exact=bool(like.field(name)) if like else is_whole)
        elif role == "split":
            use = replace(use, has_rival=len(set(column.rows.named_splits.values())) > 1)
        is_listed = column.kind in cells.NUMBER_LISTS
        if is_listed and role in ("landmarks", "box", "values", "attributes"):
            use = replace(use, width=column.parsed[0].shape[1])
        if role not in (IMAGE, "skip") or use.why == _NO_CELLS:
            use = replace(use, kind="blank" if column.is_empty else column.kind)
        column.use = use
