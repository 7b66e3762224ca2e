"""A user's sample numbers may mean rows, and past a skipped row those are other samples."""

from collections.abc import Sequence

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import RENUMBER, Gap


def take_flag(flags: Sequence[str]) -> tuple[list[str], bool]:
    """Return the flags without `--assume skipped=renumber`, and whether it was among them.

    The dataset heeds it itself, so it needs no other store and works with any source.
    """
    rest: list[str] = []
    for word in flags:
        if word == RENUMBER and rest[-1:] == ["--assume"]:
            rest.pop()
        elif word != f"--assume={RENUMBER}":
            rest.append(word)
    return rest, len(rest) < len(flags)


def check(gap: Gap | None, giver: str, number: int) -> None:
    """Refuse a number at or past the gap. `giver` starts the message, as in "indices holds"."""
    if gap is not None and number >= gap.number:
        raise LoaderError(
            f"{giver} {number}, which may not be the row that you mean, because this one is "
            f"skipped and later samples move up:\n  {printable(gap.row, 800)}\nMend or remove "
            "it. If your numbers count without the skipped samples, as range(ds.num_samples) "
            f'does, pass --assume {RENUMBER}: server_args=["--assume", '
            f'"{RENUMBER}"].'
        )
