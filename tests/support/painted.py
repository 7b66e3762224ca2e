"""Images with painted rectangles. A box's class is its own number, and its colour tells that."""

import numpy as np

from tests.support import richer

BACKGROUND = (7, 7, 7)


def colour_of(number):
    return 40 + number % 200, 40 + number // 200, 255


def samples(count, with_points=False):
    """Each has up to 4 boxes that don't touch. The points are a box's left, right and top."""
    rng, number = np.random.default_rng(0), 0
    for at in range(count):
        width, height = rng.integers(60, 120, 2)
        image, boxes = np.full((height, width, 3), BACKGROUND, np.uint8), []
        for cell in rng.permutation(4)[: at % 5]:
            corner = np.array([cell % 2, cell // 2]) * (width // 2, height // 2)
            left, top = corner + rng.integers(0, 10, 2)
            right, bottom = corner + (width // 2, height // 2) - rng.integers(1, 10, 2)
            image[top:bottom, left:right] = colour_of(number + len(boxes))
            boxes.append([left, top, right, bottom])
        labels, number = np.arange(number, number + len(boxes)), number + len(boxes)
        sample = {
            "image": image,
            "boxes": boxes,
            "box_labels": labels,
            "box_crowd": labels % 3 == 0,
        }
        points = [[(a + 3, d - 4), (c - 4, d - 4), (a + 4, b + 3)] for a, b, c, d in boxes]
        yield sample | ({"box_landmarks": points} if with_points else {})


def store(folder, count=20, with_points=False, **options):
    scheme = folder.parent / f"{folder.name}-pairs.txt"
    scheme.write_text("0 1\n")
    options |= {"landmark_scheme": scheme} if with_points else {}
    return richer.store(folder, samples(count, with_points), **options)


def paint_of(image):
    """The box around each number's pixels, in an image of H x W x 3."""
    image = np.asarray(image).astype(int)
    numbers = np.where(image[..., 2] == 255, image[..., 0] - 40 + (image[..., 1] - 40) * 200, -1)
    found = {}
    for number in set(np.unique(numbers).tolist()) - {-1}:
        ys, xs = np.nonzero(numbers == number)
        found[number] = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
    return found


def boxes_of(batch, at):
    """By their numbers."""
    labels, boxes = np.asarray(batch["box_labels"][at]), np.asarray(batch["boxes"][at])
    count = (labels >= 0).sum()
    assert (labels[count:] == -1).all() and not boxes[count:].any()
    assert np.asarray(batch["box_crowd"][at]).tolist() == [x >= 0 and x % 3 == 0 for x in labels]
    return dict(zip(labels[:count].tolist(), boxes[:count], strict=True))


def check(image, boxes, hugs=True, may_drop=0, within=1):
    """Each box holds its paint and, if it `hugs`, lies `within` so many pixels of it.

    Paint without a box is at most `may_drop` pixels thick.
    """
    paint = paint_of(image)
    assert all((x[2:] - x[:2]).min() <= may_drop for at, x in paint.items() if at not in boxes)
    for number, box in boxes.items():
        assert (box[:2] >= 0).all() and (box[2:] <= np.shape(image)[1::-1]).all()
        if number in paint:
            slack = (paint[number] - box) * (1, 1, -1, -1)
            assert slack.min() >= -within and (not hugs or slack.max() <= within), (
                number,
                box,
                paint[number],
            )
        else:
            assert not hugs or (box[2:] - box[:2]).min() < 2 * within - 0.99, (number, box)
    return len(boxes)
