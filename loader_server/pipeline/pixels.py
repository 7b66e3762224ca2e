"""Choose each sample's renditions, check them, and bring the parts that are needed into memory."""

import mmap
import resource
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import IMAGE, Field
from loader_server.codecs.bands import BANDS
from loader_server.codecs.codec import Blob, Buffer, Decoded, Placement, SourceWindow
from loader_server.codecs.table import CODECS
from loader_server.kernels import canvases, crops
from loader_server.kernels.emit import TARGET
from loader_server.kernels.records import SOURCE
from loader_server.store.reader import Store, StoredRows

_ADVICE_BYTES = 1 << 17
_ALL = slice(None)
_WHOLE = SourceWindow(0, 0, limits.IMAGE_SIDE, limits.IMAGE_SIDE, 1, 1, 1)
# A kernel that copies a whole source reads neither its stages nor its target.
_NO_WINDOW, _CANVAS = (np.zeros((1, 1, 9)), np.zeros(1, TARGET)), Buffer()
# The `unit` of each codec that the kernels read in place, and -1 for the others.
_UNITS = np.full(256, -1)
_UNITS[list(CODECS)] = [-1 if codec.decode else codec.unit for codec in CODECS.values()]

PAST_CROP = (
    "These ops often reach past the preloaded crop around the landmarks, so whole images are "
    "decoded, which is slower. A larger --subject-margin makes it fast."
)
FINER_THAN_CROP = (
    "These ops want more pixels than the preloaded crop around the landmarks has, so whole "
    "images are decoded, which is slower. A larger --subject-side makes it fast."
)
_NOTICES = PAST_CROP, FINER_THAN_CROP
# Where the whole image may itself be altered, a crop serves output that is this much finer than it.
_TOLERANCE = 1.05


class Inputs(NamedTuple):
    """What some samples are drawn from.

    Attributes:
        windows: For each sample, the numbers of a `SourceWindow`.
        blobs: For each wanted pixel field, a blob for each sample.
        flags: The same blobs' places in the store's `verified`.
        shards: The numbers of their shards.
        notices: What the user should hear about the choice.
        may_approximate: A JPEG file of the image may be decoded at a smaller scale.
    """

    rows: StoredRows
    windows: np.ndarray
    blobs: dict[str, np.ndarray]
    flags: dict[str, np.ndarray]
    shards: dict[str, np.ndarray]
    notices: list[str]
    may_approximate: bool


class Pixels:
    """One worker's way to a store's blobs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._address = store.memory.ctypes.data
        self._buffers: dict[object, Buffer] = defaultdict(Buffer)
        self._blocks_read = 0
        self.is_cold = True
        # Without this, each fault would also read neighbours that nobody asked for.
        store.map.madvise(mmap.MADV_RANDOM)

    def choose(
        self, rows: StoredRows, windows: np.ndarray, fields: Sequence[Field], may_approximate: bool
    ) -> Inputs:
        """Choose each sample's blobs, and have the kernel start to read them.

        `may_approximate` says that the chain resamples at a random scale or angle. Otherwise a
        store that keeps its originals serves nothing that is lossy or shrunk.
        """
        layout, stored = self.store.layout, _contiguous(rows.records["blobs"])
        is_strict = self.store.description.settings.keeps_originals
        of_image = np.empty(len(stored), np.int64)
        counts = crops.choose(
            *(of_image, stored, len(layout.blobs), windows, rows.records["size"], _UNITS),
            *(is_strict and not may_approximate, 1.0 if is_strict else _TOLERANCE),
        )
        notices = [
            text
            for text, count in zip(_NOTICES, counts, strict=True)
            if self.store.schema[0].kind == IMAGE
            and not layout.copies
            and 8 * count >= len(stored) > 0
        ]
        inputs = Inputs(rows, windows, {}, {}, {}, notices, may_approximate)
        samples = np.arange(len(stored))
        firsts = self.store.first_blob + rows.indices * layout.blobs_a_row
        for field in fields:
            places = layout.blobs[field.name] or (of_image if field.kind == IMAGE else 0)
            inputs.blobs[field.name] = stored[samples, places]
            inputs.flags[field.name] = firsts + places
            inputs.shards[field.name] = rows.shards[samples, 1 + places]
        self._announce(inputs)
        return inputs

    def _announce(self, inputs: Inputs) -> None:
        """Have the kernel read these blobs ahead, and no others, unless all is cached anyway."""
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self.is_cold, self._blocks_read = blocks > self._blocks_read, blocks
        for name, blobs in inputs.blobs.items():
            if not self.is_cold:
                blobs = blobs[self.store.verified[inputs.flags[name]] == 0]
            for offset, size, *_ in blobs.tolist():
                # The kernel cuts one call short at the device's read-ahead size.
                for start in range(offset - offset % mmap.PAGESIZE, offset + size, _ADVICE_BYTES):
                    length = min(_ADVICE_BYTES, offset + size - start)
                    self.store.map.madvise(mmap.MADV_WILLNEED, start, length)

    def verify(self, inputs: Inputs, part: slice = _ALL) -> None:
        """Check each blob that no worker has checked since its shard got its stamp."""
        store = self.store
        for name, blobs in inputs.blobs.items():
            flags, shards = inputs.flags[name][part], inputs.shards[name][part]
            stamps = store.stamps.values.take(shards)
            for at in (store.verified.take(flags) != stamps).nonzero()[0].tolist():
                if not store.is_intact(*blobs[part][at].item()[:3]):
                    sample = store.name_of(inputs.rows.indices[part][at])
                    shard = store.stamps.file_name(shards[at])
                    raise store.damaged(f"the pixels of {sample}, in {shard}, fail their checksum")
                store.verified[flags[at]] = stamps[at]

    def confirm(self, inputs: Inputs, part: slice = _ALL) -> None:
        """Raise if these samples' blobs have changed since `verify`. Call it after drawing them."""
        for shards in inputs.shards.values():
            self.store.look_at(shards[part])
        self.verify(inputs, part)

    def sources(self, blobs: np.ndarray, field: Field, use: int = 0) -> np.ndarray:
        """Images as `resample.draw` reads them. Those that need `decode` have the address 0."""
        sources = np.empty(len(blobs), SOURCE)
        if size := crops.describe(blobs, _UNITS, self._address, sources):
            room = self._buffers[field.name, use, "blocks"].get(size + 64)
            sources["room"] = (room.ctypes.data + 63) & -64
        return sources

    def decode(self, inputs: Inputs, field: Field, sample: int, use: int = 0) -> Decoded:
        """As far as it is needed. It lasts until the next one of this field for the same `use`."""
        blob = Blob._make(inputs.blobs[field.name].item(sample)[:-1])
        left, top, right, bottom, step_x, step_y, support = inputs.windows[sample].tolist()
        steps = step_x / field.scale, step_y / field.scale
        may_approximate = inputs.may_approximate and not self.store.layout.blobs[field.name]
        window = SourceWindow(left, top, right, bottom, *steps, support, may_approximate)
        data = self.store.memory[blob.offset : blob.offset + blob.size]
        decode = CODECS[blob.codec].decode
        assert decode is not None
        return decode(data, blob, window, self._buffers[field.name, use])

    def top_of(self, inputs: Inputs, field: Field, sample: int) -> float:
        """Return the number in a picture's file that stands for 1."""
        is_deep = inputs.blobs[field.name]["codec"][sample] == BANDS.number
        return self.decode_bands(inputs, field, sample).top if is_deep else 255.0

    def decode_bands(self, inputs: Inputs, field: Field, sample: int, use: int = 0) -> Decoded:
        """Return all of a sample's planes. Among deep pictures, some may be ordinary ones."""
        blobs = inputs.blobs[field.name][sample : sample + 1]
        blob, source = Blob._make(blobs.item()[:-1]), self.sources(blobs, field, use)
        if decode := CODECS[blob.codec].decode:
            data = self.store.memory[blob.offset : blob.offset + blob.size]
            decoded = decode(data, blob, _WHOLE, self._buffers[field.name, use])
            if blob.codec == BANDS.number:
                return decoded
            source[0] = as_source(decoded)
        room = _CANVAS.get(blob.height * blob.width * 4).reshape(blob.height, blob.width, 4)
        canvases.from_source(source, *_NO_WINDOW, 0, 0, True, room.ctypes.data)
        return Decoded(room[..., :3].transpose(2, 0, 1).copy(), Placement())


def _contiguous(blobs: np.ndarray) -> np.ndarray:
    """Copy the records as plain bytes, since numpy would copy them field by field."""
    return np.ascontiguousarray(blobs.view(f"V{blobs.itemsize}")).view(blobs.dtype)


def as_source(decoded: Decoded) -> tuple[float, ...]:
    """A record of `SOURCE`."""
    pixels = decoded.pixels
    return pixels.ctypes.data, *pixels.shape[1::-1], pixels.strides[0], 0, 0, *decoded.placement
