"""Copy a version of a store to another machine, in pieces that the caller carries."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from loader_server.store import folder as folders
from loader_server.store import manifest as manifests
from loader_server.store import staging
from loader_server.store.reader import Store

_PIECE_BYTES = 32 << 20


class Piece(NamedTuple):
    """Of the file with this number in `Store.files`."""

    file: int
    offset: int
    data: bytes


def pieces(store: Store) -> Iterator[Piece]:
    for number, file in enumerate(store.files()):
        with file.open("rb") as opened:
            for offset in range(0, os.fstat(opened.fileno()).st_size, _PIECE_BYTES):
                yield Piece(number, offset, os.pread(opened.fileno(), _PIECE_BYTES, offset))


class Copy:
    """Holds the folder's lock until it is finished."""

    def __init__(self, folder: Path, manifest: bytes) -> None:
        self._folder, self._manifest = folder, manifest
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(folders.locked(folder, lambda: None))
        self._stage = self._stack.enter_context(contextlib.closing(staging.BuildStage(folder)))
        self._drafts: dict[int, Path] = {}

    def is_needed(self) -> bool:
        if (store := folders.previous(self._folder)) is not None:
            store.close()
        return store is None

    def write(self, piece: Piece) -> None:
        self._stage.renew()
        draft = self._drafts.setdefault(piece.file, self._stage.draft())
        with draft.open("r+b" if piece.offset else "wb") as file:
            file.seek(piece.offset)
            file.write(piece.data)

    def commit(self) -> None:
        listing = manifests.decode(self._manifest, self._folder)
        for number, shard in enumerate(listing.shards):
            if not staging.accept(self._drafts[number], shard):
                raise manifests.Damaged("that is copied", f"{shard.file_name} fails its checksum")
        self._stage.commit_encoded(self._manifest).close()

    def close(self) -> None:
        self._stack.close()
