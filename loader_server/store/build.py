"""Build a source's store beside the current version, and then replace that.

Only the parts that no earlier build has finished are made, by whatever builder is given.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loader_client.protocol.fields import Schema
from loader_server.sources.assumptions import decoding_of
from loader_server.sources.opening import Source
from loader_server.sources.samples import spread
from loader_server.storage import objects, tree
from loader_server.store import folder as folders
from loader_server.store import index, index_shards, progress, reuse, survey
from loader_server.store.describing import describe
from loader_server.store.encode import Encoder, Loaded
from loader_server.store.manifest import Manifest
from loader_server.store.options import Options
from loader_server.store.parts.cutting import ListParts, cut
from loader_server.store.parts.notes import Notes
from loader_server.store.parts.orders import Builder, BuildPlan, Part, PartOrder
from loader_server.store.reader import Store
from loader_server.store.staging import BuildStage
from loader_server.store.tasks import Task, Work

_PROBES = 32


@dataclass(frozen=True)
class Build:
    """What to build. Without `keeps_pixels`, the store is only good for a report."""

    source: Source
    options: Options
    strict: bool = False
    recipe: str = ""
    keeps_pixels: bool = True


def build(asked: Build, folder: Path, builder: Builder) -> tuple[Store, int]:
    """Return the store, and the bytes of the pixels that were encoded for it."""
    began, source = time.monotonic(), asked.source
    work, plan, forecast = _plan(asked)
    parts = cut(source, work, plan, forecast)
    with folders.staged(folder) as (stage, old):
        notes, write, whole = Notes(stage, old), index_shards.ShardWriter(stage, old), Part()
        made = list(map(notes.recall, parts.keys))
        missing = [number for number, part in enumerate(made) if part is None]
        size = sum(parts.sizes[number] for number in missing)
        if missing and asked.keeps_pixels:
            probes = _probes(source, work.tasks(spread(parts.known_tasks(missing), _PROBES)), plan)
            taken = {shard for part in made if part for shard in part.pixels}
            share = reuse.write_donors(stage.path, old, plan.settings, taken, probes)
            forecast.require_room(folder, (1 - share) * size / sum(parts.sizes))
        for order in _run(builder, parts.orders(missing), stage, plan, size, bool(source.start)):
            made[order.number] = part = notes.take(order.key)
            if asked.strict and part.failures:
                work.fail(part.failures, first=sum(parts.sizes[: order.number]))
                index.refuse_bad(source.samples.skipped(), [], {})
        for part in filter(None, made):
            whole.add(part)
        if isinstance(parts, ListParts):
            index.add_list(whole, work, plan, stage, write)
            whole.sources += map(write, parts.sources())
        if asked.strict:
            index.refuse_bad(whole.problems, whole.dropped, whole.tally.blanks)
        watched = map(write, index_shards.of_watched(_watched(source)))
        manifest = Manifest(
            describe(source, plan, whole, asked.recipe),
            index=whole.index,
            pixels=list(dict.fromkeys(whole.pixels)),
            sources=[*watched, *dict.fromkeys(whole.sources)],
            report=write(index_shards.of_report(whole.problems, whole.dropped)),
            parts=write(notes.as_values()),
        )
        store = stage.commit(manifest)
    if asked.keeps_pixels:
        progress.summarise(store, time.monotonic() - began, whole.reused)
    return store, whole.pixel_bytes


def _plan(asked: Build) -> tuple[Work, BuildPlan, survey.Forecast]:
    source, options = asked.source, asked.options
    if asked.strict:
        index.refuse_bad_samples(source.samples)
    schema, assumed = Schema(source.column_map.schema), source.column_map.flags.assumed
    work = Work(source.samples, schema, assumed)
    small = survey.while_small(schema, options, decoding_of(assumed))
    forecast = survey.forecast(source, work, options, small)
    if start := source.start:
        forecast = forecast.times(start.shards.size / start.size)
    settings = forecast.settings(small)
    plan = BuildPlan(
        tuple(schema), settings, assumed, forecast.size, asked.strict, asked.keeps_pixels
    )
    return work, plan, forecast


def _probes(source: Source, tasks: list[Task], plan: BuildPlan) -> list[bytes]:
    """Return the keys by which an earlier build would have these tasks."""
    encoder = Encoder(plan.schema, plan.settings)
    loaded = (encoder.load(task, source.files) for task in tasks)
    return [encoder.key_of(task) for task in loaded if isinstance(task, Loaded)]


def _run(
    builder: Builder,
    orders: Iterator[PartOrder],
    stage: BuildStage,
    plan: BuildPlan,
    size: int,
    in_bytes: bool,
) -> Iterator[PartOrder]:
    shown, action = 0, "Building" if plan.keeps_pixels else "Checking"
    with progress.progress_bar(action, size, in_bytes) as advance:

        def report(done: int) -> None:
            nonlocal shown
            stage.renew()
            advance(max(done - shown, 0))
            shown = max(done, shown)

        with contextlib.closing(builder(orders, stage.path, report)) as finished:
            yield from finished


def _watched(source: Source) -> dict[bytes, int]:
    """Return what was read beside the samples' files, or raise if an archive has changed since."""
    archives = tree.archives_in_use()
    for path, seen in archives.items():
        objects.check_unchanged(path, seen)
    return {os.fsencode(x): seen.version for x, seen in archives.items()} | source.watch.versions()
