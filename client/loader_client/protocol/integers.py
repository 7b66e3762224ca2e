"""The check that a user's value is a whole number. Each caller words its own error."""

import operator
from typing import SupportsIndex


def whole_number(value: object, low: int, high: int) -> int | None:
    """Return Python's, numpy's or torch's integer as an int, or None unless it is in this range."""
    if isinstance(value, bool) or not isinstance(value, int | SupportsIndex):
        return None
    try:
        number = operator.index(value)
    except TypeError:  # Every array has __index__, whatever it holds.
        return None
    return number if low <= number <= high else None
