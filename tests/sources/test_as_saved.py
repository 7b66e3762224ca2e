"""Files as people save them give the clean file's samples, and any bytes give no traceback."""

import json
import os
import random

import numpy as np
import pytest

from loader_client import LoaderError
from loader_server.sources.opening import read_labels
from loader_server.sources.reading.beside import read_points
from loader_server.sources.reading.table import FORMATS
from loader_server.sources.spec import ListSpec
from loader_server.storage.watch import Watch
from tests.support import data, sources

PATHS = ["images/a.jpg", "my photos/b 2.PNG", "照片/é.jpg"]
FACES = [(data.FACE * 20.5 + 100 + at).round(2) for at in range(3)]
LONG = (np.arange(196) / 4 + 1).tolist()
NAMES = [
    f"{part}_{axis}"
    for part in ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")
    for axis in "xy"
]


def rows_of(values):
    return [[path, *values(at)] for at, path in enumerate(PATHS)]


LISTS = {
    "images": rows_of(lambda at: []),
    "class": rows_of(lambda at: [at * 7]),
    "pairs": rows_of(lambda at: [f"my masks/{at}.png"]),
    "points": rows_of(lambda at: FACES[at].ravel().tolist()),
    "mtfl": rows_of(lambda at: [*FACES[at].T.ravel().tolist(), 1, 2, 2, 3]),
    "cuhk": rows_of(lambda at: [60, 140, 61, 141, *FACES[at].ravel().tolist()]),
    "pfld": rows_of(
        lambda at: [value / 100 for value in LONG] + [0, 1, 0, 0, 0, 0, 1.5, 2.5, -3.5]
    ),
    "wflw": [[*LONG, 1, 2, 3, 4, 0, 1, 0, 0, 0, 0, path] for path in PATHS],
    "csv": [
        ["image_name", *NAMES, "age"],
        *rows_of(lambda at: [*FACES[at].ravel().tolist(), 30.5]),
    ],
    "celeba": [[3], NAMES, *rows_of(lambda at: FACES[at].ravel().tolist())],
}


def text(rows, between=" ", end="\n", cell=str):
    return "".join(between.join(map(cell, row)) + end for row in rows)


def on(kind, change):
    return lambda cell: change(cell) if isinstance(cell, kind) else str(cell)


WAYS = {
    "BOM": lambda rows: text(rows).encode("utf-8-sig"),
    "UTF-16": lambda rows: text(rows, "\t", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda rows: text(rows).encode("utf-16-be"),
    "CRLF": lambda rows: text(rows, end="\r\n"),
    "CR": lambda rows: text(rows, end="\r"),
    "tabs": lambda rows: text(rows, "\t"),
    "commas": lambda rows: text(rows, ","),
    "commas and spaces": lambda rows: text(rows, ", "),
    "semicolons": lambda rows: text(rows, ";"),
    "decimal commas": lambda rows: text(
        rows, ";", cell=on(float, lambda cell: str(cell).replace(".", ","))
    ),
    "exponents": lambda rows: text(rows, cell=on(float, "{:.8e}".format)),
    "quoted text": lambda rows: text(rows, cell=on(str, '"{}"'.format)),
    "all quoted": lambda rows: text(rows, ",", cell='"{}"'.format),
    "backslashes": lambda rows: text(rows).replace("/", "\\"),
    "empty lines": lambda rows: "\n" + text(rows, end="\n\n"),
    "blanks": lambda rows: " " + text(rows, "  ", " \t\n"),
    "empty cells": lambda rows: text(rows, ",", ",,\n") + ",,,\n",
    "comments": lambda rows: "# made from a.jpg and others\n" + text(rows, end="\n# and so on\n"),
    "a title": lambda rows: "Labels of the training set\n\n" + text(rows, ","),
    "capitals": lambda rows: text(
        rows, ",", cell=on(str, lambda cell: cell if "/" in cell else cell.upper())
    ),
    "Ctrl-Z": lambda rows: text(rows, end="\r\n") + "\x1a",
    "no last newline": lambda rows: text(rows).rstrip(),
}


def write(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def reading_of(file):
    source = sources.labels_of(file)
    samples = source.samples
    paths = {key: listed.tolist() for key, listed in samples.paths.items()}
    return source.column_map.format, paths, sources.lists(samples), samples.faults


@pytest.mark.parametrize("name", LISTS)
def test_each_way_of_saving_a_list_gives_the_clean_samples(tmp_path, name):
    clean = reading_of(write(tmp_path / "clean", text(LISTS[name])))
    assert (clean[0], clean[1]["image"], clean[3]) == (name, PATHS, {})
    # The ways of saving go by no layout, so the two with 200 columns try only some of them.
    for way, saved in list(WAYS.items())[:: 4 if name in ("wflw", "pfld") else 1]:
        assert reading_of(write(tmp_path / "saved", saved(LISTS[name]))) == clean, way


@pytest.mark.parametrize(
    "rows", [FACES[0].tolist(), [FACES[0].ravel().tolist()], [["x", "y"], *FACES[0].tolist()]]
)
def test_each_way_of_saving_points_gives_the_clean_points(tmp_path, rows):
    for way, saved in WAYS.items():
        file = write(tmp_path / "a.txt", saved(rows))
        assert np.ravel(read_points(str(file), {})).tolist() == FACES[0].ravel().tolist(), way


DOCUMENTS = {
    "wider": "a/b.jpg\n1\n1 2 3 4 0 0 0 0 0 0\n",
    "jsonl": '{"file": "a.jpg", "label": 1, "keypoints": [[5, 6], [7, 8]]}\n' * 3,
    "retinaface": "# a/b.jpg\n1 2 3 4 " + "5.5 6 0.0 " * 5 + "0.9\n",
    "coco": json.dumps(
        {
            "images": [{"id": 1, "file_name": "é.jpg", "width": 9, "height": 9}],
            "annotations": [{"image_id": 1, "keypoints": [1, 2, 2, 3, 4, 0], "bbox": [1, 2, 3, 4]}],
            "categories": [{"keypoints": ["left", "right"]}],
        },
        indent=1,
    ),
    "dlib": "<?xml version='1.0' encoding='ISO-8859-1'?>\n<dataset><image file='é.jpg'>\n"
    "<box top='1' left='2' width='3' height='4'>"
    "<part name='00' x='1' y='2'/></box></image></dataset>",
}


PIECES = [*"\n\t ,;\"'#{}[]<>\\-.\0²٣", "nan", "1e999", "9" * 5000, ".jpg", "x1", "null", "label"]


def mangled(rng, content):
    content = bytearray(content.encode())
    for _ in range(rng.choice([1, 1, 2, 5, 30])):
        at, piece = (
            rng.randrange(len(content) + 1),
            rng.choice([rng.choice(PIECES).encode(), rng.randbytes(2), b""]),
        )
        content[at : at + rng.choice([0, 0, 1, 3, 40, 4000])] = piece
    return bytes(content)


@pytest.mark.parametrize("name", [*LISTS, *DOCUMENTS])
@pytest.mark.filterwarnings("error")
def test_any_bytes_give_samples_or_a_clear_error(tmp_path, name):
    rng, outcomes = random.Random(name), set()
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 20))):
        clean = DOCUMENTS.get(name) or text(LISTS[name], rng.choice(" ,;\t"))
        file = write(tmp_path / "list", mangled(rng, clean))
        wanted = rng.choice([None, None, name, rng.choice(FORMATS)])
        try:
            samples = read_labels(ListSpec((str(file),), format=wanted), Watch()).samples
        except LoaderError as error:
            assert str(error).replace("\n", "").isprintable()
            outcomes.add("error")
        else:
            assert not any(np.isinf(x[samples.is_usable]).any() for x in samples.columns.values())
            assert all(str(problem).isprintable() for problem in samples.skipped())
            outcomes.add("samples")
    assert outcomes == {"error", "samples"}


def test_a_pipe_is_refused_and_never_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(LoaderError, match="not a regular file"):
        sources.labels_of(tmp_path / "pipe.jpg")
    data.save(tmp_path / "a.jpg", data.picture(0, 4, 4))
    assert data.build(data.listing(tmp_path, ["a.jpg", "pipe.jpg"])).problems()[0].line == 2
