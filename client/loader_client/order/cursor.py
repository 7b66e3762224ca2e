"""Where a dataset stands in its epochs, and that place as a `state_dict`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from loader_client.protocol.errors import LoaderError, printable

FORMAT = 1


class Mark(NamedTuple):
    """`saved` and `coming` are (epoch, positions consumed over all ranks).

    `saved` follows the last batch yielded. `coming` is where the next pass starts: after a break
    that is the next epoch, while a checkpoint still resumes in this one. In mid-epoch, `order`
    describes the order that was begun, and `draw` how a sampler came to give it.
    """

    saved: tuple[int, int] = (0, 0)
    coming: tuple[int, int] = (0, 0)
    order: dict[str, Any] | None = None
    draw: dict[str, Any] | None = None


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

    def state(self, order: dict[str, Any], draw: dict[str, Any] | None) -> dict[str, Any]:
        """`order` and `draw` are those of an epoch that has yet to begin."""
        mark = self.mark
        epoch, consumed = mark.saved
        state = {"format": FORMAT, "epoch": epoch, "consumed": consumed, "seed": self.seed}
        draw = mark.draw or (None if consumed else draw)
        return state | (mark.order or order) | ({"draw": dict(draw)} if draw else {})

    def load(self, state: Any, order: dict[str, Any]) -> None:
        numbers = ("format", "epoch", "consumed", "seed")
        if not isinstance(state, Mapping) or type(state.get("format")) is not int:
            raise LoaderError("load_state_dict needs what ZmqDataset.state_dict() returned.")
        if state["format"] > FORMAT:
            raise LoaderError(f"This state has format {state['format']}. Upgrade loader-server.")
        if not all(type(state.get(key)) is int and 0 <= state[key] < 2**64 for key in numbers):
            raise LoaderError(f"This state is damaged: {', '.join(numbers)} must be whole numbers.")
        for key, own in order.items():
            # At an epoch's start, no order has been begun.
            if state["consumed"] and state.get(key) != own:
                raise LoaderError(
                    f"The state was saved in mid-epoch with {key}={printable(state.get(key), 40)}, "
                    f"and this dataset has {own}. Make it as it was, or start the epoch anew with "
                    f"set_epoch({state['epoch']})."
                )
        if not isinstance(draw := state.get("draw", {}), Mapping):
            raise LoaderError("This state is damaged: draw must be a dict.")
        at = state["epoch"], state["consumed"]
        self.seed, self.mark = state["seed"], Mark(at, at, order if at[1] else None, dict(draw))
        self.loads += 1
