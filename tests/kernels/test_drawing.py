"""Kernels whose quick ways must give what their plain ways give."""

import numpy as np
import pytest

from loader_server.kernels import colour, emit, instances, planes, resample
from loader_server.kernels.records import SLACK
from loader_server.pipeline.filters import Sampling
from tests.support.drawings import guarded, source_of, stages_for


def test_masks_of_bytes_and_instance_masks_are_those_of_int32():
    for rng in map(np.random.default_rng, range(300)):
        width, height, across, down = np.rint(2 ** rng.uniform(0, 8, 4)).astype(int)
        across = rng.choice([across, 48])
        stages = stages_for(rng, width, height, across, down)[0]
        runs = np.diff([0, *np.sort(rng.integers(width * height + 1, size=6)), width * height])
        plane = guarded(width * height, 0).reshape(height, width)
        plane[:] = np.repeat(np.arange(7) % 2, runs).reshape(width, height).T
        wide = guarded(8 * down * across, 0).view(np.int64).reshape(down, across)
        narrow = np.empty((down, across), np.uint8)
        planes.draw_plane(plane, stages, wide, 0, 0)
        snaps = np.zeros(len(stages), bool)
        bits, byte, top = instances.draw(runs, width, height, stages, snaps, across, down)
        packed = np.zeros((down, -(-across // 8)), np.uint8)
        packed[top : top + len(bits), byte : byte + bits.shape[1]] = bits
        assert np.array_equal(packed, np.packbits(wide, axis=1))

        plane[:] = rng.integers(256, size=plane.shape)
        planes.draw_plane(plane.astype(np.int32), stages, wide, 7, 0)
        expected = wide.copy()
        for out in wide, narrow:
            out[:] = 0
            planes.draw_plane(plane, stages, out, 7, 0)
            assert np.array_equal(out, expected)


@pytest.mark.parametrize("kind, dtype", [(emit.UINT8, np.uint8), (emit.FLOAT32, np.float32)])
def test_a_large_canvas_of_odd_sides_is_written_whole_and_no_further(kind, dtype):
    canvas = guarded(131 * 257 * 4, SLACK).reshape(131, 257, 4)
    canvas[:] = np.random.default_rng(0).integers(256, size=canvas.shape)
    out = guarded(3 * 131 * 257 * dtype().itemsize, 0).view(dtype).reshape(3, 131, 257)
    target = out.ctypes.data, 257, 131, 3, kind, 0, [1, 1, 1, 0, 0, 0]
    emit.emit(np.array([target], emit.TARGET), 0, canvas.ctypes.data)
    assert np.array_equal(out, canvas.transpose(2, 0, 1)[:3])


def test_a_batch_with_colour_changes_is_its_samples_drawn_and_changed_one_by_one():
    rng, sampling, progress = np.random.default_rng(0), Sampling().arguments, np.zeros(1, int)
    source, _kept = source_of(rng.integers(256, size=(50, 70, 3), dtype=np.uint8), False)
    stages = np.array([[[zoom, 0, 2, 0, zoom, 1, 70, 50, 1]] for zoom in (0.5, 1, 2)], float)
    out, canvas = np.zeros((3, 3, 21, 33), np.uint8), guarded(21 * 33 * 4, SLACK).reshape(21, 33, 4)
    targets = np.array([(x.ctypes.data, 33, 21, 3, emit.UINT8, 0, 0) for x in out], emit.TARGET)
    batch = source.repeat(3), stages, targets
    edits = np.array([[colour.HUE, colour.CONTRAST, colour.EQUALIZE]]), np.full((1, 3), 0.3)
    resample.draw_adjusted(batch, 1, 3, 0, sampling, progress, edits)
    assert not out[0].any()
    for sample in 1, 2:
        resample.draw(*batch, sample, sample + 1, canvas.ctypes.data, 0, *sampling, progress)
        colour.adjust(canvas, *edits, sample)
        assert np.array_equal(out[sample], canvas.transpose(2, 0, 1)[:3])
