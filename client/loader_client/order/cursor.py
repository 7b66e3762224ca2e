"""Where a dataset stands in its epochs, and that position as a `state_dict`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from loader_client.protocol.errors import LoaderError, printable

FORMAT = 1
# A part of a `state_dict`, as JSON can hold it. It is never changed in place.
State = Mapping[str, Any]


class Mark(NamedTuple):
    """A dataset's position. `saved` and `coming` are (epoch, positions consumed over all ranks).

    `saved` follows the last batch yielded. `coming` is where the next pass starts: after a break
    that is the next epoch, while a checkpoint still resumes in this one. In mid-epoch, `order`
    describes the order that was begun, and `draw` is what lets a sampler repeat it.
    """

    saved: tuple[int, int] = (0, 0)
    coming: tuple[int, int] = (0, 0)
    order: State = {}
    draw: State = {}


@dataclass
class Cursor:
    """Holds the mark, which is replaced whole, so that no thread or interrupt sees half a change.

    `loads` counts the states that were loaded, so that a pass under way notices a new one.
    """

    seed: int
    mark: Mark = Mark()
    loads: int = 0

    def set_epoch(self, epoch: int) -> None:
        mark = self.mark
        if epoch != mark.coming[0] or mark.saved != mark.coming:
            self.mark = Mark((epoch, 0), (epoch, 0))

    def state(self, order: State, draw: State) -> dict[str, object]:
        """Return the `state_dict`. The arguments apply to an epoch that has yet to begin."""
        mark = self.mark
        epoch, consumed = mark.saved
        state: dict[str, object] = {"format": FORMAT, "epoch": epoch, "consumed": consumed}
        state.update(seed=self.seed, **(mark.order or order))
        if draw := mark.draw or ({} if consumed else draw):
            state["draw"] = dict(draw)
        return state

    def load(self, state: object, order: State) -> None:
        """Move to a `state_dict`'s position. In mid-epoch, it must have the same `order`."""
        numbers = ("format", "epoch", "consumed", "seed")
        if not isinstance(state, Mapping) or type(state.get("format")) is not int:
            raise LoaderError("load_state_dict needs what ZmqDataset.state_dict() returned.")
        if state["format"] > FORMAT:
            raise LoaderError(f"This state has format {state['format']}. Upgrade loader-server.")
        if not all(type(state.get(key)) is int and 0 <= state[key] < 2**64 for key in numbers):
            raise LoaderError(f"This state is damaged: {', '.join(numbers)} must be whole numbers.")
        for key, value in order.items():
            if state["consumed"] and state.get(key) != value:
                raise LoaderError(
                    f"The state was saved in mid-epoch with {key}={printable(state.get(key), 40)}, "
                    f"and this dataset has {value}. Make it as it was, or start the epoch anew "
                    f"with set_epoch({state['epoch']})."
                )
        if not isinstance(draw := state.get("draw", {}), Mapping):
            raise LoaderError("This state is damaged: draw must be a dict.")
        position = state["epoch"], state["consumed"]
        mark = Mark(position, position, order if state["consumed"] else {}, dict(draw))
        self.seed, self.mark, self.loads = state["seed"], mark, self.loads + 1
