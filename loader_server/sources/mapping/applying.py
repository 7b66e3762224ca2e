"""Apply a `ColumnMap` to rows, which gives their samples."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol import arrow_sizes, limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LABELS, BOXES, IMAGE, IMAGE_ID, SPLITS, TEXT
from loader_server.fields.classes import BLANK_CLASS
from loader_server.fields.table import EXTRA_ROLES, ROLES
from loader_server.sources import notation
from loader_server.sources.mapping import cells, classes, geometry, roles
from loader_server.sources.mapping.column_map import FILE_ROLES, OPTIONAL_TEXT, ColumnMap
from loader_server.sources.mapping.columns import Columns, Series, flags_for, numbers_of, unclear
from loader_server.sources.reading.rows import SECOND, Hint
from loader_server.sources.samples import Samples, object_array
from loader_server.sources.spec import ColumnFlag, Reading
from loader_server.storage.roots import stem_of

_MOST_TAG_FLAGS = 1 << 30
# Only one of several joined lists may give each of these.
_ONCE = (*roles.SINGLE_ROLES, "box", "landmarks")
# These are the ways to write an image's name, from the most exact one.
SPELLINGS: dict[str, Callable[[str], str]] = {"path": os.path.normpath}
SPELLINGS["stem"] = lambda path: stem_of(os.path.normpath(path))


class Mapper:
    """Turns batches of rows into samples, by a `ColumnMap` and the lists that are joined."""

    def __init__(self, column_map: ColumnMap, joined: Sequence[Columns]) -> None:
        self.column_map, self._files = column_map, [x[0].rows.files[0] for x in joined]
        self._joined = list(map(_JoinedList, joined, column_map.joins))

    def bind(self, columns: Columns, starts_shard: bool = False) -> Columns:
        """Return these columns and the joined ones with their roles, and a row for each sample."""
        columns = _aligned(self.column_map, columns, starts_shard)
        first = list(columns)
        for joined in self._joined:
            joined.add_to(columns, first)
        boxes = [] if columns.flags.groups_boxes else columns.having(BOXES)
        return geometry.exploded(columns) if boxes and boxes[0].hint.is_exploded else columns

    def samples_of(self, columns: Columns) -> Samples:
        column_map, flags = self.column_map, self.column_map.flags
        samples = _with_files(columns)
        samples.units = column_map.units
        _add_texts(samples, columns, column_map)
        _add_numbers(samples, columns, column_map)
        _add_splits(samples, columns)
        if flags.groups_boxes and columns.having("box") and not columns.having(BOXES):
            samples = geometry.grouped(samples, columns, column_map)
        else:
            _add_labels(samples, columns, column_map)
        where = printable(samples.files[0])
        if flags.per_image and not samples.boxes:
            raise LoaderError(
                f"{where} gives no boxes, which --per-image asks for. Name their columns, as in "
                "--column 2-5=box, or leave that flag out."
            )
        if flags.like:
            _fit_like(samples, columns, flags.like)
        shapes = {key: column.shape[1:] for key, column in samples.columns.items()}
        theirs = flags.like and flags.like.field(BOXES)
        for field in [theirs, *column_map.schema] if theirs else column_map.schema:
            if field.name == BOXES and samples.boxes:
                shapes[BOXES] = (field.shape[0], samples.boxes.num_points)
            if shapes.get(field.name, field.shape) != field.shape and samples.is_usable.any():
                whose = "the data of --like" if field is theirs else "the first shard"
                raise LoaderError(
                    f"{where} has another count of points or numbers in its "
                    f"{printable(field.name)} than {whose}. Correct it, or leave it out."
                )
        for key in samples.blanks if self._files else ():
            samples.blanks[key] += f" Its row may be missing in {notation.listed(self._files)}."
        return samples


def _with_files(columns: Columns) -> Samples:
    """Start the samples, with what they name as their files, and with their readers' faults."""
    rows, paths = columns[0].rows, object_array(columns.having(IMAGE)[0].paths())
    names = next((object_array(column.texts()) for column in columns.having("name")), paths)
    skips_blanks = str(columns.flags.blank).lower() == "skip"
    samples = Samples(rows.files, rows.lines, names, skips_blanks, {IMAGE: paths})
    samples.faults = columns.faults
    for rows in columns.lists:
        samples.problems += rows.problems
        samples.dropped += rows.dropped
    for column in columns.having(*FILE_ROLES):
        key = column.name if column.use.role in EXTRA_ROLES else column.use.role
        message = f"it has no {column.name if column.name.isalpha() else key}."
        if key == IMAGE:
            samples.skip(paths == "", "no image", f"{message} Add that.")
        else:
            samples.paths[key] = object_array(column.paths())
            samples.paths[key][~cells.is_filled(column.array)] = ""
            samples.note_blanks(key, samples.paths[key] == "", message)
        is_file = pa.types.is_struct(column.array.type) and column.array.type[0].name == "bytes"
        if is_file and (contents := column.array.field(0)).null_count < len(contents):
            samples.contents[key] = contents.to_numpy(zero_copy_only=False)
    return samples


def _add_texts(samples: Samples, columns: Columns, column_map: ColumnMap) -> None:
    for column in columns.having(IMAGE_ID):
        wholes, is_blank, is_bad = column.wholes
        known = [field.kind for field in column_map.schema if field.name == IMAGE_ID]
        if TEXT not in known if known else column.kind == "number" and not is_bad.any():
            if is_bad.any():
                raise unclear([column], "hold other ids than the first samples' numbers", TEXT)
            samples.columns[IMAGE_ID] = np.where(is_blank, -1, wholes)
        elif known or column.kind != "blank":
            samples.texts[IMAGE_ID] = object_array(text or "-1" for text in column.texts())
    for column in columns.having(TEXT, OPTIONAL_TEXT):
        # A huge list is never written as JSON. An item of 8 bytes takes at least 3 there.
        sizes = 0 if column.hint.is_written else arrow_sizes.of_values(column.array)
        is_long = np.full(len(samples), sizes > 3 * limits.TEXT_BYTES)
        rows = pa.array(np.arange(len(samples)), mask=is_long)
        texts = cells.texts(column.array.take(rows) if is_long.any() else column.array)
        is_long |= np.asarray(pc.binary_length(texts)) > limits.TEXT_BYTES
        message = f"its {column.name} is past the limit of 1 MiB for a text. Shorten it."
        samples.skip(is_long, "too large", message)
        if column.name not in samples.texts:
            samples.texts[column.name] = texts.to_numpy(zero_copy_only=False)
            samples.texts[column.name][is_blank := column.is_lacking] = None
            samples.note_blanks(column.name, is_blank, f"it has no {column.name}.")


def _add_numbers(samples: Samples, columns: Columns, column_map: ColumnMap) -> None:
    """Add the numbers that no op moves: flags, tags, values, exact integers and arrays."""
    for key, tags in ("attributes", columns.having("tags")), ("values", []):
        parts, names = [], list[str]()
        for column in columns.having(key) + tags:
            if column in tags:
                numbers, named = _tags(samples, column, names, column_map)
            else:
                numbers, named = _flags_or_values(samples, column)
            if (filling := columns.flags.filling) is not None:
                numbers[np.isnan(numbers)] = filling
            else:
                samples.note_blanks(key, np.isnan(numbers).any(axis=1), f"{column.name} is empty.")
            parts.append(numbers)
            names += named
        if names:
            samples.columns[key], samples.item_names[key] = np.hstack(parts), names
    for column in columns.having("integer", "values"):
        if column.use.role == "integer" or column.use.is_exact:
            wholes, is_blank, is_bad = column.wholes
            message = f"the column {column.name} must hold a whole number of 64 bits. Correct it."
            samples.skip(is_bad, "bad field", message)
            (fill,), *faults = cells.wholes(pa.array([columns.flags.blank or ""]), column.hint)
            if np.any(faults):  # Only a whole number can fill these.
                fill = BLANK_CLASS
                samples.note_blanks(column.name, is_blank, f"{column.name} is empty.")
            samples.columns[column.name] = np.where(is_blank, fill, wholes)
        elif column.use.origin in ("rule", "like") and not column.use.alias and column.is_rounded:
            exact = "text" if column.wholes[2].any() else "integer"
            raise unclear([column], "hold whole numbers that float32 would round", exact, "values")
    for column in columns.having("array"):
        array, shape = column.array, [len(samples)]
        while pa.types.is_fixed_size_list(array.type):
            array, shape = array.flatten(), [*shape, array.type.list_size]
        samples.columns[column.name] = array.to_numpy(zero_copy_only=False).reshape(shape)


def _flags_or_values(samples: Samples, column: Series) -> tuple[np.ndarray, Sequence[str]]:
    """Return a column's numbers and their names."""
    numbers, use = numbers_of(samples, [column]).astype(np.float32), column.use
    is_flag = use.is_signed or use.role == "attributes" and use.origin in ("rule", "like")
    if is_flag and not column.holds_only(-1 if use.is_signed else 0, 1):
        fix = "attributes" if use.origin == "like" else "values"
        raise unclear([column], "hold other numbers than the flags that were expected", fix)
    names = column.hint.names or [f"{column.meaning}_{n}" for n in range(numbers.shape[1])]
    numbers = np.maximum(numbers, 0) if use.is_signed else numbers
    return numbers, names if column.kind in cells.NUMBER_LISTS else [column.meaning]


def _tags(
    samples: Samples, column: Series, taken: Sequence[str], column_map: ColumnMap
) -> tuple[np.ndarray, Sequence[str]]:
    """Return a flag for each name that is known already, or that the format or the cells have."""
    like, stated = column_map.flags.like, column.hint.classes
    model = {field.name: field.names for field in column_map.schema or like and like.schema or ()}
    known = [name for name in model.get("attributes", ()) if name not in taken]
    # An empty list or cell has none of the tags. A null or an NA gives no answer.
    is_blank = np.array(column.array.is_null())
    if column.kind not in cells.LISTS or column.hint.is_written:
        texts, text_rows = column.encoded
        # Where none is written as [], an empty cell is a null.
        nulls = [classes.is_no_class(x) and x not in known and (x or "[]" in texts) for x in texts]
        is_blank |= np.array(nulls, bool)[text_rows]
    filled = column.array.take(pa.array(np.arange(len(samples)), mask=is_blank))
    coded = (tags := cells.tags(filled, column.hint, known)).flatten().dictionary_encode()
    spelled = {str(number): name for number, name in stated.items()}
    written = [spelled.get(tag, tag) for tag in coded.dictionary.to_pylist()]
    owners = np.repeat(np.arange(len(samples)), cells.lengths(tags))
    names = known or list(stated.values())
    if not names and not column_map.schema:
        used = itertools.compress(written, np.bincount(coded.indices, samples.is_usable[owners]))
        names = sorted(used, key=lambda x: (len(x) if x.isdigit() else np.inf, x))
    if len(names) * len(samples) > _MOST_TAG_FLAGS:
        raise unclear([column], f"would make more than {_MOST_TAG_FLAGS} flags, the limit", "text")
    if twice := set(taken) & set(names):
        raise unclear([column], f"have the tag {printable(min(twice))}, as another has", "text")
    places = {name: place for place, name in enumerate(names)}
    found = np.array([places.get(tag, -1) for tag in written], np.int64)[np.asarray(coded.indices)]
    for item in np.flatnonzero(found < 0).tolist():
        tag, row = written[coded.indices[item].as_py()], int(owners[item])
        if column_map.schema and not (stated or like):
            cause = f"have the tag {printable(tag)}, which the first samples lack"
            raise unclear([column], cause, "text", "--like with a list of all the tags", row=row)
        if not (stated and tag == "-1"):
            samples.skip_row(row, "unknown tag", f"'{tag}' is no known tag. Correct it.")
    flags = np.zeros((len(samples), len(names)), np.float32)
    flags[owners[found >= 0], found[found >= 0]] = 1
    flags[is_blank] = np.nan
    return flags, names


def _add_splits(samples: Samples, columns: Columns) -> None:
    """Add the splits of a column or of the paths of the source's files.

    If all paths tell the same split, a column wins, since the hub calls undivided data `train`.
    """
    named, train = columns[0].rows.named_splits, columns.assumed.get("train")
    by_path = np.array([named.get(file, -1) for file in samples.files]) if named else None
    samples.splits = by_path
    for column in columns.having("split")[:1]:
        (written, places), found, called = column.encoded, [], notation.split_in(column.name)
        flags = {"1": 0, "0": 2} if train == "1" else {}  # CUB has 1 for train and 0 for test.
        if train is None and called is not None and column.holds_only(0, 1):
            # A flag such as `is_valid` or `is_train` is true for the split of its name.
            flags = {"1": called, "0": 0 if called else 2}
        for place, cell in enumerate(map(str.strip, written)):
            split = notation.split_of(cell) if cell.isdigit() else notation.split_in(cell)
            split = flags.get(notation.TRUTHS.get(cell.lower(), cell), split)
            found.append(-1 if split is None else split)
            if split is None and cell.lower() not in notation.BLANKS:
                cure = f"Correct it, or pass {flags_for([column], TEXT)}"
                message = f"the split '{cell}' is not train, val, test, 0, 1 or 2. {cure}."
                samples.skip(places == place, "bad field", message)
        splits = samples.splits = np.array(found, np.int64)[places]
        if by_path is not None and column.use.has_rival:
            differs = (splits != by_path) & (splits >= 0) & (by_path >= 0)
            if differs.any() and column.use.origin != "flag":
                row = int(differs.argmax())
                cause = f"hold another split than {SPLITS[by_path[row]]}, which the path tells"
                raise unclear([column], cause, "skip", "split", row=row)
            samples.splits = np.where(splits < 0, by_path, splits)


def _add_labels(samples: Samples, columns: Columns, column_map: ColumnMap) -> None:
    """Add the class, and the points and boxes of a row that is a whole sample."""
    if columns.having(BOXES):
        if single := columns.having("landmarks", "box"):
            raise unclear(single, "cannot stand beside a list of boxes", "skip")
        geometry.add_listed_objects(samples, columns, column_map)
    if columns.having("landmarks"):
        geometry.add_points(samples, columns)
        if column_map.format == "mtfl":  # It counts pixels from 1.
            samples.columns["landmarks"][samples.columns["labelled"]] -= 1
    if columns.having("box"):
        corners = geometry.box_corners(samples, columns)
        corners[is_blank := np.isnan(corners).any(axis=1)] = np.nan
        samples.note_blanks("box", is_blank, "it has no whole box.")
        message = "its box ends before it starts. Correct it."
        samples.skip((corners[:, 2:] < corners[:, :2]).any(axis=1), "inverted box", message)
        samples.columns["box"] = corners.astype(np.float32)
    samples.stated_sizes = geometry.stated_sizes(columns, samples.columns.get("box"))
    if column := classes.class_column(columns):
        # The names are those of the samples that are usable so far.
        rows = dataclasses.replace(column.rows, faults=samples.faults)
        column = dataclasses.replace(column, rows=rows)
        labels, names, unknown = classes.numbered(column, column_map.numbering)
        samples.columns["label"], samples.item_names["label"] = labels, names
        written, places = column.encoded
        for row, why in unknown.items():
            if classes.is_no_class(written[places[row]]):
                labels[row] = BLANK_CLASS
            else:
                samples.skip_row(row, "unknown class", f"it has {why} Correct it.")
        samples.note_blanks("label", labels == BLANK_CLASS, "it has no class.")


def _aligned(column_map: ColumnMap, columns: Columns, starts_shard: bool) -> Columns:
    """Give a batch's columns the roles of the first rows. One that is lacking is blank."""
    by_name, found = {column.name: column for column in columns}, Columns([], column_map.flags)
    rows = columns[0].rows
    for use in column_map.lists[0]:
        if not (column := by_name.pop(use.name, None)):
            # Each part of empty lists is empty lists too.
            outer = [x for x in columns if x.name == use.name.rpartition(".")[0]]
            array = outer[0].array if outer and outer[0].is_empty else pa.nulls(len(rows))
            column = Series(use.name, array, Hint(), rows, use)
            if starts_shard and use.role in (IMAGE, "split") and not use.has_rival:
                raise _unlike_first([column], "are lacking here")
        column.use, is_widened = use, use.width and column.is_empty
        found.append(dataclasses.replace(column, width=use.width) if is_widened else column)
        if column.holds_bytes and use.role not in (*FILE_ROLES, "name", "skip"):
            raise _unlike_first([column], "hold bytes")
        # Where classes are numbered in sorted order, any new cell is a class, so it must be a name.
        if use.role in ("label", BOX_LABELS) and column_map.numbering_of(use.role).by == "order":
            is_other = use.kind not in ("blank", column.kind) and not column.is_empty
            if is_other and not all(map(classes.is_no_class, column.distinct)):
                raise _unlike_first([column], "hold no names", "--classes with a file of the names")
            if use.role == "label" and use.origin == "rule" and roles.has_several_names(column):
                raise unclear([column], "may hold several names in a cell", "label", "skip")
    skips = [x for x in found.flags.columns if x.role == "skip" and not x.name.isdigit()]
    late = [x for x in by_name.values() if not any(flag.matched([x.name]) for flag in skips)]
    # A rule had only the name of a blank column to go by, which is enough for text, a point, or
    # the boxes of objects and the numbers of their classes.
    for column in (x for x in found if x.use.kind == "blank" and x.use.origin == "rule"):
        is_text = column.use.role in (TEXT, OPTIONAL_TEXT) and column.kind in ("text", "path")
        is_of_boxes = (column.use.role, column.kind) in ((BOXES, "lists"), (BOX_LABELS, "numbers"))
        if (
            column.use.role != "landmarks"
            and not is_of_boxes
            and (not is_text or roles.holds_splits(column))
        ):
            late.append(column)
    if late := [column for column in late if not column.is_empty]:
        # Several new columns of numbers may be coordinates, which must not become values.
        fix = {"text": TEXT, "number": "skip" if late[1:] else "values"}.get(late[0].kind, "skip")
        raise _unlike_first(late, "have cells", "label" if late[0].use.role == "label" else fix)
    return found


def _unlike_first(columns: list[Series], cause: str, *fixes: str) -> LoaderError:
    cause, row = f"{cause}, unlike in the first samples", cells.is_filled(columns[0].array).argmax()
    others = "--list with other shards first, as those set the fields"
    return unclear(columns, cause, *dict.fromkeys([*fixes, "skip"]), others, row=int(row))


class _JoinedList:
    """A further list, with its rows by their keys.

    A sample that it lacks has blanks in its fields. If the list chooses samples, by their splits or
    by naming nothing but them, such a sample is skipped instead.
    """

    def __init__(self, columns: Columns, join: tuple[str, str, str]) -> None:
        self._columns, self._first_key, self._spell = columns, join[0], SPELLINGS[join[2]]
        self._places: dict[str, int] = {}
        for row, path in enumerate(next(x for x in columns if x.name == join[1]).paths()):
            if path and self._places.setdefault(self._spell(path), row) != row:
                raise LoaderError(
                    f"{columns[0].rows.where(row)}: {printable(path)} is listed twice, so it "
                    "cannot be joined. Remove one, or make this file the first --list."
                )

    def add_to(self, columns: Columns, first: Sequence[Series]) -> None:
        """Add its columns in the order of the `first` list's rows."""
        paths = next(column for column in first if column.name == self._first_key).paths()
        matches = np.array([self._places.get(self._spell(path), -1) for path in paths], np.int64)
        chooses = len(self._columns) == 1 or bool(self._columns.having("split"))
        faults, rows = {}, self._columns[0].rows
        for row in np.flatnonzero((matches < 0) & chooses | np.isin(matches, list(rows.faults))):
            match = int(matches[row])
            why = f" {rows.where(match)}: {rows.faults[match][1]}" if match >= 0 else ""
            message = f"{paths[row]} has no usable row in {rows.files[0]}.{why}"
            faults[int(row)] = "not in a joined list", message
        taken = rows.take(indices := pa.array(matches, mask=matches < 0), faults)
        for column in [column.take(indices, taken) for column in self._columns]:
            role, image = column.use.role, columns.having(IMAGE)[0]
            is_named = role in (TEXT, "integer", *EXTRA_ROLES)
            rivals = [x for x in columns.having(role) if x.rows is not taken]
            if role == IMAGE:
                # Of the two columns that name the image, the one with paths stays.
                if column.kind == "path" and image.kind not in ("path", "file"):
                    columns[columns.index(image)] = dataclasses.replace(column, use=image.use)
                column.use = replace(column.use, role="skip")
            elif any(x.name == column.name if is_named else role in _ONCE for x in rivals):
                raise LoaderError(
                    f"{rows.where()} gives {printable(column.name if is_named else role)}, as an "
                    "earlier --list does. Lists are joined, not put end to end: leave one out."
                )
            columns.append(column)


def _fit_like(samples: Samples, columns: Columns, like: Reading) -> None:
    """Order the labels as `--like` has them, and refuse a difference that no `--column` allows."""
    theirs = roles.their_roles(like)
    names = list(dict.fromkeys([*theirs, *(field.name for field in like.schema)]))
    waivers = [flag for flag in columns.flags.columns if flag.role == "skip"]
    uses = [column.use for column in columns if column.use.origin == "flag"]
    flagged = {names[i] for flag in waivers for i in flag.matched(names)} | {x.name for x in uses}
    asked = {use.role for use in uses} | {theirs[name] for name in flagged & theirs.keys()}
    exempt = flagged | asked | {{"tags": "attributes", "box": BOXES}.get(x, x) for x in asked}
    keys = [*samples.paths, *samples.columns, *samples.texts, *([BOXES] if samples.boxes else [])]
    lacking = [x for x in like.schema if x.name not in (*keys, *exempt, IMAGE_ID)]
    # A second file of unknown kind stands for the first pixel field that is lacking.
    second = next((field for field in lacking if field.scale and SECOND in keys), None)
    if lacks := [x.name for x in lacking if x is not second and not x.is_optional]:
        raise _lacks(samples, lacks, lacks)
    extras = [x for x in keys if not (like.field(x) or x in exempt or x == SECOND and second)]
    for field in (x for x in like.schema if x.name in ("landmarks", "attributes", "values")):
        if (key := field.name) not in samples.columns:
            continue
        ours, count = samples.item_names.get(key, []), samples.columns[key].shape[1]
        if any(all(map(str.isdigit, given)) for given in (ours, field.names)):
            if count == field.shape[0]:
                samples.item_names[key] = list(field.names)
            elif key not in exempt:
                raise LoaderError(
                    f"{printable(samples.files[0])} has {count} {key}, and the data of --like has "
                    f"{field.shape[0]}. Give data with the same {key}, or leave out --like."
                )
            continue
        # A store of format 1 parts a point's words only where its column had a separator.
        spelled = {name.casefold().replace("_", ""): name for name in field.names}
        ranks = {name: rank for rank, name in enumerate(field.names)}
        ours = [x if x in ranks else spelled.get(x.casefold().replace("_", ""), x) for x in ours]
        missing = [name for name in field.names if name not in ours and name not in flagged]
        if missing and key not in (exempt if key == "landmarks" else flagged):
            # A flag cannot name a point, a tag or an item of a list, but only their field.
            raise _lacks(samples, missing, missing if set(missing) <= set(names) else [key])
        extras += [key if key == "landmarks" else name for name in ours if name not in ranks]
        order = np.argsort([ranks.get(name, len(field.names)) for name in ours], kind="stable")
        samples.item_names[key] = [ours[index] for index in order]
        for name in {key, *ROLES[key].kind.other_keys} & samples.columns.keys():
            samples.columns[name] = samples.columns[name].take(order, axis=1)
    ruled = [column for column in columns if column.use.origin == "rule" and not column.hint.role]
    if found := [column for column in ruled if {column.name, column.use.role} & {*extras}]:
        raise unclear(found, "are not in the data of --like", "skip")


def _lacks(samples: Samples, what: Sequence[str], columns: Sequence[str]) -> LoaderError:
    waivers = " ".join(str(ColumnFlag(name, "skip")) for name in columns)
    return LoaderError(
        f"{printable(samples.files[0])} lacks {notation.listed(what)}, which the data of --like "
        "has. Add that, name its role with --column, or read both alike with --per-image. To do "
        f"without it, pass {waivers}."
    )
