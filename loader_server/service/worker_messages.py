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


class _Instruction(msgspec.Struct, tag=True, array_like=True):
    stream: int


class Prepare(_Instruction):
    """Get ready for a stream's jobs. If it has `slots`, its ring's descriptor comes with this.

    `request` is the client's `Open` as it arrived, since its ops may be nested too deeply to be
    encoded again. `may_have_steps` says that we may load the file of Python steps that it names.
    """

    request: bytes
    is_shared: bool
    may_have_steps: bool
    slots: int = 0


class Describe(_Instruction):
    """Reply with an `Outline`. With `may_try`, Python steps run on a few samples to find it."""

    may_try: bool = True


class RenderBatch(_Instruction):
    request: Render


class Forget(_Instruction):
    """Free all that belongs to a stream that has closed."""


Instruction = Describe | RenderBatch | Prepare | Forget


class Outline(msgspec.Struct, tag=True, frozen=True):
    """What a stream's batches will look like. The fields take the place of those in `Opened`."""

    slot_bytes: int
    affines: list[list[float]]
    schema: tuple[Field, ...]
    blanks: dict[str, str]
    probe: str | None = None
    as_written: list[int] = []


class Done(msgspec.Struct, array_like=True):
    """A worker's reply. `payload` holds a batch that outgrew its slot."""

    result: Outline | Rendered | Error
    payload: memoryview | None = None
    seconds: float = 0.0
