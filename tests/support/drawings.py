"""Print a digest for each of many drawings, from sources that end before a forbidden page."""

import ctypes
import mmap

import numpy as np
import xxhash

from loader_server.codecs import blocks
from loader_server.kernels import canvases, colour, emit, resample, stages
from loader_server.kernels.records import SLACK, SOURCE
from loader_server.pipeline.filters import FILTERS

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded(size, spare):
    """`size` bytes and `spare` more, between two pages that end the process if they are touched."""
    pages = -(-int(size + spare) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + pages):
        assert _protect(memory.ctypes.data + start, mmap.PAGESIZE, 0) == 0
    return memory[: -mmap.PAGESIZE - spare][-size:]


def source_of(pixels, as_blocks):
    """Its record, and the arrays that the record names."""
    (height, width, _), codec = pixels.shape, blocks.codec_for(pixels)
    content = codec.encode(pixels, 0) if as_blocks else pixels.ravel()
    kept, room = guarded(len(content), SLACK), guarded(3 * (width + 32) * (height + 8), SLACK)
    kept[:] = content
    stride, unit = (-(-width // 32) * codec.unit, codec.unit) if as_blocks else (3 * width, 0)
    record = kept.ctypes.data, width, height, stride, unit, room.ctypes.data, 1, 1, 0, 0
    return np.array([record], SOURCE), (kept, room)


def stages_for(rng, width, height, across, down):
    # The output's corners go to points in and around the image.
    x, y, right, bottom = rng.choice([0, 1, *rng.uniform(-0.3, 1.3, 2)], 4) + rng.normal(0, 1e-3, 4)
    slant = rng.choice([0, 0, rng.normal()])
    matrix = (right - x) * width / across, slant, x * width
    matrix += -slant, (bottom - y) * height / down, y * height
    padded = [*matrix, width, height, rng.integers(stages.CONSTANT, stages.SYMMETRIC + 1)]
    own = np.array([[padded, [1, 0, 0, 0, 1, 0, width, height, stages.CONSTANT]]], float)
    return own[:, :1].copy() if padded[-1] == stages.CONSTANT else own


def drawing(rng):
    width, height, across, down = np.rint(2 ** rng.uniform(0, [8, 8, 6.5, 6.5])).astype(int)
    across = rng.choice([across, 16, 48])
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    pixels = np.ascontiguousarray(pixels[..., [0, 0, 0]]) if rng.random() < 0.3 else pixels
    sources, (kept, _room) = source_of(pixels, rng.random() < 0.4)
    own = stages_for(rng, width, height, across, down)
    dtype = rng.choice([emit.FLOAT32, emit.FLOAT32, emit.FLOAT16, emit.UINT8])
    out = guarded(3 * across * down * (4, 2, 2, 1)[dtype], 0)
    terms = [0.1, 0.2, 0.3, -1, 0, 1]
    targets = np.array(
        [(out.ctypes.data, across, down, 3, dtype, rng.random() < 0.3, terms)], emit.TARGET
    )
    name = rng.choice(list(FILTERS))
    filter_from = np.inf if name == "nearest" else rng.choice([1.15, 1.15, np.inf])
    resample.draw(
        sources, own, targets, 0, 1, 0, 0x030201, *FILTERS[name], filter_from, np.zeros(1, np.int64)
    )
    return xxhash.xxh3_64_hexdigest(kept.tobytes() + out.tobytes())


def composed(rng):
    """A patch on a canvas, through one change of colour, into uint8."""
    width, height = rng.choice([*rng.integers(1, 70, 3), 512]), rng.integers(1, 6)
    across, down = rng.integers(1, (width + 1, height + 1))
    canvas, patch = guarded(width * height * 4, SLACK), guarded(across * down * 4, SLACK)
    patch[:] = rng.integers(0, 256, len(patch))
    place = np.array([[width - across, height - down, across, down, 0]])
    canvas = canvas.reshape(height, width, 4)
    canvases.compose(canvas, 0x030201, place, patch.ctypes.data)
    change = rng.integers(colour.HSV + 1) + rng.choice([0, colour.ROUNDED, colour.OF_TENSORS])
    most = {colour.HUE: 0.5, colour.PERMUTE: 27, colour.SOLARIZE: 300, colour.HSV: 2}
    changes = np.array([[change], [0], [0]])
    amounts = rng.uniform(0, most.get(change % colour.ROUNDED, 9), (3, 1))
    colour.adjust(canvas, changes, amounts, 0)
    out = guarded(3 * width * height, 0)
    target = out.ctypes.data, width, height, 3, emit.UINT8, 0, 0
    emit.emit(np.array([target], emit.TARGET), 0, canvas.ctypes.data)
    assert np.array_equal(out.reshape(3, height, width), canvas.transpose(2, 0, 1)[:3])
    return xxhash.xxh3_64_hexdigest(out.tobytes())


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    for _ in range(1500):
        print(drawing(generator))
    for _ in range(600):
        print(composed(generator))
