"""The wire's messages: msgpack maps, and at most one frame of arrays. See docs/architecture.md."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, get_args

import msgspec
import zmq
from msgspec import Meta

from loader_client.protocol import limits
from loader_client.protocol.changes import Change
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field, Gap, PixelType

RELEASE = "3.0.0"
# The version of the protocol.
VERSION = 2
_READ = int(zmq.POLLIN)

Count = Annotated[int, Meta(ge=0)]
SlotCount = Annotated[int, Meta(ge=1, le=limits.SLOTS)]
Positive = Annotated[int, Meta(ge=1, le=2**40)]
# Three factors and three offsets that take grey levels to floats.
LevelTerms = Annotated[list[float], Meta(min_length=6, max_length=6)]


class Malformed(LoaderError):
    def __init__(self, reason: object) -> None:
        super().__init__(f"The message is malformed: {printable(reason)}.")


class Envelope(msgspec.Struct):
    """The few fields that are needed to answer a message which cannot be read in full."""

    type: str
    version: object = None
    id: object = None


class _Request(msgspec.Struct, tag_field="type", kw_only=True):
    version: int = VERSION


class Open(_Request, tag="open", kw_only=True):
    """A request for a stream. `ops` are as `to_plain` writes them.

    `steps` is the digest of the Python steps' file. With `bucketed`, a request may be longer than
    `batch_size`. With `narrow`, the client applies a batch's `changes`, and widens its arrays.
    """

    ops: list[dict[str, object]]
    batch_size: Annotated[int, Meta(ge=1, le=limits.BATCH_SAMPLES)]
    dtype: PixelType
    channels_last: bool
    shared: bool
    fields: list[str] | None = None
    prefetch: SlotCount | None = None
    probe: bool = False
    name: str = ""
    levels: bool = False
    windows: bool = False
    cores: list[Annotated[int, Meta(ge=0, lt=1 << 16)]] = []
    steps: Annotated[str, Meta(pattern=r"\A([0-9a-f]{64})?\Z")] = ""
    keeps_type: bool = False
    bucketed: bool = False
    narrow: bool = False


class Render(_Request, tag="render", kw_only=True):
    """A request for a batch. For `Mosaic`, `partners` has three more samples for each index."""

    id: Count
    slot: Count
    seed: Count
    epoch: Count
    positions: bytes
    indices: bytes
    waited: float = 0.0
    partners: bytes | msgspec.UnsetType = msgspec.UNSET


class AskColumn(_Request, tag="column", kw_only=True):
    name: str
    id: int | None = None
    indices: bytes = b""


class ConfirmWindow(_Request, tag="window", kw_only=True):
    grant: int


class Ping(_Request, tag="ping"):
    pass


class AskStatus(_Request, tag="status"):
    pass


class Close(_Request, tag="close"):
    pass


class _Reply(msgspec.Struct, tag_field="type", kw_only=True):
    pass


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """What `ds.info` tells of the data."""

    classes: list[str]
    attribute_names: list[str]
    value_names: list[str]
    num_landmarks: int
    landmark_scheme: str | None = None
    skipped: int
    encoding: str
    max_side: int


class Opened(_Reply, tag="opened", kw_only=True):
    """The greeting. `schema` has a field for each key that the stream's batches can have.

    `as_written` has the views whose native end runs in Python after all. `gap` is the first
    skipped row, unless the data was read with `--assume skipped=renumber`. `has_given_classes`
    says that a flag numbered the classes, and `has_box_class_0` that some box is of class 0.
    `blanks` names the first blank cell of each field that has any, and that the stream needs.
    """

    version: int
    fingerprint: str
    count: Positive
    info: Summary
    mirror: list[int] | None = None
    left: list[int]
    altered: list[str]
    workers: Positive
    window: Positive
    slots: SlotCount
    slot_bytes: Annotated[int, Meta(ge=1, le=limits.BATCH_BYTES)]
    affines: Annotated[list[LevelTerms], Meta(min_length=1)]
    probe: str | None = None
    shared: bool
    windows: bool = False
    lifeline: bytes = b""
    token: bytes = b""
    store: bytes = b""
    schema: tuple[Field, ...]
    warnings: list[str] = []
    gap: Gap | None = None
    blanks: dict[str, str] = {}
    has_given_classes: bool = False
    has_box_class_0: bool = False
    as_written: list[int] = []

    def __post_init__(self) -> None:
        if self.mirror is not None and sorted(self.mirror) != list(range(len(self.mirror))):
            raise ValueError("mirror is no permutation")


class Rendered(_Reply, tag="batch", kw_only=True):
    """A finished batch. `arrays` is a packed list of `Array`, and `texts` has each field's strings.

    `changes` are for the floats that the client makes, by the number of their array. `slow_step`
    names a Python step, if those take most of the worker's time.
    """

    id: int
    size: Annotated[int, Meta(ge=0, le=limits.BATCH_BYTES)]
    seconds: float
    notices: list[str]
    arrays: bytes
    texts: dict[str, list[str]] = {}
    changes: dict[int, list[Change]] = {}
    slow_step: str = ""


class Column(_Reply, tag="column", kw_only=True):
    id: int | None
    values: bytes | list[bytes] | None = None


class ResizeWindow(_Reply, tag="window", kw_only=True):
    window: SlotCount
    grant: int


class Alive(_Reply, tag="alive"):
    pass


class Unknown(_Reply, tag="unknown"):
    pass


class Error(_Reply, tag="error", kw_only=True):
    error: str
    id: int | None = None


class WorkerStatus(msgspec.Struct):
    pid: int
    ready: bool
    busy: bool


class ClientStatus(msgspec.Struct):
    id: int
    name: str
    samples: int
    samples_per_second: float
    trainer_wait_share: float
    waiting: str


class Status(_Reply, tag="status", kw_only=True):
    pid: int
    addresses: list[str] = []
    store: str | None
    fingerprint: str
    samples_served: int
    worker_restarts: int
    workers: list[WorkerStatus]
    clients: list[ClientStatus]


Request = Open | Render | AskColumn | ConfirmWindow | Ping | AskStatus | Close
Reply = Opened | Rendered | Column | ResizeWindow | Alive | Unknown | Error | Status

REPLY_TYPES = frozenset(reply.__struct_config__.tag for reply in get_args(Reply))

encode = msgspec.msgpack.Encoder().encode
# A map as a map's key gives the TypeError.
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError)


def other_release(client: object, server: object) -> str:
    """Return the error for a client and a server whose protocol versions differ."""
    return (
        f"The client speaks protocol version {printable(client, 20)}, and the server version "
        f"{printable(server, 20)}. Upgrade both to the same release of loader-server."
    )


def _read(decoder: msgspec.msgpack.Decoder[Any], data: bytes) -> Any:
    try:
        return decoder.decode(data)
    except _UNDECODABLE as error:
        raise Malformed(error) from None


read_request: Callable[[bytes], Request] = partial(_read, msgspec.msgpack.Decoder(Request))
read_reply: Callable[[bytes], Reply] = partial(_read, msgspec.msgpack.Decoder(Reply))


def read_envelope(data: bytes) -> Envelope:
    try:
        return msgspec.msgpack.decode(data, type=Envelope)
    except _UNDECODABLE:
        raise Malformed("it must be a msgpack map with a type") from None


def has_more(socket: zmq.Socket[bytes]) -> bool:
    return bool(zmq.zmq_poll([(socket, _READ)], 0))
