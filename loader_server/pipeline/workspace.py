"""The arrays that one view works in, where those that the client gets won't do."""

import math

import numpy as np

from loader_client.protocol.fields import DTYPES, IMAGE, PIXEL_TYPES, TEXT
from loader_server.fields.kind import Arrays
from loader_server.kernels import emit
from loader_server.pipeline.arrangement import Room, pixel_type, shape_of
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec


def allocate(spec: Spec, program: Program, room: Room, count: int, final: Arrays) -> Arrays:
    """An array for each key as its kind writes it.

    It is the client's own, unless that is not wanted, an op changes its form, or it is the image
    and needs to be float32 for an op. Pixels that neither the client nor a plugin sees have none.
    """
    work = {}
    for field, served in zip(program.written, program.served, strict=False):
        name, is_wanted = field.name, field.name in final
        if field.kind == TEXT or field.scale and not is_wanted and not program.has_plugins:
            continue
        widens = field is program.written[0] and program.on_floats and spec.dtype != "float32"
        if is_wanted and field is served and not widens:
            work[name] = final[name]
            continue
        shape = count, *shape_of(field, spec, program, *room)
        dtype = pixel_type(spec, program) if field.kind == IMAGE and not widens else field.dtype
        # `narrow` reads in whole vectors.
        work[name] = np.empty(math.prod(shape) + 16, DTYPES[dtype])[:-16].reshape(shape)
    return work


def narrow(floats: np.ndarray, halves: np.ndarray, dtype: str) -> None:
    emit.to_half(halves.ctypes.data, floats.ctypes.data, halves.size, PIXEL_TYPES.index(dtype))
