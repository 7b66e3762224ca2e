"""`wider`: WIDER FACE's blocks of a path, a count and boxes."""

import itertools
import os
import re

from loader_server.sources.boxes import gather, numbering
from loader_server.sources.rows import cells, notation
from loader_server.sources.rows.listing import IMAGE_END, Row, bare, split_path
from loader_server.sources.table import Table, location

# After x, y, width and height come blur, expression, illumination, invalid, occlusion and pose.
_INVALID = 7
_COUNT = re.compile(r"""[\s"']*([0-9]{1,9})[\s,;"']*""")


def is_wider(rows: list[Row]) -> bool:
    """Whether a lone path is followed by a lone count, and that by a box or the next path."""
    for at, (_, row) in enumerate(rows[:20]):
        if IMAGE_END.search(row):
            following = [text for _, text in rows[at + 1 : at + 3]]
            has_count = bool(following) and bool(_COUNT.fullmatch(following[0]))
            return has_count and not bare(split_path(row, last=True)[1])
    return False


def read(file: str, rows: list[Row]) -> Table:
    found = gather.Gatherer(file, "wider")
    starts = [at for at, (_, row) in enumerate(rows) if IMAGE_END.search(row)]
    for start, stop in itertools.pairwise([*starts, len(rows)]):
        (line, first), *others = rows[start:stop]
        path, count = split_path(first, last=True)[0], others and _COUNT.fullmatch(others[0][1])
        gather.check_count(location(file, line), path, len(others) - 1)
        # An image without faces has a row of zeros.
        faces = [x for x in others[1:] if count and (int(count[1]) or x[1].strip("0,; \t"))]
        if not count or int(count[1]) != len(faces):
            stated = (
                f"states {count[1]} boxes, and has {len(faces)}" if count else "lacks its count"
            )
            found.skip(line, "wrong count", f"{path} {stated}. Correct it.")
        else:
            _add_wider_faces(found, found.add_image(line, path), faces)
    table = found.finish()
    numbering.declare(table, {"0": "face"})
    table.usual_roots = ["images"]
    if part := re.search("train|val|test", os.path.basename(file)):
        table.usual_roots += [f"../WIDER_{part[0]}/images", f"WIDER_{part[0]}/images"]
    return table


def _add_wider_faces(found: gather.Gatherer, image: int, faces: list[Row]) -> None:
    for line, row in faces:
        written = cells.filled(row)
        if len(written) < 4 or not all(map(notation.is_number, written)):
            found.drop(image, line, "bad row", "a box needs x, y, width and height as numbers.")
            continue
        numbers = [notation.number(each, "") for each in written]
        is_invalid = len(numbers) == 10 and numbers[_INVALID] == 1
        found.add(image, line, gather.corners_of(numbers[:4], "xywh"), is_crowd=is_invalid)
