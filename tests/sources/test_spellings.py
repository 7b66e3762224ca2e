"""A known table, written in many spellings and layouts, gives its values or a refusal."""

import csv
import io
import json
import os
import random

import numpy as np

from loader_client import LoaderError
from tests.support import sources

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 200))
COUNT, SIZE = 6, np.array([200, 160])
CLASSES = ["ant", "sea lion", "zebra"]
PARTS = ["left eye", "right eye", "nose"]
BOXES = {
    "xyxy": [
        "x min, y min, x max, y max",
        "min x, min y, max x, max y",
        "left, top, right, bottom",
        "x1, y1, x2, y2",
        "x0, y0, x1, y1",
        "top left x, top left y, bottom right x, bottom right y",
        "x tl, y tl, x br, y br",
        "start x, start y, end x, end y",
    ],
    "xywh": ["x, y, w, h", "x, y, width, height", "left, top, width, height", "x1, y1, w, h"],
    "cxcywh": ["cx, cy, w, h", "x center, y center, width, height", "centre x, centre y, w, h"],
}
STYLES = [
    "_".join,
    " ".join,
    "-".join,
    ".".join,
    "".join,
    lambda words: "_".join(words).upper(),
    lambda words: " ".join(words).title(),
    lambda words: "".join(map(str.title, words)),
    lambda words: words[0] + "".join(map(str.title, words[1:])),
]


class Sheet:
    """`groups` are columns that stand together, and `known` is what they must give."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.groups, self.known, self.is_json = [], {}, self.rng.random() < 0.15
        ending = self.rng.choice([".png", ".png", ".png", ""])
        name = self.rng.choice(["path", "image", "file name", "image path", "img", "image id"])
        self.add({name: [f"im/p{at}{ending}" for at in range(COUNT)]})
        makers = [self.label, self.box, self.points, self.flag, self.value, self.split]
        chosen = self.rng.sample(makers, self.rng.randint(1, 4))
        # Without a header or alone, a flag or a price is a class for all that the file says.
        self.has_header = self.rng.random() < 0.85 or not {self.label, self.points} & {*chosen}
        for make in chosen + [self.label] * (chosen == [self.flag]):
            make()
        spare = {"id": list(range(1, COUNT + 1)), "source url": ["", "a, b\nc", *"wxyz"]}
        for name, cells in (spare | {"unused": [""] * COUNT}).items():
            if self.has_header and self.rng.random() < 0.2:
                self.add({name: cells})

    def add(self, columns):
        self.groups.append(list(columns.items()))

    def label(self):
        numbers = self.known["label"] = self.rng.sample([0, 1, 2] * 2, COUNT)
        names = [CLASSES[number] for number in numbers]
        word = self.rng.choice(["label", "class", "category", "target"])
        both = {f"{word} name": names, f"{word} id": numbers}
        self.add(self.rng.choice([{word: numbers}, {word: names}, both]))

    def box(self):
        corner, size = (self.numbers.integers(4, 38, (COUNT, 2)) * 2 for _ in range(2))
        self.known["box"] = np.hstack([corner, corner + size])
        form = self.rng.choice(list(BOXES))
        first = corner + size // 2 if form == "cxcywh" else corner
        numbers = np.hstack([first, corner + size if form == "xyxy" else size])
        if self.rng.random() < 0.15:
            numbers = numbers / np.tile(SIZE, 2)
        around = self.rng.choice(["{}", "{}", "box {}", "bbox {}", "{} box", "face {}"])
        names = map(around.format, self.rng.choice(BOXES[form]).split(", "))
        self.add(dict(zip(names, numbers.T.tolist(), strict=True)))

    def points(self):
        points = self.numbers.integers(10, 600, (COUNT, 3, 2)) / 4
        is_there = np.ones((COUNT, 3), bool)
        is_there[self.rng.randrange(COUNT), 1] = self.rng.random() < 0.5
        self.known |= {"landmarks": points * is_there[..., None], "labelled": is_there}
        gap = self.rng.choice(["", "nan", "NaN", -1, 0, "flag"])
        name = self.rng.choice(["{0} {1}", "{1} {0}", "kp {2} {1}", "point {1} {2}", "{0} {1} px"])
        columns = {}
        for at, part in enumerate(PARTS):
            for axis, numbers in zip("xy", points[:, at].T.tolist(), strict=True):
                cells = zip(numbers, is_there[:, at], strict=True)
                columns[name.format(part, axis, at)] = [
                    number if there or gap == "flag" else gap for number, there in cells
                ]
            if gap == "flag":
                columns[name.format(part, "visible", at)] = is_there[:, at].astype(int).tolist()
        self.add(columns)

    def flag(self):
        flags = self.rng.sample([0, 1] * 3, COUNT)
        self.known["attributes"] = np.array(flags)[:, None]
        spellings = [(0, 1), (-1, 1), (False, True), ("no", "yes"), ("FALSE", "TRUE")]
        words = self.rng.choice(spellings[:3] if self.is_json else spellings)
        self.add({"is blurred": [words[flag] for flag in flags]})

    def value(self):
        values = self.numbers.integers(10, 99999, COUNT) / self.rng.choice([1, 4])
        self.known["values"] = values[:, None]
        form = self.rng.choice(["{:.10g}", "{:,.2f}", "{:,.10g}"])
        self.add({"price": values.tolist() if self.is_json else list(map(form.format, values))})

    def split(self):
        splits = self.known["split"] = self.rng.sample([0, 1, 2] * 2, COUNT)
        words = self.rng.choice(["train val test", "Train Valid Test", "0 1 2"]).split()
        self.add({self.rng.choice(["split", "subset"]): [words[split] for split in splits]})

    def written(self):
        rng, style = self.rng, self.rng.choice(STYLES)
        if rng.random() < 0.5:
            rng.shuffle(self.groups)
        columns = [column for group in self.groups for column in group]
        names = [style(name.split()) for name, _ in columns]
        rows = list(zip(*(cells for _, cells in columns), strict=True))
        if self.is_json:
            objects = (dict(zip(names, row, strict=True)) for row in rows)
            return "".join(f"{json.dumps(each)}\n" for each in objects).encode()
        delimiter, out = rng.choice(",,;\t"), io.StringIO()
        if delimiter == ";" and rng.random() < 0.5:
            rows = [[with_decimal_comma(cell) for cell in row] for row in rows]
        units = ["mm" if isinstance(cell, float) else "" for cell in rows[0]]
        above = rng.choice([[names]] * 5 + [[["My labels"], [], names], [names, units]])
        csv.writer(
            out,
            delimiter=delimiter,
            quoting=rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            lineterminator=rng.choice(["\n", "\r\n"]),
        ).writerows([*above * self.has_header, *rows])
        return out.getvalue().encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))


def with_decimal_comma(cell):
    is_number = isinstance(cell, float) or str(cell)[0:1].isdigit()
    return str(cell).translate({ord("."): ",", ord(","): "."}) if is_number else cell


def values_of(samples):
    return samples.columns | ({} if samples.splits is None else {"split": samples.splits})


def are_equal(found, known):
    return found.keys() == known.keys() and all(
        np.shape(known[key]) == found[key].shape and np.allclose(found[key], known[key], atol=1e-3)
        for key in known
    )


def test_a_known_table_gives_its_values_or_a_refusal(tmp_path):
    file, refused, wrong = tmp_path / "labels", 0, []
    for seed in range(ROUNDS):
        sheet = Sheet(seed)
        file.write_bytes(content := sheet.written())
        try:
            samples = sources.labels_of(file).samples
        except LoaderError as error:
            assert "--" in str(error) and str(file) in str(error), (seed, content)
            refused += 1
            continue
        names = [name.removesuffix(".png") for name in samples.names]
        is_whole = names == [f"im/p{row}" for row in range(COUNT)] and not samples.faults
        if not (is_whole and are_equal(values_of(samples), sheet.known)):
            wrong.append((seed, content))
    # Refusing every file would pass too, and be of no use.
    assert not wrong and refused < 0.4 * ROUNDS
