"""The table of readers. A new format is a module in this package and a line here.

A module has `claims(request, source)`, which says whether a source is of its format, and
`read(request, source)`, which returns its `Rows`. The source is a `folder.Folder` or a
`document.Document`, as its line says. The modules load only when they are asked.
"""

from typing import Literal, NamedTuple


class Reader(NamedTuple):
    """`formats` are the words of `--format` that it reads."""

    module: str
    takes: Literal["folder", "json", "xml", "text"]
    formats: tuple[str, ...]


# Lists without a header whose columns `mapping/layouts.py` names.
_LAYOUTS = ("class", "images", "sibling", "pairs", "points", "wflw", "pfld", "mtfl", "cuhk")
# The first reader that claims a source reads it. The last of each sort claims any.
READERS = (
    Reader("yolo_sources", "text", ("yolo",)),
    Reader("voc", "text", ("voc",)),
    Reader("retinaface", "text", ("retinaface",)),
    Reader("wider", "text", ("wider",)),
    Reader("delimited", "text", (*_LAYOUTS, "csv", "celeba", "yolo", "voc")),
    Reader("coco_captions", "json", ("coco",)),
    Reader("coco", "json", ("coco",)),
    Reader("jsonl", "json", ("jsonl",)),
    Reader("cvat", "xml", ("cvat",)),
    Reader("dlib", "xml", ("dlib",)),
    Reader("metadata_folder", "folder", ("csv", "jsonl", "parquet")),
    Reader("yolo_sources", "folder", ("yolo",)),
    Reader("voc", "folder", ("voc",)),
    Reader("coco_folder", "folder", ("coco",)),
    Reader("pair_folder", "folder", ("pairs",)),
    Reader("image_folder", "folder", ("folder", "splits", "images", "sibling")),
)
# The readers of shards, by their word of `--format`, are in `shards/stream.py`.
SHARD_FORMATS = ("webdataset", "parquet")
FORMATS = tuple(dict.fromkeys([*(x for reader in READERS for x in reader.formats), *SHARD_FORMATS]))
