"""Find the files of mapped samples, and look at some of them to tell their fields."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, Field, Schema
from loader_server.codecs.errors import BadImage
from loader_server.codecs.images import read_header
from loader_server.fields.table import EXTRA_ROLES
from loader_server.problems import encoded_path, location
from loader_server.sources import paths
from loader_server.sources.assumptions import decoding_of
from loader_server.sources.column_names import words
from loader_server.sources.files import SPOOLED, Files
from loader_server.sources.mapping.column_map import ColumnMap
from loader_server.sources.mapping.second_files import Example, pixel_fields
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.samples import Samples, object_array, spread
from loader_server.storage.roots import Root
from loader_server.storage.watch import Watch

_LOOKED_AT = 24


def find_listed(
    samples: Samples, folders: Sequence[str], assumed: Mapping[str, str], watch: Watch
) -> tuple[Samples, list[str]]:
    """Give the samples of a list their references, and return them with any remarks."""
    remarks, usable = [], samples.is_usable
    where = location(samples.files[0], int(samples.lines[0]))
    for role, listed in samples.paths.items():
        found = paths.resolve(np.where(usable, listed, "").tolist(), folders, where, assumed, watch)
        samples.references[role] = object_array(found.files)
        listed[usable] = object_array(found.names)[usable]
        for row, fault in found.faults.items():
            samples.skip_row(row, *fault)
        remarks += found.remarks
    return samples, remarks


def find_held(samples: Samples, folder: str, watch: Watch) -> Files:
    """Give the samples of a shard their references. A file that is only named is watched."""
    root, files = Root(folder, watch), Files({})
    for role, listed in samples.paths.items():
        references = samples.references[role] = np.full(len(samples), b"", object)
        contents = samples.contents.pop(role, np.full(len(samples), None))
        for row in np.flatnonzero(samples.is_usable).tolist():
            if contents[row] is not None:
                references[row] = b"\0%s %d" % (role.encode(), row)
                files.carried[references[row]] = contents[row]
            elif not listed[row]:
                continue
            elif root.lacks_host_of(listed[row]):
                raise LoaderError(
                    f"{printable(listed[row])} is not in its shard. Pass its host as --root."
                )
            else:
                watch.add(file := root.file_of(listed[row]))
                references[row] = encoded_path(file)
    return files


def find_spooled(samples: Samples) -> None:
    """Give samples from Python their references, which their cells hold already."""
    for role, listed in samples.paths.items():
        samples.references[role] = object_array(map(os.fsencode, listed))
        for row in np.flatnonzero([x.startswith(SPOOLED) for x in samples.references[role]]):
            name = samples.names[row]
            listed[row] = name if role == IMAGE else f"the {role} of {name}"


def fields_of_files(
    samples: Samples, files: Files, column_map: ColumnMap, mask_values: str
) -> dict[str, Field]:
    """Return the field of each role of files, from a look at some samples."""
    flags, examples = column_map.flags, {role: list[Example]() for role in samples.paths}
    uses = [use for columns in column_map.lists for use in columns]
    if flags.assumed.get("alpha") == "mask" and len(examples) == 1:
        raise LoaderError(
            f"{printable(samples.files[0])} gives no masks, so --assume alpha=mask reads none. "
            "Give a list that names each file twice, as 'a.png a.png', or pass --assume alpha=drop."
        )
    called = [use.name for use in uses if use.role == SECOND]
    read = functools.cache(files.read)
    for role, references in samples.references.items():
        rows = spread(np.flatnonzero(samples.is_usable & (references != b"")), _LOOKED_AT).tolist()
        if role == SECOND and rows:
            # The path may say what the file is too, where its image's does not.
            second, first = (words(samples.paths[key][rows[0]]) for key in (SECOND, IMAGE))
            called += set(second) - set(first)
        for row in rows:
            with contextlib.suppress(BadImage):
                image = read_header(
                    read(samples.references[IMAGE][row]), decoding_of(flags.assumed)
                )
                where = location(samples.files[row], int(samples.lines[row]))
                name = f"{where}: {printable(samples.paths[role][row])}"
                examples[role].append(
                    Example(samples.where(row), name, image, read(references[row]))
                )
    like = Schema(flags.like.schema if flags.like else ())
    extras = {use.name: use.role for use in uses if use.role in EXTRA_ROLES}
    return pixel_fields(examples, " ".join(called), mask_values, like, flags.assumed, extras)


def with_keys(samples: Samples, keys: Mapping[str, str]) -> Samples:
    """Put the files of each role under the batch key that they turned out to have."""
    listed = {keys[role]: column for role, column in samples.paths.items()}
    references = {keys[role]: column for role, column in samples.references.items()}
    blanks = {keys.get(key, key): note for key, note in samples.blanks.items()}
    return dataclasses.replace(samples, paths=listed, references=references, blanks=blanks)
