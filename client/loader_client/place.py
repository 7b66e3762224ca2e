"""Where a dataset stands in its epochs, and that place as a `state_dict`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loader_client.errors import LoaderError, printable
from loader_client.order import Step

FORMAT = 1


@dataclass
class Place:
    """Both are (epoch, positions consumed over all ranks).

    `saved` follows the last batch yielded. `coming` is where the next pass starts: after a break
    that is the next epoch, while a checkpoint still resumes in this one. `loads` counts states
    loaded, for a pass under way to notice.
    """

    seed: int
    saved: tuple[int, int] = (0, 0)
    coming: tuple[int, int] = (0, 0)
    loads: int = 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.coming[0]:
            self.coming = epoch, 0
        self.saved = self.coming

    def begin(self, epoch: int) -> None:
        self.saved = self.coming = epoch + 1, 0

    def passed(self, step: Step) -> None:
        self.saved = self.coming if step.last else (step.epoch, step.stop)

    def state(self, order: dict[str, Any]) -> dict[str, Any]:
        epoch, consumed = self.saved
        return {"format": FORMAT, "epoch": epoch, "consumed": consumed, "seed": self.seed} | order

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
        self.seed = state["seed"]
        self.saved = self.coming = state["epoch"], state["consumed"]
        self.loads += 1
