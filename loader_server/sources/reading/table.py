"""The table of readers. A new format is a function in this package and a line here.

A reader takes a `Request`, and returns its `Rows`, or None if the source is of another format.
Its module loads only when it is asked.
"""

# These are the lists without a header whose columns `mapping/deciding.py` names.
LAYOUTS = ("class", "pairs", "points", "wflw", "pfld", "mtfl", "cuhk")
# Each line has the syntax that a reader takes, the reader, and its words of `--format`. The first
# that returns rows wins, and the last of each syntax takes any source.
READERS = (
    ("text", "yolo:read_yaml", ("yolo",)),
    ("text", "label_files:read_voc_ids", ("voc",)),
    ("text", "annotation_files:read_retinaface", ("retinaface",)),
    ("text", "annotation_files:read_wider", ("wider",)),
    ("text", "delimited:read", (*LAYOUTS, "images", "sibling", "csv", "celeba", "yolo", "voc")),
    ("json", "coco:read", ("coco",)),
    ("json", "records:read", ("jsonl",)),
    ("xml", "annotation_files:read_cvat", ("cvat",)),
    ("xml", "annotation_files:read_dlib", ("dlib",)),
    ("folder", "folders:read_metadata", ("csv", "jsonl", "parquet")),
    ("folder", "yolo:read_folder", ("yolo",)),
    ("folder", "label_files:read_voc", ("voc",)),
    ("folder", "coco:read_folder", ("coco",)),
    ("folder", "folders:read_pairs", ("pairs",)),
    ("folder", "folders:read_images", ("folder", "splits", "images", "sibling")),
)
# The readers of shards are in `shards/stream.py`.
SHARD_FORMATS = ("webdataset", "parquet")
FORMATS = tuple(dict.fromkeys([*(x for *_, words in READERS for x in words), *SHARD_FORMATS]))
