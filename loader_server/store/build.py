"""Build a source's store beside the current version, and then replace that.

Only the parts that no earlier build has finished are made, by whatever builder is given.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from loader_client.protocol.fields import Schema
from loader_server.sources.assumptions import decoding_of
from loader_server.sources.opening import Source
from loader_server.sources.samples import spread
from loader_server.storage import objects, tree
from loader_server.store import folder as folders
from loader_server.store import index, index_shards, progress, reuse, shards, survey
from loader_server.store.describing import describe
from loader_server.store.encode import Encoder, Loaded
from loader_server.store.layout import RowLayout
from loader_server.store.manifest import Manifest
from loader_server.store.options import Options
from loader_server.store.parts.cutting import ListParts, ShardParts
from loader_server.store.parts.notes import Notes
from loader_server.store.parts.orders import Builder, Order, Part, Plan
from loader_server.store.reader import Store
from loader_server.store.staging import Stage
from loader_server.store.tasks import Encoded, Work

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
    began, source, start = time.monotonic(), asked.source, asked.source.start
    samples = source.samples
    if asked.strict:
        index.refuse_bad(samples.skipped() + samples.problems, samples.dropped)
    work, plan, forecast = _plan(asked)
    parts = (
        ShardParts(source, start, plan) if start else ListParts(work, source.files, plan, forecast)
    )
    with folders.staged(folder) as (stage, old):
        notes, write = Notes(stage, old), index_shards.Writer(stage, old)
        made = [notes.recall(key) for key in parts.keys]
        reused = sum(part.tasks - len(part.failures) for part in made if part)
        missing = [number for number, part in enumerate(made) if part is None]
        size = sum(parts.sizes[number] for number in missing)
        if missing and asked.keeps_pixels:
            tasks = [parts.cuts[x] for x in missing] if isinstance(parts, ListParts) else []
            probes = _probes(source, work, plan, np.concatenate(tasks or [np.arange(len(work))]))
            taken = {shard for part in made if part for shard in part.pixels}
            share = reuse.write_donors(stage.path, old, plan.settings, taken, probes)
            forecast.require_room(folder, (1 - share) * size / sum(parts.sizes))
        action = "Building" if asked.keeps_pixels else "Checking"
        for order in _run(builder, parts.orders(missing), stage, action, size, bool(start)):
            made[order.number] = part = notes.take(order.key)
            reused += part.reused
            if asked.strict and part.failures:
                first = sum(parts.sizes[: order.number])
                work.fail({first + task: failure for task, failure in part.failures.items()})
                index.refuse_bad(samples.skipped() + samples.problems, samples.dropped)
        whole = Part()
        for part in filter(None, made):
            whole.add(part)
        if isinstance(parts, ListParts):
            _index_list(work, whole, plan, stage, write)
            whole.sources += map(write, parts.sources())
        if asked.strict:
            index.refuse_bad(whole.problems, whole.dropped)
        manifest = Manifest(
            describe(source, plan, whole, asked.recipe),
            index=whole.index,
            pixels=list(dict.fromkeys(whole.pixels)),
            sources=[
                *map(write, index_shards.of_watched(_watched(source))),
                *dict.fromkeys(whole.sources),
            ],
            report=write(index_shards.of_report(whole.problems, whole.dropped)),
            parts=write(notes.as_values()),
        )
        store = stage.commit(manifest)
    if asked.keeps_pixels:
        progress.summarise(store, time.monotonic() - began, reused)
    return store, whole.pixel_bytes


def _plan(asked: Build) -> tuple[Work, Plan, survey.Forecast]:
    source, options = asked.source, asked.options
    schema, assumed = Schema(source.column_map.schema), source.column_map.flags.assumed
    work = Work(source.samples, schema, assumed)
    small = survey.while_small(schema, options, decoding_of(assumed))
    forecast = survey.forecast(source, work, options, small)
    if start := source.start:
        forecast = forecast.times(start.shards.size / (start.share * start.first.seen.size))
    settings = forecast.settings(small)
    plan = Plan(tuple(schema), settings, assumed, forecast.size, asked.strict, asked.keeps_pixels)
    return work, plan, forecast


def _probes(source: Source, work: Work, plan: Plan, numbers: np.ndarray) -> list[bytes]:
    """Return the keys of a few of these tasks."""
    encoder = Encoder(plan.schema, plan.settings)
    loaded = (encoder.load(task, source.files) for task in work.tasks(spread(numbers, _PROBES)))
    return [encoder.key_of(task) for task in loaded if isinstance(task, Loaded)]


def _run(
    builder: Builder, orders: Iterator[Order], stage: Stage, action: str, size: int, in_bytes: bool
) -> Iterator[Order]:
    shown = 0
    with progress.progress_bar(action, size, in_bytes) as advance:

        def report(done: int) -> None:
            nonlocal shown
            stage.renew()
            advance(max(done - shown, 0))
            shown = max(done, shown)

        with contextlib.closing(builder(orders, stage.path, report)) as finished:
            yield from finished


def _index_list(
    work: Work, whole: Part, plan: Plan, stage: Stage, write: index_shards.Writer
) -> None:
    """Write a list's rows. The records wait in a file, since rows far apart may share a task."""
    samples, decode = work.samples, msgspec.msgpack.Decoder(Encoded).decode
    work.fail(whole.failures)
    indexer, lengths = index.Indexer(whole, plan, write), [np.zeros(1, np.int64)]
    # A task's record has the place that the task has among those that have not failed.
    places = np.cumsum(~np.isin(np.arange(len(work)), list(whole.failures))) - 1
    with tempfile.TemporaryFile(dir=stage.path) as file:
        for shard in whole.pixels:
            (packed,) = shards.read_values(stage.file_of(shard), shard, ["records"])
            raw = msgspec.msgpack.decode(packed, type=list[msgspec.Raw])
            lengths.append(np.fromiter(map(file.write, raw), np.int64))
        file.flush()
        starts = np.concatenate(lengths).cumsum()
        homes = np.repeat(np.arange(len(whole.pixels)), list(map(len, lengths[1:])))
        for rows in index_shards.cuts_of(samples, RowLayout(Schema(plan.schema), plan.settings)):
            some = samples.select(rows)
            found = places[work.places[rows[some.is_usable], 0]]
            spans = zip(
                np.diff(starts[[found, found + 1]].T)[:, 0].tolist(),
                starts[found].tolist(),
                strict=True,
            )
            records = [decode(os.pread(file.fileno(), *span)) for span in spans]
            indexer.add(
                some, work.places[rows, 1], list(zip(records, homes[found].tolist(), strict=True))
            )
            indexer.flush(whole.pixels)
    whole.problems += samples.problems
    whole.dropped += samples.dropped


def _watched(source: Source) -> dict[bytes, int]:
    """Return what was read beside the samples' files, or raise if an archive has changed since."""
    archives = tree.archives_in_use()
    for path, seen in archives.items():
        objects.check_unchanged(path, seen)
    return {os.fsencode(x): seen.version for x, seen in archives.items()} | source.watch.versions()
