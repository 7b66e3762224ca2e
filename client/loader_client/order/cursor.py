"""Where a dataset stands in its epochs, and that position as a `state_dict`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

from loader_client.order import sampler_state
from loader_client.order.sampler_state import SamplerState
from loader_client.protocol.errors import LoaderError, printable

FORMAT = 1


@dataclass(frozen=True)
class OrderDescription:
    """What must stay the same for an epoch to go on in its middle. These are a state's keys."""

    num_samples: int
    order: str


class Mark(NamedTuple):
    """`saved` and `coming` are (epoch, positions consumed over all ranks).

    `saved` follows the last batch yielded. `coming` is where the next pass starts: after a break
    that is the next epoch, while a checkpoint still resumes in this one. In mid-epoch, `order`
    describes the order that was begun, and `sampler` how a sampler came to give it.
    """

    saved: tuple[int, int] = (0, 0)
    coming: tuple[int, int] = (0, 0)
    order: OrderDescription | None = None
    sampler: SamplerState | None = None


@dataclass
class Cursor:
    """`mark` is replaced whole, so no thread or interrupt sees half a change. `loads` counts
    states loaded, for a pass under way to notice.
    """

    seed: int
    mark: Mark = Mark()
    loads: int = 0

    def set_epoch(self, epoch: int) -> None:
        mark = self.mark
        if epoch != mark.coming[0] or mark.saved != mark.coming:
            self.mark = Mark((epoch, 0), (epoch, 0))

    def state(self, order: OrderDescription, sampler: SamplerState | None) -> dict[str, object]:
        """`order` and `sampler` are those of an epoch that has yet to begin."""
        mark = self.mark
        epoch, consumed = mark.saved
        state = {"format": FORMAT, "epoch": epoch, "consumed": consumed, "seed": self.seed}
        sampler = mark.sampler or (None if consumed else sampler)
        of_sampler = {} if sampler is None else {"draw": sampler_state.to_plain(sampler)}
        return {**state, **asdict(mark.order or order), **of_sampler}

    def load(self, state: object, order: OrderDescription) -> None:
        numbers = ("format", "epoch", "consumed", "seed")
        if not isinstance(state, Mapping) or type(state.get("format")) is not int:
            raise LoaderError("load_state_dict needs what ZmqDataset.state_dict() returned.")
        if state["format"] > FORMAT:
            raise LoaderError(f"This state has format {state['format']}. Upgrade loader-server.")
        if not all(type(state.get(key)) is int and 0 <= state[key] < 2**64 for key in numbers):
            raise LoaderError(f"This state is damaged: {', '.join(numbers)} must be whole numbers.")
        for key, own in asdict(order).items():
            # At an epoch's start, no order has been begun.
            if state["consumed"] and state.get(key) != own:
                raise LoaderError(
                    f"The state was saved in mid-epoch with {key}={printable(state.get(key), 40)}, "
                    f"and this dataset has {own}. Make it as it was, or start the epoch anew with "
                    f"set_epoch({state['epoch']})."
                )
        if not isinstance(plain := state.get("draw", {}), Mapping):
            raise LoaderError("This state is damaged: draw must be a dict.")
        sampler = sampler_state.from_plain(plain) if plain else None
        at = state["epoch"], state["consumed"]
        self.seed, self.mark = state["seed"], Mark(at, at, order if at[1] else None, sampler)
        self.loads += 1
