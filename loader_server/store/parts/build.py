"""Build the store of a source in shards: only the parts that no earlier build has finished."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path

from loader_server.sources.shards.naming import Shards
from loader_server.sources.shards.tables import Asked
from loader_server.storage import secrets
from loader_server.storage.objects import Block
from loader_server.store import index, index_shards, progress
from loader_server.store.build import staged
from loader_server.store.manifest import Manifest
from loader_server.store.options import Options
from loader_server.store.parts import notes as noting
from loader_server.store.parts.notes import Notes
from loader_server.store.parts.opening import Opening, open_first
from loader_server.store.parts.orders import Builder, Order, Part, Plan, key_of
from loader_server.store.parts.summary import Summary
from loader_server.store.reader import Store
from loader_server.store.staging import Stage


@dataclass(frozen=True)
class ShardRequest:
    """`watched` has the files that flags name. Without `keeps_pixels`, it is only for a report."""

    shards: Shards
    asked: Asked
    options: Options
    watched: dict[bytes, int]
    recipe: str
    strict: bool = False
    keeps_pixels: bool = True


def _opening(
    request: ShardRequest, asked: Asked, stage: Stage, notes: Notes
) -> tuple[Opening, list[Block]]:
    first = request.shards.each[0]
    key = key_of(asked, request.options, first, sorted(request.watched.values()))
    if opening := notes.recall(key, Opening):
        return opening, []
    opening, fetched = open_first(asked, first, request.options)
    noting.put(stage.path, key, opening)
    notes.take(key)
    return opening, fetched


def build_parts(request: ShardRequest, folder: Path, builder: Builder) -> tuple[Store, int]:
    """With the bytes that its pixels take."""
    began, shards, source = time.monotonic(), request.shards, request.asked.spec.lists[0]
    # A part is the same under any pattern that names its shard.
    asked = dataclasses.replace(
        request.asked, spec=dataclasses.replace(request.asked.spec, lists=())
    )
    with staged(folder) as (stage, old):
        notes = Notes(stage, old)
        opening, fetched = _opening(request, asked, stage, notes)
        forecast = opening.forecast.times(shards.size)
        plan = Plan(asked, opening.pattern, forecast.settle(opening.settings))
        common = key_of(plan, request.keeps_pixels)
        keys = [key_of(common, shard) for shard in shards.each]
        orders, reused = [], 0
        for number, (key, shard) in enumerate(zip(keys, shards.each, strict=True)):
            if part := notes.recall(key, Part):
                reused += part.tally.count
                continue
            orders.append(
                Order(
                    *(key, plan, shard, number, shards.size, request.strict, request.keeps_pixels),
                    secrets=secrets.for_worker(),
                    known=[] if number else fetched,
                )
            )
        if request.keeps_pixels:
            forecast.require_room(folder, sum(x.shard.seen.size for x in orders) / shards.size)
        _run(orders, stage, notes, builder, "Building" if request.keeps_pixels else "Checking")
        summary = Summary()
        for key in keys:
            summary.add(notes.part(key))
        whole, write = summary.whole, index_shards.Writer(stage, old)
        if request.strict and whole.problems:
            raise index.strict_error(whole.problems[0])
        index.check_enough(source, whole.problems, whole.tally.count)
        watched = index_shards.of_watched(shards.watched | request.watched)
        manifest = Manifest(
            summary.describe(source, shards, opening, plan, request.recipe),
            index=whole.index,
            pixels=list(dict.fromkeys(whole.pixels)),
            sources=[*map(write, watched), *dict.fromkeys(whole.sources)],
            report=write(index_shards.of_report(whole.problems)),
            parts=write(notes.as_values()),
        )
        store = stage.commit(manifest)
    if request.keeps_pixels:
        progress.summarise(store, time.monotonic() - began, reused)
    return store, whole.pixel_bytes


def _run(orders: list[Order], stage: Stage, notes: Notes, builder: Builder, action: str) -> None:
    keys, shown = {order.number: order.key for order in orders}, 0
    with progress.progress_bar(action, sum(x.shard.seen.size for x in orders), True) as advance:

        def report(count: int) -> None:
            nonlocal shown
            stage.renew()
            advance(max(count - shown, 0))
            shown = max(count, shown)

        with contextlib.closing(builder(orders, stage.path, report)) as numbers:
            for number in numbers:
                notes.take(keys[number])
