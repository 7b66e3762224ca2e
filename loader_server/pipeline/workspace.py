"""The arrays that one view works in, where those that the client gets won't do."""

import math

import numpy as np

from loader_client.protocol.arrays import Array
from loader_client.protocol.fields import BANDS, PIXEL_TYPES, TEXT
from loader_server.fields.kind import Arrays
from loader_server.kernels import emit
from loader_server.pipeline.arrangement import Room, shape_of, type_of
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec


def allocate(spec: Spec, program: Program, room: Room, count: int, final: Arrays) -> Arrays:
    """An array for each key as its kind writes it.

    It is the client's own, unless that is not wanted, an op changes its form, or it is a picture
    that is made in float32. Pixels that neither the client nor a plugin sees have none.
    """
    work = {}
    for field, served in zip(program.written, program.served, strict=False):
        name, is_wanted = field.name, field.name in final
        if field.kind == TEXT or field.is_large and not is_wanted and not program.has_plugins:
            continue
        dtype = type_of(field, spec, program)
        is_changed = program.on_floats and name in program.inputs and not spec.is_narrow
        needs_floats = field.kind == BANDS or is_changed
        if is_wanted and field is served and (dtype == "float32" or not needs_floats):
            work[name] = final[name]
            continue
        shape = count, *shape_of(field, spec, program, *room)
        shape, own = Array(name, -1, "float32" if needs_floats else dtype, shape, 0).stored
        # `narrow` reads in whole vectors.
        work[name] = np.empty(math.prod(shape) + 16, own)[:-16].reshape(shape)
    return work


def narrow(floats: np.ndarray, halves: np.ndarray, dtype: str) -> None:
    emit.to_half(halves.ctypes.data, floats.ctypes.data, halves.size, PIXEL_TYPES.index(dtype))
