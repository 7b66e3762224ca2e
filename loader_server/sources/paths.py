"""Find the files that a list names."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server.problems import Fault, encoded_path
from loader_server.sources.assumptions import assume_flag
from loader_server.storage import objects, secrets, tree, walk
from loader_server.storage.roots import Root
from loader_server.storage.secrets import origin_of
from loader_server.storage.watch import Watch

_PROBE = 50


class FilesNotFound(LoaderError):
    """None of a list's files is under the root."""


@dataclass(frozen=True)
class Resolved:
    """A column's paths with any ending that was added, and where their files are, by row."""

    names: list[str]
    files: list[bytes]
    faults: dict[int, Fault]
    remarks: list[str]


def resolve(
    listed: Sequence[str],
    folders: Sequence[str],
    where: str,
    assumed: Mapping[str, str],
    watch: Watch,
) -> Resolved:
    """Find a column's files in the first of the folders that has some. "" names no file."""
    names, faults, remarks = list(listed), {}, []
    present = names if all(names) else list(filter(None, names))
    probe = present[:: len(present) // _PROBE + 1]
    root, *others = (Root(folder, watch) for folder in folders)
    if others:
        root = next((other for other in (root, *others) if other.count(probe)), root)
    found, drop = root.best_drop(probe)
    further = () if found or scheme_of(root.folder) else present
    if present and not found and not any(tree.is_file(root.file_of(path)) for path in further):
        if not any(map(root.with_endings, probe)):
            fault = f"{where}: none of the {len(present)} images was found."
            raise FilesNotFound(f"{fault} {_advice_on_root(root, probe)}")
        faults = _mend_endings(names, root, where, assumed.get("ending", ""))
    files = [encoded_path(root.file_of(name, drop)) if name else b"" for name in names]
    if drop:
        _check_distinct(names, files, where)
        first = printable(root.file_of(present[0], drop))
        remarks.append(f"{printable(present[0])} is read as {first}, and so on.")
    return Resolved(names, files, faults, remarks)


def _mend_endings(names: list[str], root: Root, where: str, wanted: str) -> dict[int, Fault]:
    """Give the names their files' endings, in place. Return the faults of those that fit two."""
    faults = {}
    for row, name in enumerate(names):
        files = root.with_endings(name) if name else []
        if not (files := [x for x in files if x.lower().endswith(wanted.lower())] or files):
            continue
        found = files[0]
        if len(files) == 1 and (wanted or name.lower() in found.lower() or found in name):
            names[row] = found
            continue
        flag = assume_flag("ending", os.path.splitext(found)[1])
        message = f"it could be {' or '.join(files)}. Pass {flag}."
        if len(files) == 1:
            raise LoaderError(f"{where}: {printable(name)} is missing, and {printable(message)}")
        faults[row] = "several files of that name", message
    return faults


def _check_distinct(names: list[str], files: list[bytes], where: str) -> None:
    """Refuse paths that name the same file once they have lost their leading folders."""
    seen: dict[bytes, str] = {}
    for name, file in zip(names, files, strict=True):
        if seen.setdefault(file, name) != name:
            raise LoaderError(
                f"{where}: {printable(name)} and {printable(seen[file])} would both be read as "
                f"{printable(os.fsdecode(file))}. Pass the --root that holds both folders."
            )


def _advice_on_root(root: Root, probe: list[str]) -> str:
    if root.lacks_host_of(probe[0]):
        host = printable(shlex.quote(origin_of(secrets.name_of(probe[0]))))
        return f"They are on another host. To fetch them, pass --root {host}"
    if scheme_of(root.folder):
        objects.look(root.file_of(probe[0]))  # It raises if the file is denied, and not missing.
    some = probe[:: len(probe) // 5 + 1]
    roots = [Root(folder, Watch()) for folder in walk.nearby(root.folder)]
    held = {each.folder: {path for path in some if each.count([path])} for each in roots}
    counts = {folder: len(paths) for folder, paths in held.items()}
    if len(set().union(*held.values())) > max(counts.values(), default=0):
        first, second, *_ = map(printable, filter(held.get, held))
        return f"They lie in several folders, such as {first} and {second}. Add those to the paths."
    # `train` and `test` often have files of the same names, so each good folder is offered.
    folders = [folder for folder, count in counts.items() if 2 * count > max(counts.values())]
    flags = " or ".join(f"--root {printable(shlex.quote(folder))}" for folder in folders[:4])
    usual = "Pass --root DIR, the folder where the paths start, or --column NAME=image."
    advice = f"They are there with {flags}" if flags else usual
    return f"Tried {printable(root.file_of(probe[0]))}. {advice}"


def clean_path(path: str) -> str:
    return path.strip().replace("\\", "/")
