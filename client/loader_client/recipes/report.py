"""What `ds.steps()` and `repr(ds)` say of a chain."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Self

from loader_client.ops import Op

_NOT_TAKEN_BACK = "the Python step before it gives no image that our ops take"
LEVELS_BECOME_FLOATS = (
    "As written, the transform gives uint8 from 0 to 255, but batches are float32 from 0 to 1. "
    "Say which you want: dtype=torch.uint8 or dtype=torch.float32."
)


@dataclasses.dataclass(frozen=True)
class Step:
    """One transform, as it will run.

    Attributes:
        name: Of its class or function.
        is_native: Whether our own code runs it.
        why: The reason why it runs in Python, or else an empty string.
        view: Its view's number after `ops.Views`, or else None.
    """

    name: str
    is_native: bool
    why: str = ""
    view: int | None = None


class Chain(tuple[Op, ...]):
    """Ops, and the steps that they were made from. Those at `taken_back` stand in a `TakeBack`.

    `ends_in_levels` says that it is native, and as written would give tensors of uint8.
    """

    ends_in_levels = False
    steps: Sequence[Step] = ()
    taken_back: Collection[int] = ()

    def made_from(self, steps: Iterable[Step], taken_back: Collection[int] = ()) -> Self:
        self.steps, self.taken_back = list(steps), taken_back
        return self


def _views_of(chain: Sequence[Op]) -> Sequence[Sequence[Op]]:
    return chain[0]._branches() if len(chain) == 1 and chain[0]._branch_argument == "views" else ()


def ends_in_levels(chain: Sequence[Op]) -> bool:
    return any(isinstance(own, Chain) and own.ends_in_levels for own in _views_of(chain) or [chain])


def steps_of(chain: Sequence[Op], as_written: Collection[int]) -> list[Step]:
    """`as_written` has the views in which the server could not take the image back."""
    views, steps = _views_of(chain), []
    for view, own in enumerate(views or [chain]):
        assert isinstance(own, Chain)
        for at, step in enumerate(own.steps):
            if view in as_written and at in own.taken_back:
                step = Step(step.name, False, _NOT_TAKEN_BACK)
            steps.append(dataclasses.replace(step, view=view if views else None))
    return steps


def lines_of(steps: Sequence[Step]) -> list[str]:
    width = max((len(step.name) for step in steps), default=0)
    return [
        ("" if step.view is None else f"view {step.view}: ")
        + f"{step.name:{width}}  {'native' if step.is_native else f'Python: {step.why}'}"
        for step in steps
    ]
