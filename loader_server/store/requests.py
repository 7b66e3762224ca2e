"""From a list and its flags to what a build is asked: of a whole source, or of one in shards."""

import dataclasses
import os
from pathlib import Path

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server import machine
from loader_server.sources import classes
from loader_server.sources.folders.arrangements import NoImages
from loader_server.sources.like import Reading
from loader_server.sources.lists import open_list, reading_of_list
from loader_server.sources.shards import naming
from loader_server.sources.shards.tables import Asked
from loader_server.sources.spec import ListSpec
from loader_server.sources.watch import Watch
from loader_server.store import folder as folders
from loader_server.store import freshness, layout, manifest, publishing, upgrade
from loader_server.store.build import Request
from loader_server.store.manifest import Description
from loader_server.store.options import Options
from loader_server.store.parts.build import ShardRequest


def request_for(spec: ListSpec, options: Options, strict: bool = False) -> Request | ShardRequest:
    watch, recipe = Watch(), freshness.recipe(spec, options)
    if options.landmark_scheme and os.path.isabs(options.landmark_scheme):
        watch.add(options.landmark_scheme)
    like = read_like(spec, options, watch)
    if (shards := naming.find(spec)) is None:
        try:
            source = open_list(spec, options.mask_values, like, watch)
            return Request(source, options, strict, recipe, like.mirror if like else None)
        except NoImages:
            if (shards := naming.find(spec, in_folders=True)) is None:
                raise
    names = classes.read_class_names(spec.classes, watch) if spec.classes else []
    asked = Asked(shards.format, spec, like, names, options.mask_values)
    return ShardRequest(shards, asked, options, watch.versions(), recipe, strict)


def read_like(spec: ListSpec, options: Options, watch: Watch) -> Reading | None:
    """How the list or store of `--like` was read."""
    if (path := spec.like) is None:
        return None
    if scheme_of(path) and not naming.is_pattern(path) and publishing.is_store(path):
        watch.add(f"{path}/{layout.MANIFEST}")
        return _reading_of(manifest.decode(publishing.manifest_at(path), path).description)
    if not freshness.may_exist(path):
        raise LoaderError(f"--like {printable(path)} does not exist. Give a list or a store.")
    if not scheme_of(path) and folders.is_store(folder := Path(path)):
        for name in (layout.MANIFEST, upgrade.DATA):
            watch.add(str(folder / name))
        with folders.open_store(folder) as store:
            return _reading_of(store.description)
    other = dataclasses.replace(spec, lists=(path,), like=None, format=None, per_image=False)
    if naming.find(other) is None:
        try:
            return reading_of_list(path, spec, options.mask_values, watch)
        except NoImages:
            if naming.find(other, in_folders=True) is None:
                raise
    # Only all its shards tell its classes. With the same flags, training shares this store.
    from loader_server.store.ensure import ensure_store

    with ensure_store(other, options, None, machine.usable_cores()) as store:
        watch.stamps |= {os.fsdecode(each): version for each, version in store.watched()}
        return _reading_of(store.description)


def _reading_of(own: Description) -> Reading:
    return Reading(own.source_format, own.roles, own.schema, own.mirror, own.assumed)
