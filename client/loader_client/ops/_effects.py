"""What an op does to a sample: all that decides where it may stand in a chain."""

import enum
from dataclasses import dataclass


class Stage(enum.Flag):
    """What an op changes. Floats and then labels come last, wherever their ops are written."""

    CHOICE = 0
    GEOMETRY = enum.auto()
    COLOUR = enum.auto()
    FLOATS = enum.auto()
    LABELS = enum.auto()
    PYTHON = enum.auto()


@dataclass(frozen=True)
class Effect:
    """Each op's class has one, as `_effect`.

    Attributes:
        needs: The field that the data must have.
        is_once: It stands once in a chain, and applies to every sample.
        can_rotate: It may turn or shear the frame.
        is_mirror: It swaps left and right landmarks, and commutes with changes of colour.
        is_local: It would give quite other pixels at another resolution.
        is_mix: It blends a batch's samples, and their classes.
        warps: It keeps its own filter and fill, and never sees past a window.
        per_channel: Its arguments that may have a value for each channel.
    """

    stage: Stage = Stage.CHOICE
    needs: str = ""
    is_once: bool = False
    can_rotate: bool = False
    is_mirror: bool = False
    is_local: bool = False
    is_mix: bool = False
    warps: bool = False
    per_channel: tuple[str, ...] = ()
