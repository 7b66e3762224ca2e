"""What `ds.steps()` and `repr(ds)` say of a chain."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Self

from loader_client.ops import Op
from loader_client.protocol.errors import LoaderError

_NOT_TAKEN_BACK = "the Python step before it gives no image that our ops take"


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
    """Return whether the chain as written gives uint8. Its views must agree on that."""
    ends = [isinstance(own, Chain) and own.ends_in_levels for own in _views_of(chain) or [chain]]
    if any(ends) and not all(ends):
        raise LoaderError(
            f"View {ends.index(True)} ends in uint8 and view {ends.index(False)} may not, but a "
            "batch's images have one type. End all views alike, or pass dtype=torch.float32 or "
            "dtype=torch.uint8."
        )
    return all(ends)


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
