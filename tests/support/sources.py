"""Small label files, their sources, and the advice that they get."""

import dataclasses
import re
import shlex

import numpy as np
from loader_server.sources.lists import open_list, read_labels, reading_of_list
from PIL import Image

from loader_server.cli import flags as command_line
from loader_server.sources.spec import ListSpec
from loader_server.storage.watch import Watch
from tests.support import data


def write(folder, lines, name="train.csv"):
    (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder / name


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def options_of(file, *words):
    """What these words of a command line say of the data."""
    return command_line.parse(["check", "--list", str(file), *map(str, words)])[1].data


def spec_of(file, *words):
    return options_of(file, *words).source


def table_of(file, *words):
    return open_list(spec_of(file, *words)).table


def store_of(file, *words):
    asked = options_of(file, *words)
    return data.build(asked.source, **dataclasses.asdict(asked.options))


def confirming(warning):
    """The words that it says to pass if the reading is right."""
    return shlex.split(re.search(r"Pass (--.*?) if (that is right|they are one)", warning)[1])


def images(folder, names, width=100, height=80):
    for name in names.split():
        save(folder / name, noise(width, height))


def _spec_and_like(files, columns, like, mask_values, flags):
    spec = ListSpec(tuple(map(str, files)), columns=tuple(columns.split()), **flags)
    if like is not None and not hasattr(like, "schema"):
        like = reading_of_list(str(like), spec, mask_values, Watch())
    return spec, like


def labels(*files, columns="", like=None, **flags):
    """`columns` are the words of --column, between blanks. `like` is a path or a Reading."""
    spec, like = _spec_and_like(files, columns, like, "auto", flags)
    return read_labels(spec, Watch(), like)


def source(*files, columns="", like=None, mask_values="auto", **flags):
    spec, like = _spec_and_like(files, columns, like, mask_values, flags)
    return open_list(spec, mask_values, like)


def reading(file, columns="", **flags):
    return _spec_and_like([file], columns, file, "auto", flags)[1]


def first(table):
    """Its first sample's labels, and `split`."""
    splits = {} if table.splits is None else {"split": table.splits}
    columns = {key: each for key, each in (table.columns | splits).items() if key != "labelled"}
    texts = {key: each[0] for key, each in table.texts.items() if key not in table.optional}
    return {key: np.round(each[0].tolist(), 3).tolist() for key, each in columns.items()} | texts


def lists(table):
    """Its fields as plain lists, without the arrays that are in a batch only on request."""
    keys = [key for key in table.columns if key not in table.optional]
    return {key: table.columns[key].tolist() for key in keys} | table.texts
