"""The table of readers. A new format is a module in this package and a line here.

A module has `claims(request, source)`, which says whether a source is of its format, and
`read(request, source)`, which returns its `Rows`. The source is a `folder.Folder` or a
`document.Document`, as its line says. The modules load only when they are asked.
"""

from typing import Literal, NamedTuple


class Format(NamedTuple):
    """A reader's module, the sort of source that it takes, and its words of `--format`."""

    module: str
    takes: Literal["folder", "json", "xml", "text"]
    formats: tuple[str, ...]


# Lists without a header whose columns `mapping/layouts.py` names.
_LAYOUTS = ("class", "images", "sibling", "pairs", "points", "wflw", "pfld", "mtfl", "cuhk")
# The first reader that claims a source reads it. The last of each sort claims any.
READERS = (
    Format("yolo_sources", "text", ("yolo",)),
    Format("voc", "text", ("voc",)),
    Format("retinaface", "text", ("retinaface",)),
    Format("wider", "text", ("wider",)),
    Format("delimited", "text", (*_LAYOUTS, "csv", "celeba", "yolo", "voc")),
    Format("coco_captions", "json", ("coco",)),
    Format("coco", "json", ("coco",)),
    Format("jsonl", "json", ("jsonl",)),
    Format("cvat", "xml", ("cvat",)),
    Format("dlib", "xml", ("dlib",)),
    Format("metadata_folder", "folder", ("csv", "jsonl", "parquet")),
    Format("yolo_sources", "folder", ("yolo",)),
    Format("voc", "folder", ("voc",)),
    Format("coco_folder", "folder", ("coco",)),
    Format("pair_folder", "folder", ("pairs",)),
    Format("image_folder", "folder", ("folder", "splits", "images", "sibling")),
)
# The readers of shards, by their word of `--format`, are in `shards/stream.py`.
SHARD_FORMATS = ("webdataset", "parquet")
FORMATS = tuple(dict.fromkeys([*(x for reader in READERS for x in reader.formats), *SHARD_FORMATS]))
