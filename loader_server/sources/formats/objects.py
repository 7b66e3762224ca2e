"""The objects of an annotation file: a sample for each, or for each image with `--per-image`.

A format has one reader for both, which gives its images and objects to either of the two.
"""

from collections.abc import Sequence

import numpy as np

from loader_server.sources.boxes.gather import Gatherer, Images
from loader_server.sources.collector import Collector, labels_of_points
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Table


class EachObject(Images):
    """A sample for each object, with the methods of `Gatherer`. A reader leaves crowds out.

    Attributes:
        images: Once it is finished, each sample's image.
        classes: And its class as written.
    """

    def __init__(self, file: str, format_name: str) -> None:
        super().__init__(file, format_name)
        self._samples = Collector(file, format_name)
        self.images: list[int] = []
        self.classes: list[str] = []

    def add(
        self,
        image: int,
        line: int,
        box: Sequence[float] | None,
        name: str = "",
        is_crowd: bool = False,
        points: np.ndarray | None = None,
        called: str = "",
    ) -> None:
        labels: dict[str, Sequence[float] | np.ndarray] = {"stated_size": self.sizes[image]}
        if box is not None:
            labels["box"] = box
        if points is not None and len(points):
            labels |= labels_of_points(points)
        path = self.paths[image]
        self._samples.add(line, path, labels, called and f"{called} ({path})")
        self.images.append(image)
        self.classes.append(name)

    def drop(self, image: int | None, line: int, cause: str, why: str) -> None:
        self.problems.append(self.bad_object(image, line, cause, why))

    def finish(self) -> Table:
        table = self._samples.finish()
        table.problems[:0] = self.problems
        self.images = [self.images[at] for at in self._samples.kept]
        table.image_ids = [self.ids[image] for image in self.images]
        self.classes = [self.classes[at] for at in self._samples.kept]
        return table


Objects = Gatherer | EachObject


def objects_of(file: str, format_name: str, per_image: bool) -> Objects:
    return (Gatherer if per_image else EachObject)(file, format_name)


def add_element(found: Objects, image: Element, key: str) -> int | None:
    """An `<image>` whose path is the attribute `key`. Returns its number, unless it is bad."""
    try:
        width, height = (float(image.attributes.get(side) or 0) for side in ("width", "height"))
        path, written = clean_path(image.attributes[key]), image.attributes.get("id")
        image_id = int(written) if written and written.isdecimal() else written
        return found.add_image(image.line, path, (width, height), image_id)
    except (KeyError, ValueError):
        message = f"an image needs a {key}, and numbers as its size."
        found.skip(image.line, "bad annotation", message)
        return None
