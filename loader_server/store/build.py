"""Build a source's store beside the current version, and then replace that.

The source is cut into parts: a shard is one, and a list has one for each run of its images. Only
the parts that no earlier build has finished are made, by whatever builder is given.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shlex
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Schema
from loader_server import plain_json
from loader_server.messages import megabytes, say
from loader_server.problems import BAD_MASK, Fault, Problem, as_utf8
from loader_server.sources.files import Files
from loader_server.sources.opening import Source
from loader_server.sources.samples import spread
from loader_server.sources.shards.stream import Start
from loader_server.storage import objects, secrets, snapshot, tree
from loader_server.storage.watch import COVERED
from loader_server.store import cache, index, progress, reuse, shards, survey
from loader_server.store import folder as folders
from loader_server.store.encode import Encoder, Work, usual_shard_bytes
from loader_server.store.manifest import READING, Description, Manifest
from loader_server.store.options import Options
from loader_server.store.parts import Builder, BuildPlan, Part, PartOrder, ShardOrder
from loader_server.store.reader import Store

_PROBES, _THREADS, _SHOWN_PROBLEMS, _SHOWN_CAUSES = 32, 16, 5, 8
# A part has about as many images as fill a shard of pixels, within these bounds.
_LEAST_TASKS, _USUAL_TASKS, _MOST_PARTS = 8, 1024, 4096


class MostlyBad(LoaderError):
    """More than half of a source's samples would be skipped."""

    def __init__(self, problems: list[Problem], kept: int) -> None:
        super().__init__(
            f"{printable(problems[0].file)}: {len(problems)} of {len(problems) + kept} samples "
            f"would be skipped, which is more than half. {_first_of_each_cause(problems)}"
        )
        self.problems = problems


def _key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(plain_json.dumps((READING, parts)).encode())


class _ShardParts:
    """Makes a part of each shard. It has rows too, so its key covers the whole column map."""

    def __init__(self, source: Source, start: Start, plan: BuildPlan) -> None:
        self._start, self._plan, listed = start, plan, start.shards
        self._column_map = plain_json.dumps(source.column_map)
        others = [x for x in source.watch.versions().items() if x[0] not in listed.watched]
        self._joined = joined = _key_of(ascii(others if listed.joined else []))
        common = _key_of(self._column_map, plan.settings, plan.keeps_pixels, start.root, joined)
        self.keys = [_key_of(common, shard) for shard in listed.members]
        self.sizes = [shard.seen.size for shard in listed.members]

    def orders(self, numbers: Iterable[int]) -> Iterator[PartOrder]:
        start, plan, urls = self._start, self._plan, secrets.for_worker()
        reading = self._column_map, start.shards.joined, self._joined
        for number in numbers:
            shard, key = start.shards.members[number], self.keys[number]
            known = start.fetched if shard is start.first else []
            source = ShardOrder(shard, *reading, start.folder_of(shard), known)
            yield PartOrder(key, number, shard.seen.size, plan, source=source, secrets=urls)


class _ListParts:
    """Cuts a list's tasks into parts of pixels. A key covers only labels that pixels depend on.

    The files' versions are taken before any is read, so that an edit in between counts as one.
    """

    def __init__(self, work: Work, files: Files, plan: BuildPlan, file_bytes: float) -> None:
        self._work, self._files, self._plan = work, files, plan
        cost = max(plan.store_bytes, file_bytes) / max(len(work), 1)
        least = min(usual_shard_bytes(cost * len(work)) / max(cost, 1), _USUAL_TASKS)
        # A power of two seldom changes, and so the cuts stay as a list grows.
        least = 1 << int(np.log2(max(least, len(work) / _MOST_PARTS, _LEAST_TASKS)))
        names = map(os.fsencode, work.samples.names[work.firsts])
        self.cuts = list(index.cuts(names, np.zeros(len(work)), least))
        self.sizes, self.keys, self._versions = list(map(len, self.cuts)), [], []
        archives = sorted(seen.version for seen in tree.archives_in_use().values())
        common = Encoder(plan.schema, plan.settings).key, plan.keeps_pixels, archives
        for tasks in map(work.tasks, self.cuts):
            versions = [files.version(x) for task in tasks for x in task.references]
            content = msgspec.msgpack.encode((common, tasks, versions))
            self.keys.append(xxhash.xxh3_128_hexdigest(content))
            self._versions.append(np.array(versions, np.uint64))

    def sources(self) -> Iterator[shards.Values]:
        """Yield the values that list the files whose change makes the store stale."""
        tasks = itertools.chain.from_iterable(map(self._work.tasks, self.cuts))
        references = [reference for task in tasks for reference in task.references]
        versions = np.concatenate(self._versions)
        is_kept = (versions != COVERED) & [b"\0" not in reference for reference in references]
        return index.of_sources(list(itertools.compress(references, is_kept)), versions[is_kept])

    def orders(self, numbers: Iterable[int]) -> Iterator[PartOrder]:
        """Yield the orders. Threads read their files in archives and at URLs, two parts ahead."""
        ahead: deque[tuple[PartOrder, dict[bytes, Future[bytes | Fault]]]] = deque()
        with snapshot.Threads(_THREADS) as threads:
            for number in numbers:
                tasks = self._work.tasks(self.cuts[number])
                far = self._files.far(x for task in tasks for x in task.references)
                order = PartOrder(self.keys[number], number, len(tasks), self._plan, tasks)
                ahead.append((order, {x: threads.submit(self._files.fetch, x) for x in far}))
                while len(ahead) > (2 if far else 0):
                    yield self._carrying(*ahead.popleft())
            yield from itertools.starmap(self._carrying, ahead)

    def _carrying(self, order: PartOrder, reads: dict[bytes, Future[bytes | Fault]]) -> PartOrder:
        carried = {reference: read.result() for reference, read in reads.items()}
        return msgspec.structs.replace(order, files=Files(carried, self._files.spool))


def build(
    source: Source,
    options: Options,
    folder: Path,
    builder: Builder,
    strict: bool = False,
    recipe: str = "",
    keeps_pixels: bool = True,
) -> tuple[Store, int]:
    """Return the store and the bytes of its new pixels. One without pixels only serves a report."""
    began = time.monotonic()
    if strict:
        index.refuse_bad_samples(source.samples)
    schema, assumed = tuple(source.column_map.schema), source.column_map.flags.assumed
    work = Work(source.samples, Schema(schema), assumed)
    settings, file_bytes, size, by_encoding = survey.forecast(source, work, options)
    plan = BuildPlan(schema, settings, assumed, size, strict, keeps_pixels)
    parts: _ShardParts | _ListParts
    if source.start:
        parts = _ShardParts(source, source.start, plan)
    else:
        parts = _ListParts(work, source.files, plan, file_bytes)
    with folders.staged(folder) as stage:
        notes, whole = reuse.Notes(stage), Part()
        made = list(map(notes.recall, parts.keys))
        missing = [number for number, part in enumerate(made) if part is None]
        to_do = sum(parts.sizes[number] for number in missing)
        if missing and plan.keeps_pixels:
            taken = {shard for part in made if part for shard in part.pixels}
            numbers = np.arange(len(work))  # The first samples stand for all shards.
            if isinstance(parts, _ListParts):
                numbers = np.concatenate([parts.cuts[number] for number in missing])
            some = work.tasks(spread(numbers, _PROBES))
            probes = list(Encoder(schema, settings).keys_of(some, source.files))
            if share := 1 - reuse.write_donors(stage, settings, taken, probes):
                cache.require_room(folder, size * share * to_do / sum(parts.sizes), by_encoding)

        def report(done: int) -> None:
            stage.renew()
            advance(at_least=done)

        action = "Building" if plan.keeps_pixels else "Checking"
        with (
            progress.progress_bar(action, to_do, bool(source.start)) as advance,
            contextlib.closing(builder(parts.orders(missing), stage.path, report)) as finished,
        ):
            for order in finished:
                made[order.number] = part = notes.take(order.key)
                if strict and part.failures:
                    work.fail(part.failures, first=sum(parts.sizes[: order.number]))
                    index.refuse_bad(source.samples.skipped(), [], {})
        for part in filter(None, made):
            whole.add(part)
        if isinstance(parts, _ListParts):
            index.add_list(whole, work, plan, stage)
            whole.sources += map(stage.write, parts.sources())
        if strict:
            index.refuse_bad(whole.problems, whole.dropped, whole.tally.blanks)
        watched = map(stage.write, index.of_watched(_watched(source)))
        dropped = {"dropped": _packed(whole.dropped)} if whole.dropped else {}
        manifest = Manifest(
            _describe(source, plan, whole, recipe),
            index=whole.index,
            pixels=list(dict.fromkeys(whole.pixels)),
            sources=[*watched, *dict.fromkeys(whole.sources)],
            report=stage.write({"problems": _packed(whole.problems)} | dropped),
            parts=stage.write({"notes": msgspec.msgpack.encode(notes.used, order="sorted")}),
        )
        store = stage.commit(manifest.encode())
    if plan.keeps_pixels:
        _summarise(store, time.monotonic() - began, whole)
    return store, whole.pixel_bytes


def _packed(problems: list[Problem]) -> bytes:
    return json.dumps(list(map(dataclasses.astuple, problems))).encode()


def _watched(source: Source) -> dict[bytes, int]:
    """Return what was read beside the samples' files, or raise if an archive has changed since."""
    archives = tree.archives_in_use()
    for path, seen in archives.items():
        objects.check_unchanged(path, seen)
    return {os.fsencode(x): seen.version for x, seen in archives.items()} | source.watch.versions()


def _describe(source: Source, plan: BuildPlan, whole: Part, recipe: str) -> Description:
    """Return the description, or raise what only all the samples together can tell."""
    column_map, tally, schema = source.column_map, whole.tally, Schema(plan.schema)
    if len(whole.problems) > tally.count:
        raise MostlyBad(whole.problems, tally.count)
    notes = tally.warnings(schema, plan.assumed)
    fields = tuple(tally.finished(field, printable(source.samples.files[0])) for field in schema)
    content = msgspec.msgpack.encode((fields, plan.settings, source.mirror, tally.digest))
    altered = {"shrunk": tally.is_shrunk, "recompressed": tally.is_lossy}
    masks = [problem for problem in whole.dropped if problem.cause == BAD_MASK]
    boxes = [problem for problem in whole.dropped if problem.cause != BAD_MASK]
    losses = []
    for lost, one, several, fate in (
        (whole.problems, "sample", "samples", "skipped"),
        (boxes, "box", "boxes", "dropped from images that stay"),
        (masks, "mask", "masks", "dropped, in whole or in part"),
    ):
        if lost:
            counted = f"1 {one} is" if len(lost) == 1 else f"{len(lost)} {several} are"
            losses.append(as_utf8(f"{counted} {fate}. {_first_of_each_cause(lost)}"))
    return Description(
        fingerprint=xxhash.xxh3_128_hexdigest(content),
        count=tally.count,
        schema=fields,
        settings=plan.settings,
        mirror=source.mirror,
        has_splits=tally.has_splits,
        extremes=[sample for _, sample in tally.extents],
        altered=[word for word, holds in altered.items() if holds],
        skipped=len(whole.problems),
        source_format=column_map.format,
        roles=column_map.roles,
        notes=list(map(as_utf8, notes)),
        recipe=recipe,
        remarks=list(map(as_utf8, source.remarks)),
        of_skipped=losses,
        assumed={name: as_utf8(value) for name, value in plan.assumed.items()},
        reading=READING,
        dropped=len(whole.dropped),
        maskless=tally.maskless_note(),
        gap=whole.gap,
        has_given_classes=bool(column_map.flags.classes or column_map.flags.like),
        blanks={key: as_utf8(note) for key, note in tally.blanks.items()},
    )


def _first_of_each_cause(problems: Sequence[Problem]) -> str:
    counts = Counter(problem.cause for problem in problems).most_common(_SHOWN_CAUSES)
    firsts = {problem.cause: problem for problem in reversed(problems)}
    lines = (f"\n  {firsts[cause]} ({count} in all)" for cause, count in counts)
    return f"`loader-server check` names each bad one.{''.join(lines)}"


def _summarise(store: Store, seconds: float, whole: Part) -> None:
    described, problems = store.description, whole.problems
    say(
        f"Built {printable(store.folder)} in {seconds:.1f} s: {len(store)} samples "
        f"({described.source_format}), {described.settings.encoding}, {megabytes(store.size())}"
        + (f", {whole.reused} images reused." if whole.reused else ".")
    )
    skipped = [f"{problem} Skipped." for problem in problems[:_SHOWN_PROBLEMS]]
    for note in described.remarks + described.notes + store.notes_on_size() + skipped:
        say(note)
    if problems:
        causes = Counter(problem.cause for problem in problems).most_common()
        counts = ", ".join(f"{cause}: {count}" for cause, count in causes)
        command = f"loader-server check --store {printable(shlex.quote(str(store.folder)))}"
        say(f"Skipped {len(problems)} ({counts}). This lists them: {command}")
