"""Lists whose rows hold paths and at most a class: `images`, `class` and `pairs`."""

import numpy as np

from loader_server.sources.listing import Listing, clean_path, split_path, unquoted
from loader_server.sources.table import SECOND, Problem, Table


def read_images(listing: Listing) -> Table:
    paths = []
    for _, row in listing.rows:
        path, rest = split_path(row, last=True)
        paths.append(clean_path(unquoted(row)) if rest and "." not in path else path)
    lines = np.array([line for line, _ in listing.rows], np.int64)
    return Table(listing.file, "images", lines, paths)


def read_classes(listing: Listing) -> Table:
    lines, paths, classes, problems = [], [], [], []
    for line, row in listing.rows:
        path, name = split_path(row, last=True)
        if not name and " " in path and "." not in path.rpartition(" ")[2]:
            path, _, name = path.rpartition(" ")
        if name:
            lines.append(line)
            paths.append(path)
            classes.append(unquoted(name))
        else:
            message = f"{path} has no class. Write it after the path."
            problems.append(Problem(listing.file, line, "no class", message))
    numbers = np.array(lines, np.int64)
    return Table(listing.file, "class", numbers, paths, classes=classes, problems=problems)


def read_pairs(listing: Listing) -> Table:
    lines, paths, seconds, problems = [], [], [], []
    for line, row in listing.rows:
        path, rest = split_path(row)
        if not rest and len(row.split()) == 2:
            path, rest = map(clean_path, row.split())
        second, more = split_path(rest, last=True) if rest else ("", "")
        if second and not more:
            lines.append(line)
            paths.append(path)
            seconds.append(second)
        else:
            message = f"{path}: write two paths on the line."
            problems.append(Problem(listing.file, line, "wrong number of fields", message))
    numbers = np.array(lines, np.int64)
    return Table(listing.file, "pairs", numbers, paths, files={SECOND: seconds}, problems=problems)
