"""Choose each sample's rendition, check it, and bring the part that is needed into memory."""

import mmap
import resource
import zlib

import numpy as np
import simplejpeg

from loader_server.codecs import images
from loader_server.kernels import resample, rows, tiles
from loader_server.store import layout
from loader_server.store.reader import Store

_ADVICE_BYTES = 1 << 17
# Output a little finer than the rendition is not worth decoding the whole image for.
_TOLERANCE = 1.05
_PLACE = ("scale_x", "scale_y", "shift_x", "shift_y")

PAST_CROP = (
    "These ops often reach past the preloaded crop around the landmarks, so whole images are "
    "decoded, which is slower. A larger --subject-margin makes it fast."
)
FINER_THAN_CROP = (
    "These ops want more pixels than the preloaded crop around the landmarks has, so whole "
    "images are decoded, which is slower. A larger --subject-side makes it fast."
)
FINER_THAN_STORE = (
    "These ops enlarge images that the store has shrunk, so the output is blurrier than the "
    "originals would give. A larger --max-side, or 0, keeps the detail."
)


class Buffer:
    """Scratch memory that only grows, with the slack that kernels need after it."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def get(self, size: int) -> np.ndarray:
        if len(self._bytes) < size + rows.SLACK:
            self._bytes = np.empty(size + size // 4 + rows.SLACK, np.uint8)
        return self._bytes[:size]


class Pixels:
    """One worker's way to a store's blobs. `verified` is shared, with a flag for each blob."""

    def __init__(self, store: Store, verified: np.ndarray) -> None:
        self.store, self._verified = store, verified
        self._address = store.bytes.ctypes.data
        self._joined, self._decoded = Buffer(), {"image": Buffer(), "target_image": Buffer()}
        self._blocks_read = 0
        self.is_cold = True
        # Without this, each fault would also read neighbours that nobody asked for.
        store.map.madvise(mmap.MADV_RANDOM)

    def choose(self, samples: np.ndarray, needs: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """The blob to draw each image from, and what its user should hear about the choice."""
        whole = self.store.blobs.take(samples["whole"])
        numbers, notices = samples["whole"], []
        detail = np.maximum(1 / needs[:, 4:], 1e-9).T / _TOLERANCE
        has_crop = samples["crop"] >= 0
        blurry = (whole["scale_x"] < np.minimum(detail[0], 0.99)) & (
            whole["width"] < samples["width"]
        )
        if has_crop.any():
            crop = self.store.blobs.take(samples["crop"])
            covers, enough = has_crop, has_crop
            for axis, name, side in ((0, "x", "width"), (1, "y", "height")):
                scale, shift = crop[f"scale_{name}"], crop[f"shift_{name}"]
                low, high = needs[:, axis] * scale + shift, needs[:, 2 + axis] * scale + shift
                covers = covers & (low > -0.01) & (high < crop[side] + 0.01)
                enough = enough & (
                    scale >= np.minimum(detail[axis], whole[f"scale_{name}"] / _TOLERANCE)
                )
            chosen = covers & enough
            numbers, blurry = np.where(chosen, samples["crop"], numbers), blurry & ~chosen
            notices += [PAST_CROP] * _often(has_crop & ~covers) + [FINER_THAN_CROP] * _often(
                covers & ~enough
            )
        return numbers, notices + [FINER_THAN_STORE] * _often(blurry)

    def announce(self, numbers: np.ndarray) -> None:
        """Have the kernel read these blobs ahead, and no others, unless all is cached anyway."""
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self.is_cold, self._blocks_read = blocks > self._blocks_read, blocks
        if not self.is_cold:
            numbers = numbers[self._verified[numbers] == 0]
        for offset, size, *_ in self.store.blobs.take(numbers).tolist():
            # The kernel cuts one call short at the device's read-ahead size.
            for start in range(offset - offset % mmap.PAGESIZE, offset + size, _ADVICE_BYTES):
                self.store.map.madvise(
                    mmap.MADV_WILLNEED, start, min(_ADVICE_BYTES, offset + size - start)
                )

    def verify(self, numbers: np.ndarray, indices: np.ndarray) -> None:
        """Check each blob the first time that any worker reads it."""
        for at in np.flatnonzero(self._verified[numbers] == 0).tolist():
            if not self.store.is_intact(numbers[at]):
                name = self.store.name_of(indices[at % len(indices)])
                raise self.store.damaged(f"the pixels of {name} fail their checksum")
            self._verified[numbers[at]] = 1

    def sources(self, numbers: np.ndarray) -> np.ndarray:
        """The blobs as `resample.draw` reads them. Those that need `load` have the address 0."""
        blobs = self.store.blobs.take(numbers)
        sources = np.empty(len(numbers), resample.SOURCE)
        sources["address"] = (blobs["offset"] + self._address) * (blobs["kind"] == layout.RAW)
        for name in ("width", "height", *_PLACE):
            sources[name] = blobs[name]
        return sources

    def load(self, key: str, number: int, need: list[float]) -> tuple[float, ...]:
        """Decode a blob as far as it is needed. The result lasts until this key's next load."""
        offset, size, _, kind, orientation, width, height, *place = self.store.blobs[number].item()
        data, buffer = self.store.bytes[offset : offset + size], self._decoded[key]
        scale_x, scale_y, shift_x, shift_y = place
        if kind == layout.TILED:
            margin_x, margin_y = 1.5 * need[4] * scale_x + 1, 1.5 * need[5] * scale_y + 1
            joined = self._joined.get(size)
            length, left, top = tiles.join_tiles(
                data,
                joined,
                min(max(int(need[0] * scale_x + shift_x - margin_x), 0), width - 1),
                min(max(int(need[1] * scale_y + shift_y - margin_y), 0), height - 1),
                max(int(need[2] * scale_x + shift_x + margin_x) + 1, 1),
                max(int(need[3] * scale_y + shift_y + margin_y) + 1, 1),
            )
            room = buffer.get((width + 64) * (height + 16) * 3)
            pixels = simplejpeg.decode_jpeg(joined[:length], fastupsample=True, buffer=room)
            return (
                room.ctypes.data,
                *pixels.shape[1::-1],
                scale_x,
                scale_y,
                shift_x - left,
                shift_y - top,
            )
        room = buffer.get(width * height * 3)
        if kind == layout.JPEG_FILE:
            reduction = images.reduction_for(min(need[4:]))
            pixels, scale_x, shift_x, shift_y = images.decode_jpeg(
                data, (width, height), orientation, reduction, room
            )
            scale_y = scale_x
        else:
            pixels = images.decode(data.tobytes())
        if pixels.ctypes.data != room.ctypes.data:
            room[: pixels.size] = pixels.reshape(-1)
        return room.ctypes.data, *pixels.shape[1::-1], scale_x, scale_y, shift_x, shift_y

    def mask(self, number: int) -> np.ndarray:
        offset, size, _, kind, _, width, height, *_ = self.store.blobs[number].item()
        data = self.store.bytes[offset : offset + size].data
        if kind in (layout.PACKED_MASK_8, layout.PACKED_MASK_32):
            data = memoryview(zlib.decompress(data))
        wide = kind in (layout.MASK_32, layout.PACKED_MASK_32)
        return np.frombuffer(data, np.int32 if wide else np.uint8).reshape(height, width)


def _often(flags: np.ndarray) -> bool:
    return 8 * int(np.count_nonzero(flags)) >= len(flags)
