"""Small label files, the sources that a command line makes of them, and a refusal's advice."""

import dataclasses
import re
import shlex

import numpy as np
import pytest
from PIL import Image

from loader_client import LoaderError, hugging_face
from loader_server.cli import flags as command_line
from loader_server.sources import opening
from loader_server.storage.watch import Watch
from loader_server.store.ensure import open_source, read_like
from tests.support import data

_VALUE = r"""(?:'[^']*'(?:"'"'[^']*')*|[^\s']*[^\s',.:;])"""
_FLAG = rf"--(?:per-image|(?:column|assume|format|blank|mask-values)[ =](?!with ){_VALUE})"


def write(folder, lines, name="train.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder / name


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def images(folder, names, width=100, height=80):
    for name in names.split():
        save(folder / name, noise(width, height))


def options_of(file, *words):
    """Return what these words of a command line say of the data."""
    return command_line.parse(["check", "--list", str(file), *map(str, words)])[1].data


def spec_of(file, *words):
    return options_of(file, *words).source


def labels_of(file, *words):
    """Return the `Source`, with its `samples` and `column_map`. The images need not exist."""
    asked, watch = options_of(file, *words), Watch()
    like = read_like(asked.source, asked.options, watch)
    return opening.read_labels(asked.source, watch, like)


def source_of(file, *words):
    """Return the `Source` as a build gets it, with its files found and its schema."""
    asked = options_of(file, *words)
    return open_source(asked.source, asked.options)


def store_of(file, *words):
    asked = options_of(file, *words)
    return data.build(asked.source, **dataclasses.asdict(asked.options))


def dataset_store(rows, *words):
    """Return the store of a Hugging Face `Dataset`, built in this process."""
    with hugging_face.offered(rows, list(words)) as url:
        return store_of(url, *words)


def lists(samples):
    """Return the usable samples' labels, texts and splits as plain lists, to three decimals."""
    usable = samples.select(np.flatnonzero(samples.is_usable))
    arrays = usable.columns | ({} if usable.splits is None else {"split": usable.splits})
    arrays |= {key: x.astype(float).round(3) for key, x in arrays.items() if x.dtype.kind == "f"}
    numbers = {key: array.tolist() for key, array in arrays.items() if key != "labelled"}
    return numbers | {key: texts.tolist() for key, texts in usable.texts.items()}


def first(samples):
    """Return the first usable sample of `lists`."""
    return {key: values[0] for key, values in lists(samples).items()}


def refusal(opener, file, *words):
    """Return the text with which `labels_of`, `source_of` or `store_of` refuses this source."""
    with pytest.raises(LoaderError) as caught:
        opener(file, *words)
    return str(caught.value)


def advice(message):
    """Return the words of each run of flags that a refusal says to pass, in their order."""
    runs = re.findall(rf"{_FLAG}(?: {_FLAG})*", re.split(r"\b[Pp]ass\b", message, maxsplit=1)[-1])
    return [shlex.split(run) for run in runs]
