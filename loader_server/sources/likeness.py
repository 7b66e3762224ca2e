"""Read the list of `--like`, as far as is needed to tell its fields."""

import contextlib
import dataclasses
import os

from msgspec.structs import replace

from loader_client.protocol.fields import BOXES, Field
from loader_server.codecs.errors import BadImage
from loader_server.fields.kind import Sort
from loader_server.fields.mask import Mask
from loader_server.sources import opening
from loader_server.sources.assumptions import decoding_of
from loader_server.sources.paths import FilesNotFound
from loader_server.sources.spec import ListSpec, Reading
from loader_server.storage import tree
from loader_server.storage.watch import Watch


def reading_of_list(path: str, spec: ListSpec, mask_values: str, watch: Watch) -> Reading | None:
    """Return how a list or a folder is read with the flags of `spec`, or None if it is shards."""
    told = spec.format if _ending(path) == _ending(spec.lists[0]) else None
    other = dataclasses.replace(spec, lists=(path,), root=None, format=told, like=None)
    # A flag may be meant for a column that only the first list has.
    source = opening.read_labels(other, watch, checks_flags=False)
    if source.start:
        return None
    # Labels alone settle most lists, and then the other's images need not be here.
    if len(source.samples.paths) > 1:
        try:
            source = opening.with_files(source, other)
        except FilesNotFound:
            source = opening.with_files(source, dataclasses.replace(other, root=spec.root))
    source = opening.with_fields(source, mask_values, None)
    column_map = source.column_map
    schema = tuple(_finished(field, source) for field in column_map.schema)
    return Reading(
        column_map.format, column_map.roles, schema, source.mirror, column_map.flags.assumed
    )


def _ending(path: str) -> str | None:
    return None if tree.is_folder(path) else os.path.splitext(path)[1].lower()


def _finished(field: Field, source: opening.Source) -> Field:
    """Return the field with what a build would find out."""
    samples, decoding = source.samples, decoding_of(source.column_map.flags.assumed)
    if field.name in ("label", BOXES):
        labels = samples.classes(field.name)
        high = max(int(labels.max(initial=0)) + 1, len(field.names))
        return replace(field, span=(int(labels.min(initial=0)), high))
    if field.reading != "auto":
        return field
    sorts = []
    for reference in filter(None, samples.references[field.name][samples.is_usable]):
        source.watch.add(os.fsdecode(reference))
        with contextlib.suppress(BadImage):
            sorts.append(Sort(Mask().read(field, source.files.read(reference), decoding)[2], ""))
    return Mask().settled(field, sorts)
