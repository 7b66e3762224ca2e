"""What a client asks for, and the arrays that a batch then has."""

from collections.abc import Sequence
from dataclasses import dataclass

from loader_client import ops
from loader_client.protocol import limits, untyped
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.untyped import Array
from loader_server.pipeline.program import Program
from loader_server.store.reader import Store

SHARED_KEYS = ("label", "attributes", "values", "index")
Shapes = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Spec:
    """With `as_levels`, images stay uint8 where they can, and the client makes the floats."""

    chain: Sequence[ops.Op]
    batch_size: int
    dtype: str = "float32"
    channels_last: bool = False
    fields: Sequence[str] | None = None
    as_levels: bool = False

    @property
    def has_views(self) -> bool:
        return any(isinstance(op, ops.Views) for op in self.chain)

    def pixel_type(self, program: Program) -> str:
        return "uint8" if self.as_levels and not program.on_floats else self.dtype


def data_keys(store: Store) -> list[str]:
    second = {"mask": ["mask"], "target": ["target_image"], None: []}
    held = {"image", "index", "affine", *store.arrays, *second[store.header["settings"]["second"]]}
    held |= {"visible"} if "landmarks" in held else set()
    return [key for key in untyped.BATCH_KEYS if key in held]


def sample_shapes(store: Store, spec: Spec, program: Program, width: int, height: int) -> Shapes:
    """The type and shape of each key, for one sample."""
    pixels = (
        (height, width, program.channels)
        if spec.channels_last
        else (program.channels, height, width)
    )
    shapes: Shapes = dict.fromkeys(untyped.PIXEL_KEYS, (spec.pixel_type(program), pixels))
    shapes |= {
        "index": ("int64", ()),
        "affine": ("float32", (2, 3)),
        "mask": ("int64", (height, width)),
    }
    for key in untyped.BATCH_KEYS:
        stored = store.arrays.get("labelled" if key == "visible" else key)
        if stored is not None:
            shapes[key] = stored.dtype.name, stored.shape[1:]
    shapes = {key: shapes[key] for key in data_keys(store)}
    if program.mixed_classes:
        shapes["label"] = "float32", (program.mixed_classes,)
    if one_hot := program.find(ops.OneHotMask):
        shapes["mask"] = "float32", (one_hot.num_classes, height, width)
    if heatmaps := program.find(ops.Heatmaps):
        shapes["heatmaps"] = "float32", (shapes["labelled"][1][0], *heatmaps.size)
    return shapes


def check_fields(spec: Spec, keys: Sequence[str]) -> None:
    for name in spec.fields or ():
        if name not in (*keys, "is_padding"):
            raise LoaderError(
                f"fields asks for '{printable(name, 60)}', and these batches have only "
                f"{', '.join(keys)} and is_padding. `loader-server check --list PATH` shows "
                "how the data is read."
            )


def lay_out(spec: Spec, views: list[Shapes], count: int) -> tuple[list[Array], int]:
    """The wanted arrays one after another, each on a cache line, and the bytes that they take."""
    arrays, size = [], 0
    for view, shapes in enumerate(views):
        for key, (dtype, shape) in shapes.items():
            shared = key in SHARED_KEYS or not spec.has_views
            if (spec.fields is None or key in spec.fields) and not (shared and view):
                arrays.append(Array(key, -1 if shared else view, dtype, (count, *shape), size))
                size = -(-arrays[-1].end // 64) * 64
    return arrays, size


def check_size(size: int) -> None:
    if size > limits.BATCH_BYTES:
        raise LoaderError(
            f"A batch would take {size / 2**30:.1f} GiB, past the limit of 2 GiB. "
            "Use a smaller batch_size or smaller images."
        )
