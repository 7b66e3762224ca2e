"""What a converted recipe says of itself, for `ds.steps()` and `repr(ds)`."""

import dataclasses
from collections.abc import Collection, Sequence

from loader_client.ops import Op
from loader_client.protocol.errors import LoaderError

_NOT_TAKEN_BACK = "the Python step before it gives no image that our ops take"


@dataclasses.dataclass(frozen=True)
class StepReport:
    """One transform, as it will run.

    Attributes:
        name: The name of its class or function.
        is_native: Whether our own code runs it.
        why: The reason why it runs in Python, or else an empty string.
        view: Its view's number after `ops.Views`, or else None.
    """

    name: str
    is_native: bool
    why: str = ""
    view: int | None = None


class Chain(tuple[Op, ...]):
    """Ops, and what the conversion knows of them.

    Attributes:
        steps: The transforms that they were made from.
        taken_back: The numbers of the steps that stand in a `TakeBack`.
        ends_in_levels: The chain is native, and as written would give tensors of uint8.
        misfits: What `depths.misfits_of` has found.
        views: For `ops.Views`, a chain for each view. Only those have the other attributes.
    """

    steps: list[StepReport]
    taken_back: Collection[int] = ()
    ends_in_levels = False
    misfits: dict[str, str]
    views: Sequence["Chain"] = ()


def ends_in_levels(chain: Sequence[Op]) -> bool:
    """Return whether the chain as written gives uint8. Its views must agree on that."""
    assert isinstance(chain, Chain)
    ends = [view.ends_in_levels for view in chain.views or [chain]]
    if any(ends) and not all(ends):
        raise LoaderError(
            f"View {ends.index(True)} ends in uint8 and view {ends.index(False)} may not, but a "
            "batch's images have one type. End all views alike, or pass dtype=torch.float32 or "
            "dtype=torch.uint8."
        )
    return all(ends)


def steps_of(chain: Sequence[Op], as_written: Collection[int]) -> list[StepReport]:
    """Return all steps. `as_written` has the views whose image the server could not take back."""
    assert isinstance(chain, Chain)
    steps = []
    for number, view in enumerate(chain.views or [chain]):
        for index, step in enumerate(view.steps):
            if number in as_written and index in view.taken_back:
                step = StepReport(step.name, False, _NOT_TAKEN_BACK)
            steps.append(dataclasses.replace(step, view=number if chain.views else None))
    return steps


def lines_of(steps: Sequence[StepReport]) -> list[str]:
    width = max((len(step.name) for step in steps), default=0)
    return [
        ("" if step.view is None else f"view {step.view}: ")
        + f"{step.name:{width}}  {'native' if step.is_native else f'Python: {step.why}'}"
        for step in steps
    ]
