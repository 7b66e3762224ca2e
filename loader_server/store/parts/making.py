"""Read one source shard, and write its part of the store. Build workers run this."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from loader_client.protocol.fields import SPLITS, Schema
from loader_server.sources import gaps
from loader_server.sources.shards import agreement, reading, tables
from loader_server.sources.shards.samples import Header
from loader_server.sources.source import Source
from loader_server.sources.table import Problem, Table
from loader_server.sources.watch import Watch
from loader_server.storage import secrets, snapshot
from loader_server.storage.objects import Blocks
from loader_server.store import index, index_shards, staging
from loader_server.store.encode import encode_job
from loader_server.store.parts.orders import Order, Part
from loader_server.store.pixel_shards import Keys, PixelShards, name_hash
from loader_server.store.tally import Piece, Tally
from loader_server.store.tasks import Encoded, Failed, Job, Work, crashed
from loader_server.workers.progress import preparing

_MOST_ROWS, _MOST_NOTES = 1 << 14, 20
_NO_PIXELS = memoryview(b"")


def distinct(notes: Iterable[str]) -> list[str]:
    """The first of those that differ only in their shard and their numbers."""
    firsts: dict[str, str] = {}
    for note in notes:
        firsts.setdefault(re.sub(r"\d+", "", note.partition(": ")[2]), note)
    return list(firsts.values())[:_MOST_NOTES]


@snapshot.taken()
def make_part(
    order: Order, folder: Path, progress: np.ndarray, report: Callable[[int], None]
) -> Part:
    """`progress[0]` follows the number of the sample in hand. `report` hears of bytes read."""
    secrets.take_over(order.secrets)
    asked, pattern, header = order.plan.asked, order.plan.pattern, Header()
    with contextlib.ExitStack() as stack:
        blocks = stack.enter_context(Blocks(order.shard.path, order.shard.seen, order.known))
        blocks.is_carried = order.is_carried
        maker = stack.enter_context(contextlib.closing(_Maker(order, folder, progress)))
        batches = reading.batches(asked, blocks, header)
        stack.enter_context(contextlib.closing(batches))
        while True:
            with preparing():  # A slow network has its own bounds, and is no hang.
                batch = next(batches, None)
            if batch is None:
                break
            maker.add(tables.later(asked, pattern, order.shard, header, batch))
            if len(header.watch.stamps) >= _MOST_ROWS:
                maker.write_sources(header.watch)
            report(int(header.share * order.shard.seen.size))
        maker.flush()
        maker.write_sources(header.watch)
    if header.columns:
        agreement.check_complete(order.shard, header.columns, pattern.columns)
    maker.part.columns, maker.part.folders = list(header.columns), sorted(header.folders)
    return maker.part


class _Maker:
    def __init__(self, order: Order, folder: Path, progress: np.ndarray) -> None:
        self._order, self._progress, self.part = order, progress, Part()
        self._write = functools.partial(staging.write_into, folder)
        self._pixels = PixelShards(self._write, order.source_bytes)
        self._pieces: list[Piece] = []
        self._homes: list[int] = []
        self._text_bytes = 0

    def add(self, source: Source) -> None:
        table, part, settings = source.table, self.part, self._order.plan.settings
        part.notes = distinct(part.notes + table.warnings)
        if not len(table):
            self._report(table, table.problems)
            return
        work = Work(table, source.schema, source.reader)
        records, failures = self._encode(work, table)
        kept, problems = index.skipped(table, work, failures)
        table = table.select(kept)
        self._report(table, problems)
        if not records:
            return
        schema = self._as_stored(source)
        piece = index.piece_of(table, schema, settings, records, work.places[kept, 1])
        part.tally.add(Tally.of(piece, table, schema, records))
        self._note_labels(table)
        self._pieces.append(piece)
        self._text_bytes += piece.rows.nbytes + sum(sum(map(len, each)) for each in piece.texts)
        if len(self._homes) >= _MOST_ROWS or self._text_bytes >= index_shards.MOST_BYTES:
            self.flush()

    def _report(self, kept: Table, problems: list[Problem]) -> None:
        if problems and self._order.strict:
            raise index.strict_error(min(problems, key=lambda problem: problem.line))
        self.part.problems += problems
        self.part.note_gap(gaps.first_gap(kept, problems))

    def _as_stored(self, source: Source) -> Schema:
        if self._order.plan.pattern.classes != "names":
            return source.schema
        return index.with_settled_labels(source.schema, source.table)

    def _encode(self, work: Work, table: Table) -> tuple[list[Encoded], dict[int, Failed]]:
        """No two samples share a task."""
        order, settings, unused = self._order, self._order.plan.settings, np.zeros(1, np.int64)
        keys, records, failures = Keys(work.fields, settings), [], {}
        for row, number in enumerate(table.lines.tolist()):
            if number in order.deadly:
                failures[row] = crashed(order.deadly[number])
                continue
            self._progress[0], task = number, work.task(row)
            (record,), data = encode_job(Job([task], work.fields, settings, work.reader), unused)
            self._progress[0] = -1
            if isinstance(record, Failed):
                failures[row] = record
                continue
            self.part.pixel_bytes += len(data)
            placed, home = self._pixels.add(
                record,
                memoryview(data) if order.keeps_pixels else _NO_PIXELS,
                keys(record.digests, task.subjects),
                name_hash(table.paths[row]),
            )
            records.append(placed)
            self._homes.append(home)
        return records, failures

    def _note_labels(self, table: Table) -> None:
        part, pattern = self.part, self._order.plan.pattern
        part.has_splits |= table.splits is not None
        if (labels := table.columns.get("label")) is None:
            return
        low, high = part.span or (int(labels[0]), 0)
        part.span = min(low, int(labels.min())), max(high, int(labels.max()) + 1)
        if pattern.classes == "names":
            part.classes = sorted({*part.classes, *table.names["label"]})
            return
        is_test = False if table.splits is None else table.splits == SPLITS.index("test")
        part.unlabelled += int(np.count_nonzero((labels == -1) & ~np.asarray(is_test)))
        if not pattern.class_names:
            part.numbered |= table.class_names

    def flush(self) -> None:
        """Write the rows so far, after the pixels that they point to."""
        if not self._pieces:
            return
        with preparing():
            self._pixels.finish()
            rows = np.concatenate([each.rows.view(np.uint8) for each in self._pieces])
            texts = zip(*(each.texts for each in self._pieces), strict=True)
            whole = Piece(
                rows.view(self._pieces[0].rows.dtype),
                [[text for own in place for text in own] for place in texts],
            )
            values = index_shards.of_rows(whole, np.array(self._homes), self._pixels.homes)
            self.part.index.append(self._write(values, len(self._homes)))
        self.part.pixels = list(self._pixels.homes.values())
        self._pieces, self._homes, self._text_bytes = [], [], 0

    def write_sources(self, watch: Watch) -> None:
        """Move the stamps into shards, so that no process has to hold them all."""
        with preparing():
            self.part.sources += map(self._write, index_shards.of_watched(watch.versions()))
        watch.stamps.clear()

    def close(self) -> None:
        self._pixels.close()
