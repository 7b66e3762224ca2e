"""Read the files that list images with their shapes: CVAT, dlib, RetinaFace and WIDER FACE."""

import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.instances import Segmentation, segmentation_of
from loader_server.problems import location
from loader_server.sources.notation import PATH, SUFFIX, numbers_in, split_of
from loader_server.sources.reading import annotated
from loader_server.sources.reading.annotated import MISSING_POINT, Box, ObjectColumn, corners_of
from loader_server.sources.reading.rows import UNUSUAL, Hint, Request, Rows
from loader_server.storage import tree
from loader_server.storage.texts import data_lines, line_of, lines_of

_CVAT_SHAPES = ("box", "polygon", "points", "skeleton")
_RETINA_IMAGE = re.compile(rf"""["']?#[\s,;"']*+(.*{SUFFIX})[\s,;"']*$""")
_RETINA_BLOCK = re.compile(rf"""(?m)^[ \t"]*+#.*{SUFFIX}[\s,;"']*\n[-+\d\s.,;"e]{{7,}}$""")
_AROUND = " \t,;\"'"


class _CvatShape(NamedTuple):
    """A shape, with its points by name or else by index. A lone point's `kind` is "point"."""

    line: int
    kind: str
    label: str
    box: Box = ()
    points: dict[str | int, tuple[float, float]] = {}
    mask: Segmentation | None = None


def read_cvat(request: Request) -> Rows | None:
    """Read CVAT's XML for images: boxes, polygons, points, skeletons and the images' tags."""
    if request.xml.tag != "annotations" and not request.format:
        return None
    if not (images := request.xml.findall("image")):
        raise LoaderError(
            f"{printable(request.path)} is CVAT's XML, and has no <image>. Tracks of a video are "
            "not read: export the task as 'CVAT for images'."
        )
    for element in () if request.format else (x for image in images for x in image.iter()):
        if element.tag not in ("image", "tag", *_CVAT_SHAPES):
            raise LoaderError(
                f"{location(request.path, line_of(element))}: CVAT's <{printable(element.tag)}> is "
                "not read. Pass --format cvat to read only boxes, polygons, points and tags."
            )
    # A project's export has a folder for each subset, so the same name may stand in several.
    names = [image.get("name", "") for image in images]
    paths = [os.path.join(image.get("subset", ""), image.get("name", "")) for image in images]
    is_there = any(tree.is_file(f"{request.root}/{start}{paths[0]}") for start in ("", "images/"))
    names = paths if is_there or len(set(names)) < len(set(paths)) else names
    pairs = zip(images, names, strict=True)
    listed = [image.attrib | {"path": name, "line": line_of(image)} for image, name in pairs]
    rows = annotated.listed_images(request.path, "cvat", listed)
    shapes = [(row, x) for row, image in enumerate(images) for x in _shapes_in(image, rows)]
    if shapes:
        _add_shapes(request, rows, shapes)
    # One tag for each image is its class, unless the shapes give the classes.
    tags = [sorted({tag.get("label", "") for tag in image.findall("tag")}) for image in images]
    samples = [(row, shape) for row, shape in shapes if shape.kind != "polygon"]
    have_classes = len({x.label for _, x in samples}) > 1 or any(x.box for _, x in samples)
    sampled = {row for row, _ in samples} or range(len(images))
    if not have_classes and all(len(tags[row]) == 1 for row in sampled):
        rows.add("label", pa.array([min(found, default=None) for found in tags]), Hint("label"))
    elif any(tags):
        rows.add("tags", pa.array(tags), Hint("tags"))
    rows.add_splits([split_of(image.get("subset", "")) for image in images])
    return rows


def _shapes_in(image: Element, rows: Rows) -> Iterator[_CvatShape]:
    """Yield an image's objects. A group's lone points are joined, and so are its box and points."""
    groups: dict[str | None, list[_CvatShape]] = {}
    for element in (element for element in image if element.tag in _CVAT_SHAPES):
        group = None if element.tag == "polygon" else element.get("group_id", "0")
        try:
            groups.setdefault(group, []).append(_parse_shape(element))
        except (KeyError, ValueError):
            fault = "a box needs xtl, ytl, xbr and ybr, and other shapes points 'x,y;x,y'."
            rows.drop(rows.files[0], line_of(element), fault)
    for group, shapes in groups.items():
        boxes, sets = [x for x in shapes if x.box], [x for x in shapes if not x.box]
        parts = {key: point for x in sets if x.kind == "point" for key, point in x.points.items()}
        if sets and len(parts) == len(sets):
            sets = [sets[0]._replace(points=parts)]
        if len(boxes) == len(sets) == 1:
            left, top, right, bottom = boxes[0].box
            known = [point for point in sets[0].points.values() if not math.isnan(point[0])]
            holds_one = any(left <= x <= right and top <= y <= bottom for x, y in known)
            if group != "0" or holds_one or not known:
                boxes, sets = [boxes[0]._replace(points=sets[0].points)], []
        yield from boxes + sets


def _parse_shape(element: Element) -> _CvatShape:
    shape = _CvatShape(line_of(element), element.tag, element.get("label", ""))
    if element.tag == "box":
        box = [float(element.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
        return shape._replace(box=annotated.upright(box, float(element.get("rotation") or 0)))
    if element.tag == "skeleton":
        parts = (_parse_shape(part).points for part in element.findall("points"))
        return shape._replace(points={key: point for part in parts for key, point in part.items()})
    written = (pair.split(",") for pair in element.attrib["points"].split(";"))
    pairs = [(float(x), float(y)) for x, y in written]
    if element.tag == "polygon":
        corners = [value for pair in pairs for value in pair]
        return shape._replace(box=annotated.box_around(corners), mask=segmentation_of([corners]))
    is_outside = element.get("outside", "0") != "0"
    points = [MISSING_POINT if is_outside else annotated.point_at(*pair) for pair in pairs]
    if len(points) == 1:
        return shape._replace(kind="point", label="", points={shape.label: points[0]})
    return shape._replace(points=dict(enumerate(points)))


def _add_shapes(request: Request, rows: Rows, shapes: list[tuple[int, _CvatShape]]) -> None:
    sizes = {len(shape.points) for _, shape in shapes if 0 in shape.points}
    labels = sorted({shape.label for _, shape in shapes if shape.label})
    chosen, objects = annotated.chosen_skeleton(request, labels, len(sizes) > 1), ObjectColumn()
    keys = dict.fromkeys(key for _, x in shapes if chosen in (None, x.label) for key in x.points)
    for row, (line, kind, label, box, named, mask) in shapes:
        named = named if chosen in (None, label) else {}
        points = [value for key in keys if named for value in named.get(key, MISSING_POINT)]
        is_sample = kind != "polygon" and chosen in (None, label)
        if box or points:
            objects.add(row, request.path, line, box, label or None, False, points, mask, is_sample)
    objects.add_to(rows, names=() if 0 in keys else tuple(keys), is_exploded=True)


def read_dlib(request: Request) -> Rows:
    """Read the XML of dlib's imglab, and refuse all other XML."""
    root, objects = request.xml, ObjectColumn()
    if root.find(".//image[@file]") is None:
        raise LoaderError(
            f"{printable(request.path)} is XML of <{printable(root.tag, 40)}>. Of XML, we read "
            f"dlib's, CVAT's for images, and a folder of VOC's. {UNUSUAL}"
        )
    for part in root.iter("part"):
        part.set("name", re.sub(r"^0{1,2}(?=[0-9]{1,2}$)", "", part.get("name", "")))
    names = sorted({part.attrib["name"] for part in root.iter("part")})
    if names and all(re.fullmatch("[0-9]{1,3}", name) for name in names):
        # A number that no box has still holds its place.
        names = list(map(str, range(min(1, *map(int, names)), max(map(int, names)) + 1)))
    labels = {box: box.findtext("label", "").strip() for box in root.iter("box")}
    # An ignored box needs no label, and then counts as the first class.
    first_label = min(filter(None, labels.values()), default=None)
    images = list(root.iter("image"))
    listed = [x.attrib | {"path": x.get("file"), "line": line_of(x), "id": None} for x in images]
    rows = annotated.listed_images(request.path, "dlib", listed)
    for row, box in ((row, box) for row, image in enumerate(images) for box in image.iter("box")):
        is_crowd, parts = box.get("ignore", "0") != "0", {}
        try:
            sides = [float(box.attrib[side]) for side in ("left", "top", "width", "height")]
            corners = corners_of(sides, "xywh")
            for cells in (part.attrib for part in box.iter("part")):
                parts[cells["name"]] = annotated.point_at(float(cells["x"]), float(cells["y"]))
        except (KeyError, ValueError):
            fault = "a box needs left, top, width and height, and x and y in its parts."
            rows.drop(request.path, line_of(box), fault)
            continue
        points = [value for name in names for value in parts.get(name, MISSING_POINT)]
        label = labels[box] or (first_label if is_crowd else None)
        objects.add(row, request.path, line_of(box), corners, label, is_crowd, points)
    return objects.add_to(rows, names=tuple(names), is_exploded=True)


def read_retinaface(request: Request) -> Rows | None:
    """Read blocks of a line `# path`, and then a row for each face."""
    if not (request.format or _RETINA_BLOCK.search(request.opening, 0, 1 << 16)):
        return None
    objects, images, bad_lines = ObjectColumn(), [], []
    for line, text in lines_of(request.text()):
        if image := _RETINA_IMAGE.match(text):
            images.append({"path": image[1], "line": line})
        elif images and len(numbers := numbers_in(text)) in (4, 19, 20):
            # A flag follows each of the five points.
            pairs = map(annotated.point_at, numbers[4:19:3], numbers[5:19:3])
            box, points = corners_of(numbers[:4], "xywh"), [x for pair in pairs for x in pair]
            objects.add(len(images) - 1, request.path, line, box, points=points)
        elif not text.startswith("#") and (images or numbers_in(text)):
            bad_lines.append(line)
    rows = annotated.listed_images(request.path, "retinaface", images)
    for line in bad_lines:
        rows.drop(request.path, line, "a face needs a line '# path' above it, and 4 or 20 numbers.")
    return objects.add_to(rows, classes={0: "face"}, is_exploded=True)


def read_wider(request: Request) -> Rows | None:
    """Read WIDER FACE's blocks of a path, a count and boxes."""
    texts = [text.strip(_AROUND) for _, text in data_lines(request.opening[:4096])]
    following = (below for text, below in itertools.pairwise(texts[:20]) if PATH.search(text))
    if not (request.format or next(following, "").isdigit()):
        return None
    lines = [(line, text.strip(_AROUND)) for line, text in data_lines(request.text())]
    starts = [index for index, (_, text) in enumerate(lines) if PATH.search(text)]
    images = [{"path": lines[start][1], "line": lines[start][0]} for start in starts]
    rows, objects = annotated.listed_images(request.path, "wider", images), ObjectColumn()
    for row, (start, stop) in enumerate(itertools.pairwise([*starts, len(lines)])):
        block = [(line, numbers_in(text)) for line, text in lines[start + 1 : stop]]
        (_, count), *faces = block or [(0, [])]
        # An image without faces has a row of zeros.
        faces = [face for face in faces if count != [0] or any(face[1])]
        if count != [len(faces)]:
            rows.faults[row] = "wrong count", f"its count is not that of its {len(faces)} boxes."
            continue
        for line, numbers in faces:
            if len(numbers) < 4:
                rows.drop(request.path, line, "a box needs x, y, width and height as numbers.")
            else:
                # Behind the box come blur, expression, illumination, invalid, occlusion and pose.
                box, is_invalid = corners_of(numbers[:4], "xywh"), numbers[7:-2] == [1]
                objects.add(row, request.path, line, box, "0", is_invalid)
    if part := re.search("train|val|test", os.path.basename(request.path)):
        rows.roots += [f"{request.root}/{up}WIDER_{part[0]}/images" for up in ("../", "")]
    return objects.add_to(rows, classes={0: "face"})
