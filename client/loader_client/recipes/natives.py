"""Open the containers in what users pass as `transform`, and find the ops for each transform."""

import copy
from collections.abc import Iterator, Sequence

from loader_client.ops import Grayscale, Normalize, Op, Python
from loader_client.protocol.errors import LoaderError, printable
from loader_client.recipes import exactness, from_timm, from_torchvision
from loader_client.recipes.conversion import (
    Conversion,
    NotNative,
    Theirs,
    is_altered,
    library_of,
    require_known_version,
)

_TO_TENSORS = ("ToTensor", "PILToTensor", "ToImage", "ImageClassification")
_CONVERTERS = {"torchvision.transforms": from_torchvision.to_ops, "timm.data": from_timm.to_ops}


def is_plain(item: object, library: str, *names: str) -> bool:
    """Whether it is one of the library's own classes, and as the library made it."""
    return library_of(item) == library and type(item).__name__ in names and not is_altered(item)


def flattened(item: Theirs) -> Iterator[object]:
    """The transforms in the order that they run in."""
    is_compose = is_plain(item, "torchvision", "Compose")
    is_list = isinstance(item, list | tuple) and not callable(item)
    if is_compose or is_list or is_plain(item, "torch", "Sequential", "ModuleList"):
        for each in item.transforms if is_compose else item:
            yield from flattened(each)
    elif isinstance(item, type):
        raise LoaderError(f"{item.__name__} is a class. Write {item.__name__}(...) to make the op.")
    elif isinstance(item, Op) or callable(item):
        yield item
    elif item is not None:
        raise LoaderError(
            f"transform holds {printable(repr(item), 80)}, which is no op and cannot be called."
        )


def _parts(item: object) -> Iterator[object]:
    yield item
    for each in getattr(item, "transforms", ()) if library_of(item) == "torchvision" else ():
        yield from _parts(each)


def first_conversion(items: Sequence[object]) -> Conversion:
    """A recipe is given a PIL image, unless it could work only on a tensor."""
    parts = [part for each in items for part in _parts(each)]
    is_converted = any(is_plain(part, "torchvision", *_TO_TENSORS) for part in parts)
    for part in () if is_converted else parts:
        if is_plain(part, "torchvision", "ToDtype", "ConvertImageDtype", "Normalize"):
            return Conversion(to_ops, "tv_image")
        if library_of(part) != "torchvision" or type(part).__name__ in ("Lambda", "ToPILImage"):
            break  # It may be what converts the image.
    return Conversion(to_ops, is_surely_pil=is_converted)


def to_ops(transform: object, conversion: Conversion) -> tuple[Op, ...]:
    """Raises NotNative."""
    chain = []
    for item in flattened(transform):
        for op in _of_one(item, conversion):
            chain.append(op)
            if isinstance(op, Grayscale):
                conversion.channels = op.num_output_channels
            elif isinstance(op, Normalize):
                conversion.normalized = op
    return tuple(chain)


def _converter_of(kind: type) -> str | None:
    return next((name for name in _CONVERTERS if kind.__module__.startswith(name)), None)


def _of_one(item: object, conversion: Conversion) -> tuple[Op, ...]:
    if isinstance(item, Python):
        raise NotNative("it is wrapped in Python")
    if isinstance(item, Op):
        return (item,)
    if (name := _converter_of(type(item))) is None:
        known = [kind.__name__ for kind in type(item).__mro__ if _converter_of(kind)]
        is_subclass = known and known[0] != "Transform"
        raise NotNative(
            f"it is a subclass of {known[0]}" if is_subclass else "there is no op for it"
        )
    if is_altered(item):
        raise NotNative("it has a hook or a method of its own")
    require_known_version(library_of(item))
    before, is_v2 = copy.copy(conversion), ".v2." in type(item).__module__
    try:
        made = _CONVERTERS[name](item, conversion)
        return tuple(exactness.as_library(op, before, is_v2) for op in made)
    except LoaderError as error:
        if type(item).__name__ in ("MixUp", "CutMix"):  # They cannot run on one sample.
            raise
        raise NotNative(f"no op takes its arguments. {error}".rstrip(".")) from None
    except (AttributeError, KeyError) as error:
        raise NotNative(f"it is not made as we know it: {printable(repr(error))}") from None
