"""The arrays that a batch has, and where they lie in its slot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.arrays import Array, aligned
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import ANY_COUNT, ANY_LENGTH, BANDS, BITS, IMAGE, TEXT, Field
from loader_server.fields.image import bands_of
from loader_server.fields.kind import Arrays
from loader_server.kernels.records import SLACK
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec

Size = tuple[int, int]
_WHOLE_TYPES = "uint8", "int16", "int32", "int64"


class Room(NamedTuple):
    """What one view's arrays must hold of each sample: its width and height, and its boxes."""

    size: Size
    boxes: int = 0


class Arrangement(NamedTuple):
    """A batch's arrays and their bytes in all. `packed` is `arrays` as the wire has them."""

    arrays: list[Array]
    size: int
    packed: bytes


def type_of(field: Field, spec: Spec, program: Program) -> str:
    """Return the type of a field's array. Where an image is uint8, the client may make floats."""
    if field.kind == IMAGE and (spec.is_narrow or spec.as_levels and not program.on_floats):
        return "uint8"
    return spec.dtype if field.is_picture else field.dtype


def shape_of(
    field: Field, spec: Spec, program: Program, size: Size, boxes: int = 0
) -> tuple[int, ...]:
    """Return one sample's shape, in an output of this size with room for so many boxes."""
    if field.dtype == BITS:
        return boxes, *(-(-side // program.mask_stride) for side in size[::-1])
    if ANY_COUNT in field.shape:
        return boxes, *field.shape[1:]
    if ANY_LENGTH not in field.shape:
        return field.shape
    sides = size[1] * field.scale, size[0] * field.scale
    if not field.is_picture:
        return *field.shape[:-2], *sides
    channels = program.channels if bands_of(field) == 3 else bands_of(field)
    return (*sides, channels) if spec.channels_last else (channels, *sides)


def arrange(
    spec: Spec, programs: list[Program], rooms: Sequence[Room], count: int, as_bytes: Sequence[str]
) -> Arrangement:
    """Lay out the wanted arrays, each on a cache line. Those of `as_bytes` travel as uint8."""
    arrays, end = [], 0
    for view, (program, room) in enumerate(zip(programs, rooms, strict=True)):
        for field in program.served:
            is_shared = field.name in program.shared or not spec.has_views
            if field.kind != TEXT and spec.wants(field.name) and not (is_shared and view):
                dtype = type_of(field, spec, program)
                shape = count, *shape_of(field, spec, program, *room)
                array = Array(field.name, -1 if is_shared else view, dtype, shape, end)
                arrays.append(array.sent_as("uint8") if field.name in as_bytes else array)
                end = aligned(arrays[-1].end)
    return Arrangement(arrays, end, msgspec.msgpack.encode(arrays))


def workspace(spec: Spec, program: Program, room: Room, count: int, final: Arrays) -> Arrays:
    """Return an array for each key as its kind writes it.

    That is the array in `final`, unless the key is not wanted, an op changes its form, or it must
    be made in float32 first. Pixels that neither the client nor a plugin sees get no array.
    """
    work = {}
    for field, served in zip(program.written, program.served, strict=False):
        name, dtype = field.name, type_of(field, spec, program)
        is_changed = program.on_floats and name in program.inputs and not spec.is_narrow
        made_as = "float32" if field.kind == BANDS or is_changed else dtype
        if name in final and field is served and made_as == dtype:
            work[name] = final[name]
        elif field.kind != TEXT and (name in final or program.has_plugins or not field.is_large):
            array = Array(name, -1, made_as, (count, *shape_of(field, spec, program, *room)), 0)
            # The kernels read in whole vectors.
            work[name] = array.within(np.empty(array.end + SLACK, np.uint8))
    return work


def narrowed(arranged: Arrangement, out: np.ndarray) -> Arrangement:
    """Give each finished map of int64 the smallest type that holds it, and close the gaps.

    The arrays move within `out`, so they must be listed in the order in which they lie.
    """
    wide = [x for x in arranged.arrays if x.dtype == "int64" and x.shape[2:] and all(x.shape)]
    if not wide:
        return arranged
    moved, end = [], 0
    for array in arranged.arrays:
        values, new = array.within(out), msgspec.structs.replace(array, offset=end)
        if array in wide:
            low, high = values.min(), values.max()
            fits = (x for x in _WHOLE_TYPES if np.iinfo(x).min <= low and high <= np.iinfo(x).max)
            new = new.sent_as(next(fits))
        if new != array:
            new.within(out)[...] = values.astype(new.stored[1])
        moved.append(new)
        end = aligned(new.end)
    return Arrangement(moved, end, msgspec.msgpack.encode(moved))


def check_masks(arrays: Sequence[Array]) -> None:
    """Refuse instance masks that are too large once the trainer has a byte for each bit."""
    cure = "InstanceMasks(stride=4) if your model takes masks that are smaller than their image"
    for array in (array for array in arrays if array.dtype == BITS):
        check_size(math.prod(array.shape), f"A batch's {array.key}", cure)


def check_size(size: int, subject: str = "A batch", cure: str = "smaller images") -> None:
    if size > limits.BATCH_BYTES:
        raise LoaderError(
            f"{subject} would take {size / 2**30:.1f} GiB, past the limit of 2 GiB. "
            f"Use a smaller batch_size or {cure}."
        )
