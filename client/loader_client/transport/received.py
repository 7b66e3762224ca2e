"""A batch as it arrived, and the checks that it is what the stream's schema allows."""

import math
from dataclasses import dataclass

import msgspec
import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.arrays import ALIGNMENT, Array
from loader_client.protocol.changes import Change
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BITS, DTYPES, IMAGE, PIXEL_TYPES, TEXT, Field, Schema
from loader_client.protocol.messages import LevelTerms, Malformed
from loader_client.transport.slots import Slots

# numpy 1 allows no more.
_MOST_DIMENSIONS = 32

Layout = list[tuple[Array, Field]]


@dataclass
class ReceivedBatch:
    """A batch's bytes. `layout` locates each array, and `level_terms` has an entry for each view.

    `slots` is set if `data` views one, of which the trainer may keep `spare_slots` without
    narrowing the window. `is_pinned` says that `allocate` made `data`.
    """

    data: np.ndarray
    layout: Layout
    texts: dict[str, list[str]]
    level_terms: list[LevelTerms]
    changes: dict[int, list[Change]]
    slots: Slots | None = None
    slot: int = -1
    spare_slots: int = limits.HELD_SLOTS
    is_pinned: bool = False


def read_layout(packed: bytes, size: int, samples: int, schema: Schema, views: int) -> Layout:
    """Return the arrays that a reply describes, once they are known to lie within `size` bytes."""
    try:
        arrays = msgspec.msgpack.decode(packed, type=list[Array])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Malformed("its list of arrays cannot be read") from None
    layout: Layout = []
    last_view: dict[str, int] = {}
    for array in arrays:
        field = schema.get(array.key)
        if schema.is_open_ended:
            views, field = limits.VIEWS, field or Field(array.key, "numbers")
        if field is None or field.kind == TEXT:
            raise Malformed(f"the stream has no array {printable(array.key, 60)}")
        # A key comes once, or once for each view in order.
        last = last_view.get(array.key)
        is_next = array.view in (-1, 0) if last is None else 0 <= last == array.view - 1
        if not (is_next and array.view < views and _fits(array, field, size, samples)):
            raise Malformed(f"its array {printable(array.key, 60)} does not fit the batch")
        last_view[array.key] = array.view
        layout.append((array, field))
    return layout


def _fits(array: Array, field: Field, size: int, samples: int) -> bool:
    shape = array.shape
    is_known = array.dtype in DTYPES or array.dtype == BITS and len(shape) > 1
    if not is_known or shape[:1] != (samples,) or len(shape) > _MOST_DIMENSIONS:
        return False
    if array.widened and not (array.widened in DTYPES and array.dtype in DTYPES):
        return False
    is_drawn = field.kind == IMAGE and not field.is_final
    if is_drawn and (len(shape) != 4 or 0 in shape or array.dtype not in PIXEL_TYPES):
        return False
    return (
        min(*shape, array.offset) >= 0
        and array.offset % ALIGNMENT == 0
        and array.end <= size
        # An empty array ends anywhere, but its strides must not overflow.
        and math.prod(filter(None, shape)) <= limits.BATCH_BYTES
    )


def check_texts(texts: dict[str, list[str]], samples: int, schema: Schema) -> None:
    for key, strings in texts.items():
        field = schema.get(key)
        if not schema.is_open_ended and (field is None or field.kind != TEXT):
            raise Malformed(f"the stream has no text {printable(key, 60)}")
        if len(strings) != samples:
            raise Malformed(f"{printable(key, 60)} has {len(strings)} texts for {samples} samples")
