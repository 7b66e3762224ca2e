"""Choose each sample's renditions, check them, and bring the parts that are needed into memory."""

import mmap
import resource
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import IMAGE, Field
from loader_server.codecs import jpeg
from loader_server.codecs.bands import BANDS
from loader_server.codecs.codec import Blob, Buffer, Decoded, Placement, SourceWindow
from loader_server.codecs.table import CODECS
from loader_server.kernels import canvases, crops
from loader_server.kernels.emit import TARGET
from loader_server.kernels.records import SOURCE
from loader_server.pipeline.results import ResultCache
from loader_server.store.reader import Store, StoredRows

_ADVICE_BYTES = 1 << 17
_ALL = slice(None)
_WHOLE = SourceWindow(0, 0, limits.IMAGE_SIDE, limits.IMAGE_SIDE, 1, 1, 1)
# A kernel that copies a whole source reads neither its stages nor its target.
_NO_WINDOW, _CANVAS = (np.zeros((1, 1, 9)), np.zeros(1, TARGET)), Buffer()
# This has the `unit` of each codec that the kernels read in place, and -1 for the others.
_UNITS = np.full(256, -1)
_UNITS[list(CODECS)] = [-1 if codec.decode else codec.unit for codec in CODECS.values()]
_NOTICES = (
    "These ops often reach past the preloaded crop around the landmarks, so whole images are "
    "decoded, which is slower. A larger --subject-margin makes it fast.",
    "These ops want more pixels than the preloaded crop around the landmarks has, so whole "
    "images are decoded, which is slower. A larger --subject-side makes it fast.",
)
# Where the whole image may itself be altered, a crop serves output that is this much finer than it.
_TOLERANCE = 1.05


class BlobReader:
    """One worker's way to a store's blobs. It `is_cold` while they come from the disk."""

    def __init__(self, store: Store) -> None:
        self.store, self.is_cold, self._blocks_read = store, True, 0
        self.buffers: dict[object, Buffer] = defaultdict(Buffer)
        # Without this, each fault would also read neighbours that nobody asked for.
        store.map.madvise(mmap.MADV_RANDOM)

    def announce(self, blobs: np.ndarray, is_unread: np.ndarray) -> None:
        """Have the system read these blobs ahead. While all is cached, only unread ones need it."""
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self.is_cold, self._blocks_read = blocks > self._blocks_read, blocks
        chosen = is_unread | self.is_cold
        starts, sizes = blobs["offset"][chosen].tolist(), blobs["size"][chosen].tolist()
        for offset, size in zip(starts, sizes, strict=True):
            # Linux cuts one call short at the device's read-ahead size.
            for start in range(offset - offset % mmap.PAGESIZE, offset + size, _ADVICE_BYTES):
                length = min(_ADVICE_BYTES, offset + size - start)
                self.store.map.madvise(mmap.MADV_WILLNEED, start, length)


class Inputs:
    """The blobs that some samples are drawn from, which the system starts to read at once.

    `windows` has the numbers of a `SourceWindow` for each sample. Unless the chain
    `may_approximate`, a store that keeps its originals serves nothing that is lossy or shrunk.
    Inputs that are in use at the same time need different `buffers`. `notices` are for the user.
    """

    def __init__(
        self,
        reader: BlobReader,
        results: ResultCache,
        fields: Sequence[Field],
        may_approximate: bool,
        rows: StoredRows,
        windows: np.ndarray,
        buffers: int = 0,
    ) -> None:
        self.fields, self.rows, self._windows, self._buffers = fields, rows, windows, buffers
        self._reader, self._store, self._may_approximate = reader, reader.store, may_approximate
        store, layout, count = reader.store, reader.store.layout, len(rows.indices)
        # These are copied as plain bytes, since numpy would copy the records field by field.
        dtype, of_image = rows.records["blobs"].dtype, np.empty(count, np.int64)
        stored = np.ascontiguousarray(rows.records["blobs"].view(f"V{dtype.itemsize}"))
        is_strict = store.description.settings.keeps_originals
        misses = crops.choose(
            *(of_image, stored.view(dtype), len(layout.blobs), windows, rows.records["size"]),
            *(_UNITS, is_strict and not may_approximate, 1.0 if is_strict else _TOLERANCE),
        )
        has_crops = store.schema[0].kind == IMAGE and not layout.copies and count
        notices = zip(_NOTICES, misses, strict=True)
        self.notices = [text for text, missed in notices if has_crops and 8 * missed >= count]
        places, samples = np.empty((len(fields), count), np.int64), np.arange(count)
        for place, field in zip(places, fields, strict=True):
            place[:] = layout.blobs[field.name] or (of_image if field.kind == IMAGE else 0)
        self._all = stored[samples, places].view(dtype)
        self._shards = rows.shards[samples, 1 + places]
        self._flags = store.first_blob + rows.indices * layout.blobs_a_row + places
        self.blobs = {field.name: blobs for field, blobs in zip(fields, self._all, strict=True)}
        self._last: dict[str, tuple[int, Decoded]] = {}
        # Such a store has a quick copy only around the landmarks, so decoded files are cached.
        self._results, self._is_kept = results, np.zeros(count, bool)
        if is_strict and has_crops and may_approximate and any(misses) and IMAGE in self.blobs:
            self._is_kept = results.keeps(self.blobs[IMAGE], np.zeros((2, count)))
        reader.announce(self._all, store.verified.take(self._flags) == 0)

    def verify(self, samples: slice = _ALL) -> None:
        """Check each blob that no worker has checked since its shard got its stamp."""
        store, flags, shards = self._store, self._flags[:, samples], self._shards[:, samples]
        stamps = store.stamps.values.take(shards)
        self._last.clear()
        if (is_due := store.verified.take(flags) != stamps).any():
            columns = (self._all[x][:, samples][is_due].tolist() for x in Blob._fields[:3])
            if not all(are_intact := list(map(store.is_intact, *columns))):
                field, sample = np.argwhere(is_due)[are_intact.index(False)]
                name = store.name_of(self.rows.indices[samples][sample])
                shard = store.stamps.file_name(shards[field, sample])
                raise store.damaged(f"the pixels of {name}, in {shard}, fail their checksum")
            store.verified[flags[is_due]] = stamps[is_due]

    def confirm(self, samples: slice = _ALL) -> None:
        """Raise if these samples' blobs have changed since `verify`. Call it after drawing them."""
        if self.fields:
            self._store.look_at(self._shards[:, samples].ravel())
            self.verify(samples)

    def sources(self, field: Field, samples: slice = _ALL) -> np.ndarray:
        """Return images as `resample.draw` reads them. Those that need `decode` have address 0."""
        blobs = self.blobs[field.name][samples]
        sources = np.empty(len(blobs), SOURCE)
        if size := crops.describe(blobs, _UNITS, self._store.memory.ctypes.data, sources):
            room = self._reader.buffers[field.name, self._buffers, "blocks"].get(size + 64)
            sources["room"] = (room.ctypes.data + 63) & -64
        return sources

    def decode(self, field: Field, sample: int) -> Decoded:
        """Decode the sample's window, once for all views. It lasts until the field's next one."""
        if (last := self._last.get(field.name)) and last[0] == sample:
            return last[1]
        blob, window = Blob._make(self.blobs[field.name].item(sample)[:-1]), _WHOLE
        if field.kind == IMAGE:
            *box, step_x, step_y, support = self._windows[sample].tolist()
            how = step_x / field.scale, step_y / field.scale, support
            window = SourceWindow._make([*box, *how, self._may_approximate and field.name == IMAGE])
        data = self._store.memory[blob.offset : blob.offset + blob.size]
        decode, buffer = CODECS[blob.codec].decode, self._reader.buffers[field.name, self._buffers]
        assert decode is not None

        def decode_whole() -> Decoded:
            whole = decode(data, blob, window._replace(bottom=limits.IMAGE_SIDE), buffer)
            self.confirm(slice(sample, sample + 1))
            return whole

        if field.name == IMAGE and self._is_kept[sample]:
            reduction = jpeg.reduction_in(window, blob)
            decoded = self._results.decoded(repr((blob[1:], reduction)).encode(), decode_whole)
        else:
            decoded = decode(data, blob, window, buffer)
        self._last[field.name] = sample, decoded
        return decoded

    def white(self, field: Field, sample: int) -> float:
        """Return the value in a picture's file that is served as 1."""
        is_deep = self.blobs[field.name]["codec"][sample] == BANDS.number
        return self.decode(field, sample).top if is_deep else 255.0

    def decode_bands(self, field: Field, sample: int) -> Decoded:
        """Return all of a sample's planes. Among deep pictures, some may be ordinary ones."""
        blob = Blob._make(self.blobs[field.name].item(sample)[:-1])
        if blob.codec == BANDS.number:
            return self.decode(field, sample)
        source = self.sources(field, slice(sample, sample + 1))
        if not source["address"]:
            source[0] = as_source(self.decode(field, sample))
        room = _CANVAS.get(blob.height * blob.width * 4).reshape(blob.height, blob.width, 4)
        canvases.from_source(source, *_NO_WINDOW, 0, 0, True, room.ctypes.data)
        return Decoded(room[..., :3].transpose(2, 0, 1).copy(), Placement())


def as_source(decoded: Decoded) -> tuple[float, ...]:
    """Return a record of `SOURCE`."""
    pixels = decoded.pixels
    return pixels.ctypes.data, *pixels.shape[1::-1], pixels.strides[0], 0, 0, *decoded.placement
