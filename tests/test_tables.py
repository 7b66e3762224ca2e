"""Whatever plugs in has its line in its table."""

import importlib
import inspect
import pkgutil
import re
import typing

from loader_client.delivery import drawing
from loader_client.ops._base import BY_NAME
from loader_client.ops.contract import Interpolation, Stage
from loader_server import codecs, fields
from loader_server.codecs.codec import Codec
from loader_server.codecs.table import BY_ENCODING, CODECS
from loader_server.fields.kind import Kind
from loader_server.fields.table import KINDS, PIXEL_ROLES, ROLES
from loader_server.kernels import taps
from loader_server.pipeline.filters import FILTERS
from loader_server.pipeline.operations.table import OPERATIONS
from loader_server.sources import reading
from loader_server.sources.reading import arrow, spool
from loader_server.sources.reading.table import READERS
from loader_server.store.options import ENCODINGS


def members(package, holds):
    names = (each.name for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))
    modules = map(importlib.import_module, names)
    return {member for module in modules for _, member in inspect.getmembers(module, holds)}


def test_every_kind_has_a_line_a_style_and_a_way_from_python():
    classes = members(fields, lambda each: isinstance(each, type) and issubclass(each, Kind))
    assert {each for each in classes if hasattr(each, "name")} == set(map(type, KINDS.values()))
    assert {role.drawn for role in (ROLES | PIXEL_ROLES).values()} <= {"", *drawing.STYLES}
    assert {role.kind.name for role in PIXEL_ROLES.values()} == spool.ARRAYS.keys()


def test_every_reader_has_a_line():
    def is_reader(member):
        is_ours = inspect.isfunction(member) and re.match(r"read(_|$)", member.__name__)
        return is_ours and list(inspect.signature(member).parameters) == ["request"]

    listed = {pkgutil.resolve_name(f"{reading.__name__}.{name}") for _, name, _ in READERS}
    assert members(reading, is_reader) == listed | {arrow.read_list}


def test_every_codec_has_a_line_and_every_encoding_a_codec():
    assert members(codecs, lambda each: isinstance(each, Codec)) == set(CODECS.values())
    assert set(ENCODINGS) == {"auto", "original", *BY_ENCODING}


def test_every_op_has_a_line():
    run_apart = {"Views", "PythonStep", "TakeBack", "HandOver"}
    run_apart |= {name for name, op in BY_NAME.items() if op.effect.stage is Stage.LABELS}
    assert {op.__name__ for op in OPERATIONS} == BY_NAME.keys() - run_apart


def test_every_interpolation_has_a_filter_that_the_kernels_can_hold():
    assert FILTERS.keys() == {*typing.get_args(Interpolation), "affine"}
    assert all(each.pieces.shape[1] <= taps.MOST_PIECES for each in FILTERS.values())
