"""Walk what users pass as `transform`, and make one flat chain of ops from it."""

from collections.abc import Iterable

from loader_client.ops._base import Op, Transform
from loader_client.protocol.errors import LoaderError, printable
from loader_client.recipes import from_torchvision

__all__ = ["Transform", "as_ops"]


def as_ops(transform: Transform) -> tuple[Op, ...]:
    """A flat chain of ops from None, an op, a torchvision transform, or a list of these."""
    chain = _convert(transform, from_torchvision.Conversion(_convert))
    return from_torchvision.keep_range(chain)


def _convert(item: object, conversion: from_torchvision.Conversion) -> tuple[Op, ...]:
    if item is None:
        return ()
    if isinstance(item, Op):
        return (item,)
    name = type(item).__name__
    is_torch_container = name in ("Sequential", "ModuleList")
    if isinstance(item, list | tuple) or is_torch_container and isinstance(item, Iterable):
        return tuple(op for each in item for op in _convert(each, conversion))
    if isinstance(item, type):
        raise LoaderError(f"{item.__name__} is a class. Write {item.__name__}(...) to make the op.")
    if (chain := from_torchvision.to_ops(item, conversion)) is not None:
        return chain
    label = printable(getattr(item, "__name__", name))
    raise LoaderError(
        f"There is no op for the transform {label}. Put it in a plugin: write a function with "
        "@loader_server.op, start the server with --plugin FILE, and use ops.Custom(name). "
        "See docs/plugins.md."
    )
