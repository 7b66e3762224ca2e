"""The names in a store's folder, and the row that an index shard has for each sample."""

import numpy as np

from loader_client.protocol.fields import DTYPES, TEXT, Schema
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.table import OBJECTS, having
from loader_server.kernels.records import BLOB, STORED_BLOB

MANIFEST, SHARDS, MARKER = "manifest.json", "shards", "loader-server.lock"
READERS, BUILDING, LEAVING = "readers", "building", "leaving"
# Plugins and mirror pairs that came with a replica's copy.
CARRIED_FILES = "files"

# A blob with the `id` of its shard. Its offset counts from that shard's value `pixels`.
_BLOB_AND_SHARD = np.dtype([("blob", f"V{BLOB.itemsize}"), ("shard", "<u8")])


def set_blobs(stored: np.ndarray, blobs: np.ndarray) -> None:
    """Copy records of `BLOB` into records of `STORED_BLOB`."""
    stored.view(_BLOB_AND_SHARD)["blob"] = blobs.view(_BLOB_AND_SHARD["blob"])


class RowLayout:
    """A row has the original's size, the split, blobs, spans of text, and the labels.

    Attributes:
        blobs: The place in `row["blobs"]` of each pixel field. A blob of size 0 is absent.
        crop: That of the subject crop, if the store has any.
        copies: Those of the quick copies, smallest first. They are the last.
        texts: The place in `row["texts"]` of each text field. The sample's name has place 0.
        boxes: The place there of the records of its boxes, if it has any.
        masks: The place there of those boxes' masks, if they have any.
    """

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.blobs = {field.name: at for at, (field, _) in enumerate(having(schema, PixelKind))}
        self.crop = len(self.blobs) if settings.subject_side else None
        first_copy = len(self.blobs) + (self.crop is not None)
        self.blobs_a_row = first_copy + len(settings.copy_sides)
        self.copies = range(first_copy, self.blobs_a_row)
        self.texts = {field.name: at for at, field in enumerate(schema.of_kind(TEXT), 1)}
        self.boxes = len(self.texts) + 1 if schema.of_kind(OBJECTS.name) else None
        self.masks = len(self.texts) + 2 if any(field.has_masks for field in schema) else None
        labels = [
            (column.name, DTYPES[column.dtype], column.shape)
            for field, kind in having(schema, LabelKind)
            for column in kind.columns(field)
        ]
        self.labels = [name for name, _, _ in labels]
        self.dtype = np.dtype(
            [
                ("size", "<i4", (2,)),
                ("blobs", STORED_BLOB, (self.blobs_a_row,)),
                ("texts", "<i8", ((self.masks or self.boxes or len(self.texts)) + 1, 2)),
                ("split", "<i8"),
                ("labels", labels),
            ],
            align=True,
        )


def extents(sizes: np.ndarray) -> list[tuple[float, int]]:
    """Of rows that start with a width and a height: the largest, the widest and the tallest."""
    best, piece = [(0.0, 0)] * 3, 1 << 13  # In pieces, so that a worker's memory stays flat.
    for start in range(0, len(sizes), piece):
        widths, heights = sizes[start : start + piece, :2].T * 1.0
        for kind, values in enumerate((widths * heights, widths / heights, heights / widths)):
            best[kind] = max(best[kind], (float(values.max()), start + int(values.argmax())))
    return best
