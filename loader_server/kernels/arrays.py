"""The types of the arrays and records that kernels take, as annotations for `compiler`."""

from typing import Annotated

import numpy as np
from numba import from_dtype, types

from loader_server.kernels.records import SOURCE, TARGET

Bytes = Annotated[np.ndarray, types.uint8[::1]]
StoredBytes = Annotated[np.ndarray, types.Array(types.uint8, 1, "C", readonly=True)]
Bools = Annotated[np.ndarray, types.boolean[::1]]
Ints = Annotated[np.ndarray, types.int64[::1]]
IntRows = Annotated[np.ndarray, types.int64[:, ::1]]
Floats = Annotated[np.ndarray, types.float64[::1]]
Rows = Annotated[np.ndarray, types.float64[:, ::1]]
Singles = Annotated[np.ndarray, types.float32[:, ::1]]
Planes = Annotated[np.ndarray, types.float32[:, :, ::1]]
# A canvas is H x W x 4: red, green, blue and a spare byte.
Rgbx = Annotated[np.ndarray, types.uint8[:, :, ::1]]
# A sample has a row for each of its `stages`, and a batch has such rows for each sample.
Stages = Rows
BatchStages = Annotated[np.ndarray, types.float64[:, :, ::1]]
Source = Annotated[np.void, from_dtype(SOURCE)]
Sources = Annotated[np.ndarray, from_dtype(SOURCE)[::1]]
Target = Annotated[np.void, from_dtype(TARGET)]
Targets = Annotated[np.ndarray, from_dtype(TARGET)[::1]]
