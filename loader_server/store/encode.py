"""Find the distinct images of some samples, encode them, and pack their blobs into shards."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs import images, jpeg, table
from loader_server.codecs.codec import BadImage, Blob, Placement, Rendition
from loader_server.codecs.settings import Settings, Size, Subject
from loader_server.fields.image import Image
from loader_server.fields.kind import Facts, LabelKind, PixelKind
from loader_server.fields.table import having
from loader_server.sources.files import Files
from loader_server.sources.samples import Samples
from loader_server.store import frames, shards, versions
from loader_server.store.frames import Evidence, Exif
from loader_server.store.manifest import READING
from loader_server.store.shards import Shard

ALIGNMENT, MOST_TASKS = 16, 1 << 14
# Shards grow with the store, because a process can map only some 65,000 files.
_LEAST_BYTES, _MOST_BYTES, _SHARDS = 16 << 20, 256 << 20, 4096
_BLANK = Rendition(b"", 0, 0, 0, Placement()), {"blank": 1}
_FILES = jpeg.JPEG_FILE.number, table.IMAGE_FILE.number


class Task(msgspec.Struct, array_like=True, gc=False):
    """An image with its further files, for all the samples that have these files.

    Attributes:
        references: There is one for each pixel field.
        subjects: These are in a `frame` of that size, or in pixels if it is zero.
        evidence: It is None if no label depends on the image's rotation.
    """

    references: tuple[bytes, ...]
    subjects: list[Subject] = []
    frame: tuple[float, float] = (0, 0)
    evidence: Evidence | None = None


class Encoded(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A blob and facts for each pixel field, and the image's quick renditions.

    The blobs' offsets count from `start`, in the bytes that come with it.

    Attributes:
        crops: There is one for each subject, or None.
        copies: There is one for each of `Settings.copy_sides`, or None.
        original_length: So many of the last bytes are the image's file, which lies behind quick
            renditions. A store keeps those bytes in a shard of originals, at `original_start`.
    """

    start: int
    length: int
    size: Size
    blobs: list[Blob]
    facts: list[Facts]
    crops: list[Blob | None]
    copies: list[Blob | None] = []
    original_length: int = 0
    original_start: int = 0
    exif: Exif = Exif.NO_MATTER

    def is_intact(self, data: memoryview) -> bool:
        """Return whether its blobs pass their checksums. `data` begins at `start`."""
        blobs, digest = [*self.blobs, *self.crops, *self.copies], xxhash.xxh3_64_intdigest
        return all(digest(data[x.offset : x.offset + x.size]) == x.checksum for x in blobs if x)


class Failed(msgspec.Struct, array_like=True, tag=1, gc=False):
    """Why a task failed. `message` follows the name of its file for this pixel `field`."""

    field: int
    cause: str
    message: str


class Work:
    """The tasks of the usable samples, by number. Each is made when it is asked for.

    Attributes:
        places: Each sample's task and its subject there, or -1 for none.
        firsts: Each task's first sample.
    """

    def __init__(self, samples: Samples, schema: Schema, assumed: Mapping[str, str]) -> None:
        self.samples, self._keys = samples, [field.name for field, _ in having(schema, PixelKind)]
        usable = np.flatnonzero(samples.is_usable)
        files = zip(*(samples.references[key][usable] for key in self._keys), strict=True)
        marks = np.fromiter(map(xxhash.xxh3_128_digest, map(b"\0".join, files)), "S16", len(usable))
        _, firsts, tasks = np.unique(marks, return_index=True, return_inverse=True)
        self.firsts = usable[np.sort(firsts)]
        self.places = np.full((len(samples), 2), -1, np.int32)
        self.places[usable, 0] = self.firsts.searchsorted(usable[firsts])[tasks]
        self._subjects, self._subject_ends = np.zeros((0, 4)), np.zeros(len(self) + 1, np.int64)
        self._frames = self._evidence = None
        for field, kind in having(schema, LabelKind):
            if (boxes := kind.subjects(field, samples.columns)) is not None:
                self._share_out(boxes)
                self._frames = frames.stated_frames(samples, field.name, assumed)[self.firsts]
        if samples.coordinates() and "exif" not in assumed:
            reach = np.full((len(self), 2), np.nan)
            np.fmax.at(reach, self.places[usable, 0], frames.reach_of(samples)[usable])
            sizes = samples.stated_sizes
            stated = reach * 0 if sizes is None else sizes[self.firsts]
            # A stated oblong size decides alone, so then a corrected label changes no task.
            self._evidence = np.hstack([stated, reach * ~np.diff(stated).astype(bool)])

    def _share_out(self, boxes: np.ndarray) -> None:
        """Give each task the distinct subjects of its samples, in their order."""
        rows = np.flatnonzero((boxes[:, 0] <= boxes[:, 2]) & (self.places[:, 0] >= 0))
        tasks = self.places[rows, 0]
        pairs = np.column_stack([tasks, boxes[rows]])
        _, firsts, same = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        order = np.lexsort((firsts, tasks[firsts]))
        self._subjects = boxes[rows[firsts[order]]]
        self._subject_ends = tasks[firsts[order]].searchsorted(np.arange(len(self) + 1))
        self.places[rows, 1] = np.argsort(order)[same.ravel()] - self._subject_ends[tasks]

    def __len__(self) -> int:
        return len(self.firsts)

    def tasks(self, numbers: np.ndarray) -> list[Task]:
        rows = self.firsts[numbers]
        files = zip(*(self.samples.references[key][rows] for key in self._keys), strict=True)
        tasks = list(map(Task, files))
        if self._frames is not None:
            for task, number in zip(tasks, numbers.tolist(), strict=True):
                start, stop = self._subject_ends[number : number + 2]
                task.subjects = list(map(tuple, self._subjects[start:stop].tolist()))
                task.frame = tuple(self._frames[number].tolist())
        if self._evidence is not None:
            for task, evidence in zip(tasks, self._evidence[numbers].tolist(), strict=True):
                task.evidence = None if np.isnan(evidence[2]) else tuple(evidence)
        return tasks

    def fail(self, failures: Mapping[int, Failed], first: int = 0) -> None:
        """Give the samples of these tasks their faults. The tasks count from `first`."""
        samples, tasks = self.samples, self.places[:, 0] - first
        for row in np.flatnonzero(np.isin(tasks, list(failures))).tolist():
            failure = failures[int(tasks[row])]
            listed = samples.paths[self._keys[failure.field]][row]
            samples.faults[row] = failure.cause, f"{listed} {failure.message}"


class Loaded(NamedTuple):
    """A task's files, with None for a blank, and the image's header and its subjects in pixels."""

    image: bytes
    others: list[bytes | None]
    header: images.ImageHeader
    exif: Exif
    subjects: list[Subject]


class Encoder:
    """Encodes the tasks of a source whose pixel fields and settings these are."""

    def __init__(self, schema: tuple[Field, ...], settings: Settings) -> None:
        self.fields, self._settings = list(having(Schema(schema), PixelKind)), settings
        self._as_stored = replace(settings, decoding=replace(settings.decoding, exif="ignore"))
        kinds = [(field.kind, field.shape, field.scale, field.reading) for field, _ in self.fields]
        self.key = msgspec.msgpack.encode((settings, kinds, READING))

    def load(self, task: Task, files: Files) -> Loaded | Failed:
        contents: list[bytes | None] = []
        try:
            image = files.read(task.references[0])
            header = images.read_header(image, self._settings.decoding)
            contents.append(image)
            for reference in task.references[1:]:
                contents.append(files.read(reference) if reference else None)
        except BadImage as error:
            return Failed(len(contents), error.cause, str(error))
        exif = frames.judge_exif(header.size, header.orientation, task.evidence)
        if exif == Exif.STORED:
            header = images.read_header(image, self._as_stored.decoding)
        subjects = task.subjects
        if all(task.frame):
            x, y = header.width / task.frame[0], header.height / task.frame[1]
            subjects = [(a * x, b * y, c * x, d * y) for a, b, c, d in subjects]
        return Loaded(image, contents[1:], header, exif, subjects)

    def key_of(self, loaded: Loaded) -> bytes:
        """Return a hash of all that the task's blobs depend on, and of nothing else."""
        digests = [x and xxhash.xxh3_128_digest(x) for x in (loaded.image, *loaded.others)]
        crops = [self._settings.subject_crop(x, loaded.header.size) for x in loaded.subjects]
        content = msgspec.msgpack.encode((digests, crops, loaded.exif))
        return xxhash.xxh3_128_digest(self.key + content)

    def keys_of(self, tasks: Iterable[Task], files: Files) -> Iterator[bytes]:
        """Yield the keys of those tasks whose files can be read."""
        return (self.key_of(x) for task in tasks if isinstance(x := self.load(task, files), Loaded))

    def encode(self, loaded: Loaded) -> tuple[Encoded, bytes] | Failed:
        """Return the record, and the bytes in which its blobs lie."""
        picture, files, header, exif, subjects = loaded
        settings = self._as_stored if exif == Exif.STORED else self._settings
        crops = [settings.subject_crop(subject, header.size) for subject in subjects]
        wanted, others, facts = crops + settings.copies(header.size, header.lossy), [], []
        try:
            first, kept = self.fields[0][0], list(filter(None, wanted))
            (whole, *quick), noted = Image().renditions(first, picture, header, kept, settings)
            facts.append(noted)
            for (field, kind), file in zip(self.fields[1:], files, strict=True):
                made = _BLANK if file is None else kind.encode(field, file, header, settings)
                others.append(made[0])
                facts.append(made[1])
        except BadImage as error:
            return Failed(len(facts), error.cause, str(error))
        pieces, blobs, length = list[bytes | memoryview](), [], 0
        for data, codec, width, height, placement, tag in (*others, *quick, whole):
            view = (data.data if isinstance(data, np.ndarray) else memoryview(data)).cast("B")
            checksum = xxhash.xxh3_64_intdigest(view)
            blobs.append(Blob(length, len(view), checksum, codec, tag, width, height, *placement))
            pieces += [view, padding := bytes(-len(view) % ALIGNMENT)]
            length += len(view) + len(padding)
        image, rest = blobs.pop(), iter(blobs)
        record = Encoded(0, length, header.size, [image, *(next(rest) for _ in others)], facts, [])
        of_wanted = [None if crop is None else next(rest, None) for crop in wanted]
        record.crops, record.copies = of_wanted[: len(crops)], of_wanted[len(crops) :]
        record.original_length = length - image.offset if quick and image.codec in _FILES else 0
        record.exif = exif
        return record, b"".join(pieces)


def usual_shard_bytes(store_bytes: float) -> int:
    """Return the size of a shard of pixels in a store of this size."""
    return int(min(max(store_bytes / _SHARDS, _LEAST_BYTES), _MOST_BYTES))


def offer(stage: Path, shard: Shard) -> None:
    """Let later builds find this shard of pixels, even if its part is never finished."""
    (stage / f"{shard.name}.json").write_bytes(msgspec.json.encode(shard))


def offered(folder: Path) -> Iterator[tuple[Path, Shard]]:
    for note in sorted((folder / versions.BUILDING).glob("*.*/*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            yield note.with_suffix(".mdb"), msgspec.json.decode(note.read_bytes(), type=Shard)


class PixelShards:
    """Packs encoded tasks into shards, in order, with the keys that later builds find them by."""

    def __init__(self, stage: Path, store_bytes: float) -> None:
        self._stage, self._most_bytes = stage, 2 * usual_shard_bytes(store_bytes)
        self._homes, self._records = list[Shard](), list[Encoded]()
        self._keys, self._pixels, self._originals = bytearray(), bytearray(), bytearray()

    def add(self, record: Encoded, data: bytes, key: bytes) -> tuple[Encoded, int]:
        """Return the record as it lies in its shard, and that shard's number."""
        record = replace(record, start=len(self._pixels), original_start=len(self._originals))
        home, quick = len(self._homes), record.length - record.original_length
        self._records.append(record)
        self._keys += key
        self._pixels += memoryview(data)[:quick]
        self._originals += memoryview(data)[quick:]
        size = len(self._pixels) + len(self._originals)
        if size >= self._most_bytes or len(self._records) >= MOST_TASKS:
            self.finish()
        return record, home

    def finish(self) -> list[Shard]:
        """Write what is left, and return the list of shards. The caller may append to it."""
        if self._records:
            records, stage = msgspec.msgpack.encode(self._records), self._stage
            values: shards.Values = {"pixels": self._pixels, "records": records, "keys": self._keys}
            files = shards.write(stage, {"pixels": self._originals}) if self._originals else None
            self._homes.append(replace(shards.write(stage, values), originals=files))
            offer(stage, self._homes[-1])
            for part in (self._records, self._keys, self._pixels, self._originals):
                del part[:]
        return self._homes
