"""Apply a `ColumnMap` to rows, which gives their samples."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol import arrow_sizes, limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE, IMAGE_ID, TEXT
from loader_server.fields.classes import BLANK_CLASS
from loader_server.fields.table import EXTRA_ROLES
from loader_server.sources.mapping import cells, classes, fitting, geometry, objects, quantities
from loader_server.sources.mapping.aligning import aligned
from loader_server.sources.mapping.column_map import (
    FILE_ROLES,
    OPTIONAL_TEXT,
    SINGLE_FILE_ROLES,
    ColumnMap,
)
from loader_server.sources.mapping.columns import (
    Bound,
    Column,
    flaws_of,
    having,
    rows_among,
    unclear,
)
from loader_server.sources.mapping.joins import JoinedList
from loader_server.sources.mapping.splitting import splits_of
from loader_server.sources.samples import Samples, object_array

_SINGLE = (*SINGLE_FILE_ROLES[1:], "label", "split", BOXES, "box", "landmarks")


class Mapper:
    """A map, with the lists that it joins to each batch of rows."""

    def __init__(self, column_map: ColumnMap, joined: Sequence[list[Column]]) -> None:
        self.column_map = column_map
        self._joined = list(map(JoinedList, joined, column_map.joins, column_map.lists[1:]))

    def bind(self, columns: list[Column], starts_shard: bool = False) -> list[Bound]:
        """Pair these columns, and the joined ones, with their roles."""
        flags, bound = self.column_map.flags, aligned(self.column_map, columns, starts_shard)
        first = [column for column, _ in bound]
        for joined, uses in zip(self._joined, self.column_map.lists[1:], strict=True):
            bound = _joined(bound, list(map(Bound, joined.beside(first), uses)))
        boxes = having(bound, BOXES)
        if boxes and boxes[0].column.hint.is_exploded and not flags.groups_boxes:
            return objects.exploded(bound, flags)
        return bound

    def samples_of(self, bound: list[Bound]) -> Samples:
        column_map, flags = self.column_map, self.column_map.flags
        samples = _with_files(bound, column_map)
        _add_texts(samples, bound, column_map)
        quantities.add_quantities(samples, bound, column_map)
        samples = dataclasses.replace(samples, splits=splits_of(samples, bound, flags.assumed))
        if flags.groups_boxes and having(bound, "box") and not having(bound, BOXES):
            samples, grouped = objects.grouped_objects(samples, bound, column_map)
            samples = objects.with_boxes(samples, grouped, column_map)
        else:
            samples = _with_labels(samples, bound, column_map)
        if flags.per_image and not samples.boxes:
            raise LoaderError(
                f"{printable(samples.files[0])} gives no boxes, which --per-image asks for. Name "
                "their columns, as in --column 2-5=box, or leave that flag out."
            )
        if flags.like:
            fitting.fit_like(samples, bound, flags, flags.like)
        fitting.check_shapes(samples, column_map.schema, "the first shard")
        return samples


def _joined(bound: list[Bound], others: list[Bound]) -> list[Bound]:
    """Return both lists' columns. Of the two that name the image, the one with paths stays."""
    (image,), (other,) = having(bound, IMAGE), having(others, IMAGE)
    if other.column.kind == "path" and image.column.kind not in ("path", "file"):
        bound = [Bound(other.column, pair.use) if pair is image else pair for pair in bound]
    others = [pair for pair in others if pair is not other]
    for _, use in others:
        is_named = use.role in (TEXT, "integer", *EXTRA_ROLES)
        key = use.name if is_named else use.role
        rivals = [x for _, x in having(bound, use.role) if key in (x.name, *_SINGLE)]
        if rivals and (key in _SINGLE or is_named):
            raise LoaderError(
                f"{other.column.rows.where()} gives {printable(key)}, as an earlier --list does. "
                "Lists are joined, not put end to end: leave one out, or merge the files."
            )
    return [*bound, *others, Bound(other.column, replace(other.use, role="skip"))]


def _with_files(bound: list[Bound], column_map: ColumnMap) -> Samples:
    """Start the samples, with what they name as their files, and with their readers' faults."""
    every_rows = rows_among(bound)
    faults, lacking = flaws_of(every_rows)
    paths = {use.key: object_array(column.paths()) for column, use in having(bound, *FILE_ROLES)}
    named = [object_array(column.texts()) for column, _ in having(bound, "name")]
    samples = Samples(
        every_rows[0].files,
        every_rows[0].lines,
        named[0] if named else paths[IMAGE],
        {IMAGE: paths[IMAGE]} | paths,
        units=column_map.units,
        faults=faults,
        lacking=lacking,
        problems=[problem for rows in every_rows for problem in rows.problems],
        dropped=[problem for rows in every_rows for problem in rows.dropped],
    )
    for column, use in having(bound, *FILE_ROLES):
        message = f"it has no {column.name if column.name.isalpha() else use.key}."
        if use.role == IMAGE:
            samples.skip(paths[IMAGE] == "", "no image", f"{message} Add that.")
        else:
            paths[use.key][~cells.is_filled(column.array)] = ""
            samples.note_blanks(use.key, paths[use.key] == "", message, column_map.flags.blank)
        if pa.types.is_struct(column.array.type) and column.array.type.field(0).name == "bytes":
            contents = column.array.field(0)
            if contents.null_count < len(contents):
                samples.contents[use.key] = contents.to_numpy(zero_copy_only=False)
    return samples


def _add_texts(samples: Samples, bound: list[Bound], column_map: ColumnMap) -> None:
    for column, _ in having(bound, IMAGE_ID):
        wholes, is_blank, is_bad = column.wholes
        known = [field.kind for field in column_map.schema if field.name == IMAGE_ID]
        is_number = TEXT not in known if known else column.kind == "number" and not is_bad.any()
        if is_number:
            if is_bad.any():
                raise unclear([column], "hold other ids than the first samples' numbers", TEXT)
            samples.columns[IMAGE_ID] = np.where(is_blank, -1, wholes)
        elif known or column.kind != "blank":
            samples.texts[IMAGE_ID] = object_array(text or "-1" for text in column.texts())
    for column, _ in having(bound, TEXT, OPTIONAL_TEXT):
        # A list that is far too long is never written out. An item counts 8 bytes, and takes 3.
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
            message = f"it has no {column.name}."
            samples.note_blanks(column.name, is_blank, message, column_map.flags.blank)


def _with_labels(samples: Samples, bound: list[Bound], column_map: ColumnMap) -> Samples:
    """Add the class, and the points and boxes of a row that is a whole sample."""
    assumed, blank = column_map.flags.assumed, column_map.flags.blank
    if points := having(bound, "landmarks"):
        geometry.add_points(samples, points, assumed, blank)
        if column_map.format == "mtfl":  # It counts pixels from 1.
            samples.columns["landmarks"][samples.columns["labelled"]] -= 1
    if box := having(bound, "box"):
        corners = geometry.box_corners(samples, box, assumed, blank, may_drop=False)
        corners[is_blank := np.isnan(corners).any(axis=1)] = np.nan
        samples.note_blanks("box", is_blank, "it has no whole box.", blank)
        message = "its box ends before it starts. Correct it."
        samples.skip((corners[:, 2:] < corners[:, :2]).any(axis=1), "inverted box", message)
        samples.columns["box"] = corners.astype(np.float32)
    if having(bound, BOXES):
        if single := points + box:
            cause = "cannot stand beside a list of boxes"
            raise unclear([column for column, _ in single], cause, "skip")
        listed = objects.listed_objects(samples, bound, column_map)
        samples = objects.with_boxes(samples, listed, column_map)
    if column := objects.class_column(bound, "label"):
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
        samples.note_blanks("label", labels == BLANK_CLASS, "it has no class.", blank)
    return dataclasses.replace(samples, stated_sizes=geometry.stated_sizes(samples, bound))
