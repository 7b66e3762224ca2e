"""The flags that say how a store keeps its pixels."""

from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields import table

ENCODINGS = ("auto", "raw", "blocks", "jpeg", "original")
MASK_VALUES = ("auto", *table.MASK_VALUES)


@dataclass(frozen=True)
class Options:
    """Each field is the flag of that name. None leaves the choice to the data."""

    encoding: str = "auto"
    quality: int = 90
    max_side: int | None = None
    subject_side: int | None = None
    subject_margin: float = 2.5
    mask_values: str = "auto"
    landmark_scheme: str | None = None

    def __post_init__(self) -> None:
        def whole(value: object, low: int, high: int) -> bool:
            return type(value) is int and low <= value <= high

        margin = self.subject_margin
        rules = {
            "encoding": (self.encoding in ENCODINGS, f"one of {', '.join(ENCODINGS)}"),
            "mask_values": (self.mask_values in MASK_VALUES, f"one of {', '.join(MASK_VALUES)}"),
            "quality": (whole(self.quality, 1, 100), "from 1 to 100"),
            "max_side": (whole(self.max_side or 0, 0, 1 << 20), "a number of pixels, or 0"),
            "subject_side": (whole(self.subject_side or 0, 0, 1 << 14), "a number of pixels, or 0"),
            "subject_margin": (isinstance(margin, int | float) and 1 <= margin <= 100, "1 to 100"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                given = printable(getattr(self, name))
                raise LoaderError(f"--{name.replace('_', '-')} must be {wanted}, not {given}.")
        if self.encoding == "original" and self.max_side:
            raise LoaderError("--encoding original keeps whole files, so it takes no --max-side.")
