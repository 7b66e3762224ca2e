"""What the dispatcher and a worker say to each other."""

import msgspec

from loader_client.protocol.fields import Field
from loader_client.protocol.messages import Error, Render, Rendered
from loader_server.fields.mirror import Mirror
from loader_server.plugins import Plugin
from loader_server.workers.channel import WithPayload


class Setup(msgspec.Struct, frozen=True):
    """The first message. The worker inherits the store's descriptor."""

    folder: bytes
    manifest: bytes
    mirror: Mirror
    plugins: list[Plugin]


class Opening(msgspec.Struct, frozen=True):
    """A client's `Open` as it arrived, and whether its batches go through shared memory.

    The ops may hold any value, nested to any depth, so they are not encoded a second time.
    `may_have_steps` says that the server may load the file of Python steps that it names.
    """

    request: bytes
    is_shared: bool
    may_have_steps: bool = False


class Describe(msgspec.Struct, tag=True):
    """With `may_try`, Python steps are run on a few samples to see what they give."""

    stream: int
    opening: Opening
    may_try: bool = True


class Prepare(msgspec.Struct, tag=True):
    """Help to compile this stream's kernels, and begin to load its steps. It gets no reply."""

    stream: int
    opening: Opening


class Attach(msgspec.Struct, tag=True):
    """It comes with the descriptor of the stream's ring, and gets no reply."""

    stream: int
    opening: Opening
    slots: int


class Forget(msgspec.Struct, tag=True):
    """The stream has closed. Every worker is told, and none replies."""

    stream: int


class RenderBatch(msgspec.Struct, tag=True):
    stream: int
    request: Render


class Instruction(msgspec.Struct, array_like=True):
    """Any message after `Setup`."""

    action: Describe | Prepare | Attach | Forget | RenderBatch


class Description(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """The batches that a stream's ops give. All but `batch_bytes` is as in `Opened`.

    `blanks` has only the keys.
    """

    batch_bytes: int
    affines: list[list[float]]
    probe: str | None
    schema: tuple[Field, ...]
    blanks: list[str]
    as_written: list[int] = []


class Done(WithPayload):
    """The reply to `Describe` and `RenderBatch`. The payload is a batch that outgrew its slot."""

    seconds: float
    result: Description | Rendered | Error
