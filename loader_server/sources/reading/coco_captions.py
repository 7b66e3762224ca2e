"""Read COCO's captions, with a sample for each."""

import dataclasses

import numpy as np
import pyarrow as pa

from loader_server.problems import as_utf8
from loader_server.sources.reading import coco
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.rows import Hint, Request, Rows


def claims(request: Request, source: Document) -> bool:
    """Captions of regions have boxes too, and those are read as objects."""
    if not coco.claims(request, source):
        return False
    annotations = coco.entries_of(source.path, source.json, "annotations")
    return any("caption" in x for x in annotations) and not any("bbox" in x for x in annotations)


def read(request: Request, source: Document) -> Rows:
    images, row_by_id = coco.images_of(source.path, source.json)
    rows = images.finish(None, coco.usual_roots(source.path))
    annotations = coco.entries_of(source.path, source.json, "annotations")
    owners = [row_by_id.get(coco.key_of(x.get("image_id"))) for x in annotations]
    captions, faults = [x.get("caption") for x in annotations], {}
    for place, (owner, caption) in enumerate(zip(owners, captions, strict=True)):
        if owner is None or not isinstance(caption, str | None):
            message = f"annotation {place + 1} needs the id of an image, and a text as its caption."
            faults[place], captions[place] = ("bad annotation", message), ""
    # An image without a caption is a sample too, with an empty one.
    owners += sorted(set(range(len(rows))).difference(owners))
    captions += [""] * (len(owners) - len(captions))
    rows = rows.taking(pa.array(owners, pa.int64()), faults)
    lacking = {row: "Add one to its annotation." for row, x in enumerate(captions) if x is None}
    rows = dataclasses.replace(rows, lines=np.arange(1, len(rows) + 1), lacking=lacking)
    texts = pa.array([caption and as_utf8(caption) for caption in captions], pa.string())
    return rows.with_column("caption", texts, Hint(role="text"))
