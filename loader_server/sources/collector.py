"""Gather samples' numbers one at a time, and skip those that don't fit the others'."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loader_server.sources.table import Problem, Table

# Flat numbers by batch key, or `stated_size`. Landmarks are x y pairs.
Labels = Mapping[str, Sequence[float] | np.ndarray]
_Sizes = tuple[tuple[str, int], ...]


class _Sample(NamedTuple):
    line: int
    path: str
    source: str
    labels: dict[str, np.ndarray]
    sizes: _Sizes


def labels_of_points(points: np.ndarray) -> dict[str, np.ndarray]:
    """Of K x 2 numbers, with NaN for missing points."""
    labelled = ~np.isnan(points).all(axis=1)
    return {"landmarks": np.where(labelled[:, None], points, 0).ravel(), "labelled": labelled}


class Collector:
    def __init__(self, file: str, format_name: str) -> None:
        self._file, self._format = file, format_name
        self._samples: list[_Sample] = []
        self._problems: list[Problem] = []
        # Once it is finished, the numbers of the samples that stay, in the order of `add`.
        self.kept: list[int] = []

    def add(
        self, line: int, path: str, labels: Labels, source: str = "", has: Sequence[str] = ()
    ) -> None:
        """`source` is where the labels stood, if not here. `has` names what else the sample has."""
        with np.errstate(over="ignore"):
            arrays = {key: np.array(values, np.float32) for key, values in labels.items()}
        sizes = [(key, array.size) for key, array in arrays.items()] + [(key, 1) for key in has]
        self._samples.append(_Sample(line, path, source or path, arrays, tuple(sorted(sizes))))

    def skip(self, line: int, cause: str, message: str) -> None:
        self._problems.append(Problem(self._file, line, cause, message))

    def finish(self) -> Table:
        counts = Counter(sample.sizes for sample in self._samples)
        usual = counts.most_common(1)[0][0] if counts else ()
        samples = []
        for number, sample in enumerate(self._samples):
            if sample.sizes == usual:
                self.kept.append(number)
                samples.append(sample)
            else:
                self.skip(sample.line, *_difference(sample.source, dict(sample.sizes), dict(usual)))
        lines = np.array([sample.line for sample in samples], np.int64)
        paths = [sample.path for sample in samples]
        table = Table(self._file, self._format, lines, paths, problems=self._problems)
        finite = np.ones(len(samples), bool)
        for key in sorted(samples[0].labels) if samples else ():
            column = table.columns[key] = np.array([sample.labels[key] for sample in samples])
            finite &= (np.abs(column) < 1e30).all(axis=1)
        for bad in np.flatnonzero(~finite):
            message = f"{samples[bad].source} has a number that is not finite. Correct it."
            self.skip(samples[bad].line, "number not finite", message)
        self.kept = list(itertools.compress(self.kept, finite))
        return _typed(table.select(np.flatnonzero(finite)))


def _difference(source: str, own: dict[str, int], usual: dict[str, int]) -> tuple[str, str]:
    if own.get("landmarks") != usual.get("landmarks"):
        has, others = (sizes.get("landmarks", 0) // 2 for sizes in (own, usual))
        message = f"{source} has {has} points, and the other samples have {others}."
        return "wrong number of points", message
    key = min(set(own.items()) ^ set(usual.items()))[0]
    message = (
        f"{source} has {own.get(key, 0)} for {key}, and the other samples have {usual.get(key, 0)}."
    )
    return "wrong number of fields", message


def _typed(table: Table) -> Table:
    columns = table.columns
    if "stated_size" in columns:
        table.stated_sizes = columns.pop("stated_size").clip(-(2**62), 2**62).astype(np.int64)
    if "landmarks" in columns:
        points = columns["landmarks"]
        points = columns["landmarks"] = points.reshape(len(points), points.shape[1] // 2, 2)
        columns["labelled"] = columns.get("labelled", np.ones(points.shape[:2])).astype(bool)
        points[~columns["labelled"]] = 0
    if "attributes" in columns and np.isin(columns["attributes"], (-1, 1)).all():
        columns["attributes"] = np.maximum(columns["attributes"], 0)
    for key in ("attributes", "values"):
        if key in columns:
            table.names[key] = [str(at) for at in range(columns[key].shape[1])]
    return table
