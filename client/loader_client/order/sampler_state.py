"""What a `state_dict` keeps of a user's sampler, so that the sampler can repeat its order."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.integers import whole_number

# The state_dict's names for torch's default generator, and for one that the sampler has itself.
DEFAULT_GENERATOR, OWN_GENERATOR = "torch", "generator"


@dataclass(frozen=True)
class SamplerState:
    """`generators` has, by name, the encoded state of each generator from before `rank`'s sampler
    advanced it. `crc` is a checksum of the epoch's samples so far, and None between epochs.
    """

    rank: int | None = None
    generators: Mapping[str, str] = field(default_factory=dict)
    crc: int | None = None


def to_plain(state: SamplerState) -> dict[str, int | str]:
    plain = {**state.generators, "rank": state.rank, "crc": state.crc}
    return {key: value for key, value in plain.items() if isinstance(value, int | str)}


def from_plain(plain: Mapping[str, object]) -> SamplerState:
    """A damaged generator state is refused only in `restore`, as most ranks have no use for it."""
    names = [name for name in (DEFAULT_GENERATOR, OWN_GENERATOR) if name in plain]
    return SamplerState(
        rank=whole_number(plain.get("rank"), 0, 2**64 - 1),
        generators={name: text if isinstance(text := plain[name], str) else "" for name in names},
        crc=whole_number(plain.get("crc"), 0, 2**32 - 1),
    )


def encode(generator: torch.Generator) -> str:
    return base64.b64encode(generator.get_state().numpy().tobytes()).decode()


def restore(generator: torch.Generator, encoded: str) -> None:
    try:
        raw = bytearray(base64.b64decode(encoded))
        generator.set_state(torch.frombuffer(raw, dtype=torch.uint8))
    except (ValueError, RuntimeError):
        raise LoaderError(
            'The loaded state is damaged: its "draw" holds no state of a generator. Delete that '
            "key to go on without it."
        ) from None
