"""Find the files that samples name, and turn their references into bytes in any process."""

import os
import shlex
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_client.protocol.urls import scheme_of
from loader_server.codecs.codec import BadImage
from loader_server.problems import Fault, encoded_path
from loader_server.sources.samples import Samples, object_array
from loader_server.sources.spec import assume_flag
from loader_server.storage import objects, secrets, tree, walk
from loader_server.storage.roots import ELSEWHERE, Root
from loader_server.storage.watch import COVERED, Watch, stamp

# This starts a reference to pixels from Python. Their offset, size and checksum follow.
SPOOLED = b"spool:"
_PROBE = 50


class Files(msgspec.Struct, frozen=True):
    """Reads files by their references: a key of `carried`, a part of `spool`, a path or a URL.

    `carried` has the files that a shard holds, or those that were read for a worker which cannot
    simply open them. A file that could not be read has its fault there.
    """

    carried: dict[bytes, bytes | Fault] = {}
    spool: bytes = b""

    def read(self, reference: bytes) -> bytes:
        """Return the file's bytes, or raise BadImage if the file is missing or unreadable."""
        if isinstance(content := self.fetch(reference), bytes):
            return content
        raise BadImage(*content)

    def fetch(self, reference: bytes) -> bytes | Fault:
        if reference in self.carried:
            return self.carried[reference]
        if reference.startswith(SPOOLED):
            offset, size, _ = map(int, reference.removeprefix(SPOOLED).split())
            with open(self.spool, "rb") as file:
                return os.pread(file.fileno(), size, offset)
        if (path := os.fsdecode(reference)) == ELSEWHERE:
            return "another host", "is on another host than --root. Download it."
        try:
            return tree.read(path)
        except tree.FileTooLarge:
            return "too large", "is past the limit of 2 GiB for a file. Shrink it."
        except (FileNotFoundError, ValueError):
            return "missing file", "does not exist. Correct the path."
        except OSError as error:
            if shortage := shortages.stated_by(error):
                raise shortage from None
            return "unreadable file", f"cannot be read: {error.strerror}."

    def version(self, reference: bytes) -> int:
        """Return a number that changes with the file, or `COVERED` if it is inside another."""
        if not reference or reference in self.carried or reference.startswith(SPOOLED):
            return COVERED
        return stamp(os.fsdecode(reference))

    def far(self, references: Iterable[bytes]) -> list[bytes]:
        """Return the references that are no plain files here, so a worker needs their bytes."""
        return [x for x in references if x in self.carried or not tree.is_here(os.fsdecode(x))]


class FilesNotFound(LoaderError):
    """None of a list's files is under the root."""


def resolve(
    names: list[str], roots: Sequence[Root], where: str, ending: str
) -> tuple[list[bytes], dict[int, Fault], list[str]]:
    """Return the files that a column names, the faults of its rows, and remarks for the report.

    The first root that has some of the files counts. An empty name stands for no file. A name that
    lacks its ending gets it, in place, and `ending` is the one that `--assume` prefers.
    """
    present, faults = names if all(names) else list(filter(None, names)), {}
    probe = present[:: len(present) // _PROBE + 1]
    root = next((root for root in roots if not roots[1:] or root.count(probe)), roots[0])
    found, drop = root.best_drop(probe)
    further = () if found or scheme_of(root.folder) else present
    if present and not found and not any(tree.is_file(root.file_of(path)) for path in further):
        if not any(map(root.with_endings, probe)):
            fault = f"{where}: none of the {len(present)} images was found."
            raise FilesNotFound(f"{fault} {_advice_on_root(root, probe)}")
        for row, name in enumerate(names):
            fits = root.with_endings(name) if name else []
            fits = [file for file in fits if file.lower().endswith(ending.lower())] or fits
            if len(fits) == 1 and (ending or name.lower() in fits[0].lower() or fits[0] in name):
                names[row] = fits[0]
            elif fits:
                flag = assume_flag("ending", os.path.splitext(fits[0])[1])
                message = f"it could be {' or '.join(fits)}. Pass {flag}."
                if len(fits) == 1:
                    raise LoaderError(f"{where}: {printable(f'{name} is missing, and {message}')}")
                faults[row] = "several files of that name", message
    files = [encoded_path(root.file_of(name, drop)) if name else b"" for name in names]
    if not drop:
        return files, faults, []
    seen: dict[bytes, str] = {}
    for name, file in zip(names, files, strict=True):
        if seen.setdefault(file, name) != name:
            raise LoaderError(
                f"{where}: {printable(name)} and {printable(seen[file])} would both be read as "
                f"{printable(os.fsdecode(file))}. Pass the --root that holds both folders."
            )
    first = printable(root.file_of(present[0], drop))
    return files, faults, [f"{printable(present[0])} is read as {first}, and so on."]


def _advice_on_root(root: Root, probe: list[str]) -> str:
    if root.lacks_host_of(probe[0]):
        host = printable(shlex.quote(secrets.origin_of(secrets.name_of(probe[0]))))
        return f"They are on another host. To fetch them, pass --root {host}"
    if scheme_of(root.folder):
        objects.look(root.file_of(probe[0]))  # It raises if the file is denied, and not missing.
    # `train` and `test` often have files of the same names, so each good folder is offered.
    some = probe[:: len(probe) // 5 + 1]
    folders = dict.fromkeys(walk.nearby(root.folder))
    near = [x for x in folders if 2 * Root(x, Watch()).count(some) > len(some)]
    flags = " or ".join(f"--root {printable(shlex.quote(folder))}" for folder in near[:4])
    usual = "Pass --root DIR, the folder where the paths start, or --column NAME=image."
    advice = f"They are there with {flags}" if flags else usual
    return f"Tried {printable(root.file_of(probe[0]))}. {advice}"


def find_held(samples: Samples, folder: str, watch: Watch) -> Files:
    """Give the samples of a shard their references. A file that is only named is watched."""
    root, files = Root(folder, watch), Files({})
    for role, listed in samples.paths.items():
        references = samples.references[role] = np.full(len(samples), b"", object)
        contents = samples.contents.pop(role, np.full(len(samples), None))
        for row in np.flatnonzero(samples.is_usable).tolist():
            if contents[row] is not None:
                references[row] = b"\0%s %d" % (role.encode(), row)
                files.carried[references[row]] = contents[row]
            elif root.lacks_host_of(path := listed[row]):
                raise LoaderError(f"{printable(path)} is in no shard. Pass its host as --root.")
            elif path:
                watch.add(file := root.file_of(path))
                references[row] = encoded_path(file)
    return files


def find_spooled(samples: Samples) -> None:
    """Give samples from Python their references, which their cells hold already."""
    for role, listed in samples.paths.items():
        samples.references[role] = object_array(map(os.fsencode, listed))
        for row in np.flatnonzero([x.startswith(SPOOLED) for x in samples.references[role]]):
            name = samples.names[row]
            listed[row] = name if role == IMAGE else f"the {role} of {name}"
