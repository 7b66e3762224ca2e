"""dlib's and CVAT's XML under `--per-image`."""

import numpy as np

from loader_client.protocol.fields import BOX_LANDMARKS
from loader_server.sources.boxes import gather
from loader_server.sources.formats import cvat, dlib
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.like import Reading
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Problem, Table, split_of


def _add_image(found: gather.Gatherer, image: Element, key: str) -> int | None:
    try:
        width, height = (float(image.attributes.get(side) or 0) for side in ("width", "height"))
        return found.add_image(image.line, clean_path(image.attributes[key]), (width, height))
    except (KeyError, ValueError):
        message = f"an image needs a {key}, and numbers as its size."
        found.problems.append(Problem(found.file, image.line, "bad annotation", message))
        return None


def read_dlib(file: str, tree: Element) -> Table:
    """A box that is ignored is a crowd."""
    found, names = gather.Gatherer(file, "dlib"), dlib.part_names(list(tree.find_all("box")))
    for image in tree.find_all("image"):
        if (number := _add_image(found, image, "file")) is None:
            continue
        for box in image.find_all("box"):
            try:
                corners, parts = dlib.read_box(box)
            except (KeyError, ValueError):
                why = "a box needs left, top, width and height, and x and y in its parts."
                found.drop(number, box.line, "bad annotation", why)
                continue
            points = np.reshape([parts.get(name, (np.nan, np.nan)) for name in names], (-1, 2))
            is_crowd = box.attributes.get("ignore", "0") != "0"
            found.add(number, box.line, corners, box.text_of("label") or "0", is_crowd, points)
    table = found.finish()
    table.names[BOX_LANDMARKS] = names
    return table


def read_cvat(file: str, tree: Element, is_told: bool, like: Reading | None) -> Table:
    images = [child for child in tree.children if child.tag == "image"]
    names = cvat.point_names(cvat.chosen_objects(file, images, None), like)
    found, splits = gather.Gatherer(file, "cvat"), []
    for image in images:
        if (number := _add_image(found, image, "name")) is None:
            continue
        splits.append(split_of(image.attributes.get("subset", "")))
        for own in cvat.objects_in(image):
            try:
                labels = cvat.labels_of(own, names)
                points = np.reshape(labels.get("landmarks", []), (-1, 2))
                box = labels.get("box") or gather.around(
                    points[~np.isnan(points[:, 0])].ravel().tolist()
                )
                found.add(number, own.line, box, own.label or "0", points=points)
            except (KeyError, ValueError):
                why = "a box needs xtl, ytl, xbr and ybr, and points 'x,y;x,y'."
                found.drop(number, own.line, "bad annotation", why)
        for polygon in (shape for shape in image.children if shape.tag == "polygon"):
            try:
                box = gather.around(cvat.positions_of(polygon))
                found.add(number, polygon.line, box, polygon.attributes.get("label") or "0")
            except (KeyError, ValueError):
                found.drop(
                    number, polygon.line, "bad annotation", "a polygon needs points 'x,y;x,y'."
                )
    table = found.finish()
    table.splits = None if None in splits else np.array(splits, np.int64)
    table.names[BOX_LANDMARKS], table.usual_roots = names, ["images"]
    cvat.tell_unread(table, images, is_told, ("box", "polygon"))
    return table
