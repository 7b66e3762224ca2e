"""The format of a version of a store: its manifest, and its row for each sample."""

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import DTYPES, TEXT, Field, Gap, Schema
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import OBJECTS, having
from loader_server.kernels.records import STORED_BLOB
from loader_server.store.shards import Shard, with_originals

# Format 3 only adds to format 2, so one reader serves both.
FORMAT, _OLDEST_FORMAT = 3, 2
# Raise it when a file is read otherwise than before, so that cached stores are corrected.
READING = 5
_CURE = "Copy it again, or delete it and build it again."


class Damaged(LoaderError):
    def __init__(self, store: object, what: str, cure: str = _CURE) -> None:
        super().__init__(f"The store {printable(store)} is damaged: {what}. {cure}")


class NewerStore(LoaderError):
    """A store that a later release wrote. It is never built over."""


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What a store holds.

    Attributes:
        fingerprint: A hash of the content alone, wherever the files lay and the blobs lie.
        extremes: The samples with the largest, the widest and the tallest image.
        altered: Whether the whole images were `shrunk`, and whether `recompressed`.
        roles: What each named column of the list was read as.
        notes: Warnings for the trainer. `remarks` are only for a report.
        of_skipped: The trainer's warning of the skipped samples, if there are any.
        recipe: The flags that it was built with, as text to compare.
        assumed: The values of `--assume` that were given.
        reading: The `READING` of the code that built it.
        dropped: How many boxes and masks were left out, whose images stay.
        maskless: The warning for a stream with instance masks, if some boxes have none.
        gap: The first skipped row. A store of an earlier release may skip some and lack it.
        has_given_classes: Whether `--classes` or `--like` gave the classes their numbers.
        blanks: For each field that has blank cells, a sentence on the first.
    """

    fingerprint: str
    count: int
    schema: tuple[Field, ...]
    settings: Settings
    mirror: Mirror
    has_splits: bool
    extremes: list[int]
    altered: list[str]
    skipped: int
    source_format: str
    roles: dict[str, str]
    notes: list[str]
    recipe: str
    remarks: list[str] = []
    of_skipped: list[str] = []
    assumed: dict[str, str] = {}
    reading: int = 0
    dropped: int = 0
    maskless: str = ""
    gap: Gap | None = None
    has_given_classes: bool = False
    blanks: dict[str, str] = {}


class _ManifestFile(msgspec.Struct):
    format: int
    checksum: str = ""
    store: msgspec.Raw = msgspec.Raw(b"null")


class Manifest(msgspec.Struct, frozen=True):
    """A version. Servers read `index` and `pixels`, `check` the `report`, and builds the rest."""

    description: Description
    index: list[Shard]
    pixels: list[Shard]
    sources: list[Shard]
    report: Shard
    parts: Shard | None = None

    @property
    def shards(self) -> list[Shard]:
        return with_originals([*self.index, *self.pixels, *self.sources, self.report, self.parts])

    def encode(self) -> bytes:
        checksum = xxhash.xxh3_64_hexdigest(body := msgspec.json.encode(self))
        return msgspec.json.encode(_ManifestFile(FORMAT, checksum, msgspec.Raw(body)))

    @staticmethod
    def decode(data: bytes, store: object) -> "Manifest":
        try:
            file = msgspec.json.decode(data, type=_ManifestFile)
            if file.format > FORMAT:
                raise NewerStore(
                    f"The store {printable(store)} has format {file.format}, and this "
                    f"loader-server reads up to {FORMAT}. Upgrade loader-server."
                )
            checksum = xxhash.xxh3_64_hexdigest(bytes(file.store))
            if file.format < _OLDEST_FORMAT or checksum != file.checksum:
                raise Damaged(store, "its manifest fails its checksum")
            manifest = msgspec.json.decode(file.store, type=Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Damaged(store, "its manifest is cut short or was changed") from None
        if file.format > _OLDEST_FORMAT:
            return manifest
        first, *others = manifest.description.schema  # In format 2, further pictures are targets.
        schema = first, *(replace(field, is_target=field.is_picture) for field in others)
        return replace(manifest, description=replace(manifest.description, schema=schema))


class RowLayout:
    """A row has the original's size, the split, blobs, spans of text, and the labels.

    Attributes:
        blobs: The place in `row["blobs"]` of each pixel field. A blob of size 0 is absent.
        crop: That of the subject crop, if the store has any.
        copies: Those of the quick copies, smallest first. They are the last.
        texts: The place in `row["texts"]` of each text field. The sample's name has place 0.
        boxes: The place there of the records of its boxes, if it has any.
        masks: The place there of those boxes' masks, if they have any.
    """

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.blobs = {field.name: n for n, (field, _) in enumerate(having(schema, PixelKind))}
        self.crop = len(self.blobs) if settings.subject_side else None
        first_copy = len(self.blobs) + (self.crop is not None)
        self.blobs_a_row = first_copy + len(settings.copy_sides)
        self.copies = range(first_copy, self.blobs_a_row)
        self.texts = {field.name: n for n, field in enumerate(schema.of_kind(TEXT), 1)}
        self.boxes = len(self.texts) + 1 if schema.of_kind(OBJECTS.name) else None
        self.masks = len(self.texts) + 2 if any(field.has_masks for field in schema) else None
        labels = [
            (column.name, DTYPES[column.dtype], column.shape)
            for field, kind in having(schema, LabelKind)
            for column in kind.columns(field)
        ]
        self.labels = [name for name, _, _ in labels]
        spans = (self.masks or self.boxes or len(self.texts)) + 1
        parts: list = [("size", "<i4", (2,)), ("blobs", STORED_BLOB, (self.blobs_a_row,))]
        parts += [("texts", "<i8", (spans, 2)), ("split", "<i8"), ("labels", labels)]
        self.dtype = np.dtype(parts, align=True)
