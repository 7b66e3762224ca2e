"""The ids that an annotation file gives its images become the field `image_id`."""

import numpy as np

from loader_client.protocol.fields import IMAGE_ID
from loader_server.sources.table import Table, as_utf8


def add_field(table: Table) -> None:
    """Whole numbers stay numbers, and other ids are text. An image without one gets -1.

    Only batches with boxes have it unasked, since `to_targets` finds it there.
    """
    if any(each is not None for each in table.image_ids) and IMAGE_ID not in table.keys:
        ids = [-1 if each is None else each for each in table.image_ids]
        if all(map(_is_whole, ids)):
            table.columns[IMAGE_ID] = np.array(ids, object).astype(np.int64)
        else:
            table.texts[IMAGE_ID] = [as_utf8(str(each)) for each in ids]
        table.optional.add(IMAGE_ID)
    if table.boxes is not None:
        table.optional.discard(IMAGE_ID)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63 and value == int(value)
