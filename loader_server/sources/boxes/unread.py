"""Images that are read without labels, though each has a file of its name in some other format."""

import os

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.folders.names import holds_labels, is_no_class
from loader_server.sources.roots import names_in, stem_of
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch
from loader_server.storage import tree

_ENDINGS = (".json", ".txt", ".xml", ".csv", ".mat")
_LOOKED_AT = 200


def _label_folders(folder: str, watch: Watch) -> list[str]:
    """The images' own, those for labels in it, and those beside it if it is only called images."""
    above, name = os.path.split(folder)
    places = [folder, above] if is_no_class(name) else [folder]
    inner = (f"{x}/{own}" for x in places for own in sorted(names_in(x)) if holds_labels(own))
    return [each for each in (folder, *inner) if watch.add(each)]


def doubt(table: Table, watch: Watch) -> None:
    """For a table whose format no flag told. Class folders stay classes without a word."""
    if table.format not in ("images", "folder"):
        return
    files = [tree.normal(os.fsdecode(each)) for each in table.references[IMAGE][:_LOOKED_AT]]
    folder = os.path.dirname(files[0])
    if table.format == "folder" and not is_no_class(os.path.basename(folder)):
        return
    stems = {stem_of(os.path.basename(x)) for x in files if os.path.dirname(x) == folder}
    for own in _label_folders(folder, watch):
        names = (name for name in names_in(own) if name.lower().endswith(_ENDINGS))
        found = [name for name in names if stem_of(os.path.splitext(name)[0]) in stems]
        if len(found) > len(stems) / 2:
            table.doubt(
                f"{printable(f'{own}/{min(found)}')} and its like are in no format that we read, "
                "so their labels are left out.",
                "export them as COCO, YOLO or VOC, or read them in Python, for build_store",
            )
            return
