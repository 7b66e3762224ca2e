"""The check that a user's value is a whole number. Each caller words its own error."""

import operator
from typing import Any


def whole_number(value: Any, low: int, high: int) -> int | None:
    """Return Python's, numpy's or torch's integer as an int, or None unless it is in this range."""
    try:
        number = operator.index(value)
    except TypeError:
        return None
    return number if low <= number <= high and not isinstance(value, bool) else None
