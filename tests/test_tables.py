"""Whatever plugs in has its line in its table."""

import importlib
import inspect
import pkgutil
import typing

import msgspec
from loader_server.sources.python import spool

from loader_client import ops
from loader_client.ops._base import UNEXPORTED
from loader_client.ops._types import Interpolation
from loader_client.protocol import drawing
from loader_server import codecs, fields, sources
from loader_server.codecs.codec import Codec
from loader_server.codecs.table import BY_ENCODING, CODECS
from loader_server.fields.kind import Kind, PixelKind
from loader_server.fields.table import KINDS, ROLES
from loader_server.kernels import taps
from loader_server.pipeline.filters import FILTERS
from loader_server.pipeline.operations.table import OPERATIONS
from loader_server.store.options import ENCODINGS
from loader_server.store.tasks import Job


def members(package, holds):
    names = (each.name for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))
    modules = map(importlib.import_module, names)
    return {member for module in modules for _, member in inspect.getmembers(module, holds)}


def test_every_kind_has_a_line_a_style_and_a_way_from_python():
    classes = members(fields, lambda each: isinstance(each, type) and issubclass(each, Kind))
    assert {each for each in classes if hasattr(each, "name")} == set(map(type, KINDS.values()))
    assert {role.drawn for role in ROLES.values()} <= {"", *drawing.STYLES}
    pixel_kinds = {name for name, kind in KINDS.items() if isinstance(kind, PixelKind)}
    assert pixel_kinds == spool._CONVERSIONS.keys()


def test_every_reader_can_reach_a_worker():
    structs = members(sources, lambda each: isinstance(each, msgspec.StructMeta))
    readers = {each for each in structs if hasattr(each, "read")}
    assert readers == set(typing.get_args(typing.get_type_hints(Job)["reader"]))


def test_every_codec_has_a_line_and_every_encoding_a_codec():
    assert members(codecs, lambda each: isinstance(each, Codec)) == set(CODECS.values())
    assert set(ENCODINGS) == {"auto", "original", *BY_ENCODING}


def test_every_op_has_a_line():
    run_apart = {"Op", "Views", "Python", "PythonStep", "TakeBack"}
    assert {op.__name__ for op in OPERATIONS} == {*ops.__all__, *UNEXPORTED} - run_apart


def test_every_interpolation_has_a_filter_that_the_kernels_can_hold():
    assert FILTERS.keys() == {*typing.get_args(Interpolation), "affine"}
    assert all(each.pieces.shape[1] <= taps.MOST_PIECES for each in FILTERS.values())
