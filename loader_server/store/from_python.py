"""Build a store from samples in Python, which are first spooled to a file."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server import machine
from loader_server.fields.mirror import SCHEMES
from loader_server.fields.table import BARRED_TO_EXTRAS, EXTRA_ROLES
from loader_server.problems import as_utf8
from loader_server.sources import opening
from loader_server.sources.files import Files, find_spooled
from loader_server.sources.mapping import deciding
from loader_server.sources.mapping.column_map import Flags
from loader_server.sources.reading import python_samples
from loader_server.sources.reading.python_samples import Rules
from loader_server.sources.reading.rows import Rows
from loader_server.sources.spec import check_blank, parse_assumptions
from loader_server.storage import snapshot
from loader_server.storage.watch import Watch
from loader_server.store import folder as folders
from loader_server.store import pool
from loader_server.store.build import build
from loader_server.store.options import Options


class Indexed(Protocol):
    """A map-style torch `Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


def build_store(
    samples: Iterable[object] | Indexed,
    path: str | os.PathLike[str],
    *,
    encoding: Literal["auto", "raw", "blocks", "jpeg", "original"] = "auto",
    quality: int = 90,
    max_side: int | None = None,
    subject_side: int | None = None,
    subject_margin: float = 2.5,
    kinds: Mapping[str, str] | None = None,
    mask_values: str = "auto",
    landmark_scheme: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | Iterable[object] | None = None,
    attribute_names: Sequence[object] | None = None,
    value_names: Sequence[object] | None = None,
    blank: str | float | None = None,
    assume: Sequence[str] = (),
    strict: bool = False,
    workers: int | None = None,
    **unknown: object,
) -> Path:
    """Build a store from any iterable or torch `Dataset`, and return its folder.

    Args:
        samples: `(image, label)` pairs, torchvision's `(image, target)` pairs for detection, or
            dicts by batch key. An image is a path, a file's bytes, an array, a tensor or a PIL
            image. Any other key is a field under that name: a string, a number, or an array of one
            shape and type. A pair's float target becomes the field `target`. Samples that change
            from one read to the next, as with a random transform, are refused.
        path: The store's folder: a new one, an empty one, or a store to replace.
        encoding: How pixels are kept. The default keeps each original, beside quick copies.
        quality: Of `encoding="jpeg"`.
        max_side: Shrink images to this long side, or with 0 keep them. By default they are kept,
            unless `encoding` is raw, blocks or jpeg and they have nothing but classes or
            attributes. Those are shrunk to 512.
        subject_side: The largest side of the preloaded crop around landmarks, or 0 for none.
        subject_margin: That crop's side, in boxes around the landmarks.
        kinds: For each further key that holds pixels, "extra_image", "extra_mask" or "raster".
        mask_values: What `mask` holds, as for `--mask-values`.
        landmark_scheme: Which points swap in a mirror: a table's name, a file of pairs, or "none".
        classes: The class names in their order, or a file or folder that has them. Pairs whose
            target is a `str` need them.
        attribute_names: A name for each of `attributes`.
        value_names: A name for each of `values`.
        blank: What a NaN in `values` or `attributes` gives, as for `--blank`.
        assume: Words such as "bits=12", as for `--assume`.
        strict: Stop at the first bad sample, where it would be skipped.
        workers: Processes that encode. By default, one for each usable core.
    """
    if unknown:
        known = ", ".join(build_store.__kwdefaults__ or ())
        raise LoaderError(f"build_store has no option {printable(min(unknown))}. It has {known}.")
    if scheme_of(os.fspath(path)):
        raise LoaderError(
            f"build_store writes into a folder, and {printable(path)} is a URL. Build the store "
            "here, and copy its shards and then its manifest.json there."
        )
    folder, scheme = Path(path).resolve(), landmark_scheme and os.fspath(landmark_scheme)
    if scheme and scheme not in (*SCHEMES, "none"):
        scheme = os.path.abspath(scheme)
    options = Options(
        encoding, quality, max_side, subject_side, subject_margin, mask_values, scheme or None
    )
    check_blank(blank := None if blank is None else str(blank))
    assumed = parse_assumptions([assume] if isinstance(assume, str) else assume)
    _check_kinds({} if kinds is None else kinds)
    if folders.is_read_only(folder):
        raise LoaderError(f"{printable(folder)} is read-only. Give a path that you can write to.")
    # The spool has no name, so no kill leaves it behind.
    with snapshot.taken(), folders.locked(folder), tempfile.TemporaryFile(dir=folder) as file:
        watch = Watch()
        if isinstance(classes, str | os.PathLike):
            names = opening.class_names(os.path.abspath(classes), watch)
        else:
            names = tuple(as_utf8(str(name)) for name in (() if classes is None else classes))
        rules = Rules(classes is not None, mask_values, kinds or {}, assumed.get("bands", ""))
        rows = python_samples.read(samples, file, rules)
        # A Hugging Face `Dataset` has names for the numbers of its `label`.
        features = getattr(samples, "features", None)
        stated = getattr(features.get("label"), "names", ()) if isinstance(features, dict) else ()
        rows = _with_names(rows, stated or names, attributes=attribute_names, values=value_names)
        flags = Flags(assumed=assumed, blank=blank, classes=names)
        with pool.local_builder(workers or machine.usable_cores()) as builder:
            column_map, mapped = deciding.map_first([rows], flags, is_whole=True)
            find_spooled(mapped)
            files = Files({}, f"/proc/{os.getpid()}/fd/{file.fileno()}".encode())
            source = opening.Source(column_map, mapped, rows, watch, files=files)
            source = opening.with_fields(source, mask_values, options.landmark_scheme)
            build(source, options, folder, builder, bool(strict))[0].close()
    return folder


def _check_kinds(kinds: object) -> None:
    if not isinstance(kinds, Mapping) or not all(role in [*EXTRA_ROLES] for role in kinds.values()):
        raise LoaderError(
            f"kinds must give each key one of {', '.join(EXTRA_ROLES)}, as in "
            "kinds={'right': 'extra_image'}."
        )
    for key in kinds:
        is_name = isinstance(key, str) and key and as_utf8(key) == key
        if not is_name or key in (*BARRED_TO_EXTRAS, "split", "path"):
            raise LoaderError(
                f"kinds names {printable(repr(key))}, which is no valid name, or has another use "
                "in a batch. Rename it."
            )


def _with_names(rows: Rows, classes: Sequence[str], **given: Sequence[object] | None) -> Rows:
    hints = dict(rows.hints)
    # A class that is given as a number keeps it, even if the names are digits too.
    if "label" in hints and rows.table["label"].type == "int64":
        hints["label"] = replace(hints["label"], classes=dict(enumerate(classes)))
    for key, names in given.items():
        if names is not None:
            if len(names) != len(rows.hint(key).names):
                raise LoaderError(f"{key[:-1]}_names must name each of the samples' {key}.")
            hints[key] = replace(hints[key], names=tuple(as_utf8(str(name)) for name in names))
    return dataclasses.replace(rows, hints=hints)
