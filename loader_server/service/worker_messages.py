"""What the dispatcher and a worker say to each other."""

import msgspec

from loader_client.protocol.fields import Field
from loader_client.protocol.messages import Error, Render, Rendered
from loader_server.fields.mirror import Mirror
from loader_server.plugins import Plugin


class Setup(msgspec.Struct, frozen=True):
    """The first message, which says what the worker serves."""

    folder: bytes
    manifest: bytes
    mirror: Mirror
    plugins: list[Plugin]
    cache_bytes: int | None


class Opening(msgspec.Struct, frozen=True):
    """A client's `Open` as it arrived, and whether its batches go through shared memory.

    The ops may hold any value, nested to any depth, so they are not encoded a second time.
    `may_have_steps` says that the server may load the file of Python steps that it names.
    """

    request: bytes
    is_shared: bool
    may_have_steps: bool


class _Instruction(msgspec.Struct, tag=True, array_like=True):
    stream: int


class Describe(_Instruction):
    """Reply with an `Outline`. With `may_try`, Python steps run on a few samples to find it."""

    opening: Opening
    may_try: bool = True


class RenderBatch(_Instruction):
    """Reply with the batch that the client has asked for."""

    request: Render


class Prepare(_Instruction):
    """Help to compile this stream's kernels, and begin to load its steps."""

    opening: Opening


class Attach(_Instruction):
    """Take the stream's ring, whose descriptor comes with this message."""

    opening: Opening
    slots: int


class Forget(_Instruction):
    """Free all that belongs to a stream that has closed."""


Instruction = Describe | RenderBatch | Prepare | Attach | Forget


class Outline(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """What a stream's batches will look like. The fields take the place of those in `Opened`."""

    slot_bytes: int
    affines: list[list[float]]
    schema: tuple[Field, ...]
    blanks: dict[str, str]
    probe: str | None = None
    as_written: list[int] = []


class Done(msgspec.Struct, array_like=True):
    """A worker's reply. `payload` holds a batch that outgrew its slot."""

    seconds: float
    result: Outline | Rendered | Error
    payload: memoryview | None = None
