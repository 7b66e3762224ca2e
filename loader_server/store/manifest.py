"""A version of a store: what it holds, and in which shards. See docs/architecture.md."""

from collections.abc import Iterable

import msgspec
import xxhash
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field, Gap
from loader_server.codecs.settings import Settings
from loader_server.fields.mirror import Mirror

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

    def __init__(self, store: object, version: int) -> None:
        super().__init__(
            f"The store {printable(store)} has format {version}, and this loader-server reads up "
            f"to {FORMAT}. Upgrade loader-server."
        )


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What a store holds.

    Attributes:
        fingerprint: Of the content alone: not of where the files lay, or where the blobs lie.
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


class Shard(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """`name` is the checksum of the file. The next three find and check its value `contents`.

    A shard of pixels may have a shard of `originals`, with the files behind its quick renditions.
    """

    name: str
    size: int
    offset: int
    length: int
    checksum: int
    samples: int = 0
    originals: "Shard | None" = None

    def __post_init__(self) -> None:
        if len(self.name) != 32 or self.name.strip("0123456789abcdef"):
            raise ValueError("a shard's name is 32 hexadecimal digits")

    @property
    def file_name(self) -> str:
        return f"{self.name}.mdb"

    @property
    def id(self) -> int:
        """How a sample's row refers to it."""
        return int(self.name[:16], 16)


def with_originals(shards: Iterable[Shard]) -> list[Shard]:
    """Return these shards and their shards of originals, each once."""
    both = (each for shard in shards for each in (shard, shard.originals))
    return list(dict.fromkeys(filter(None, both)))


class Manifest(msgspec.Struct, frozen=True):
    """Serving needs `index` and `pixels`. `report` is for `check`, and the others for rebuilds."""

    description: Description
    index: list[Shard]
    pixels: list[Shard]
    sources: list[Shard]
    report: Shard
    parts: Shard | None = None

    @property
    def shards(self) -> list[Shard]:
        """Each file once."""
        every = (*self.index, *self.pixels, *self.sources, self.report, self.parts)
        return with_originals(filter(None, every))


class _File(msgspec.Struct):
    format: int
    checksum: str = ""
    store: msgspec.Raw = msgspec.Raw(b"null")


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_File(FORMAT, xxhash.xxh3_64_hexdigest(body), msgspec.Raw(body)))


def _with_targets(manifest: Manifest) -> Manifest:
    """In format 2, each picture but the first is a target."""
    first, *others = manifest.description.schema
    schema = first, *(replace(field, is_target=field.is_picture) for field in others)
    return replace(manifest, description=replace(manifest.description, schema=schema))


def decode(data: bytes, store: object) -> Manifest:
    try:
        file = msgspec.json.decode(data, type=_File)
        if file.format > FORMAT:
            raise NewerStore(store, file.format)
        checksum = xxhash.xxh3_64_hexdigest(bytes(file.store))
        if file.format < _OLDEST_FORMAT or checksum != file.checksum:
            raise Damaged(store, "its manifest fails its checksum")
        manifest = msgspec.json.decode(file.store, type=Manifest)
        return _with_targets(manifest) if file.format == _OLDEST_FORMAT else manifest
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Damaged(store, "its manifest is cut short or was changed") from None
