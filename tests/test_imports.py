"""Imports run one way, and neither side loads the other's heavy libraries."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import loader_client
import loader_server
from tests.support import data, packed

LAYERS = [
    "workers",
    "kernels",
    "codecs",
    "fields",
    "storage",
    "sources",
    "store",
    "image_cache",
    "pipeline",
    "service",
    "cli",
]


def imports_of(layer):
    """Each module of the layer with what it imports, in functions too."""
    root = Path(loader_server.__path__[0])
    for file in (root / layer).rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text()))
        statements = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        names = {
            f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
            for node in statements
            for alias in node.names
        }
        yield ".".join(file.relative_to(root.parent).with_suffix("").parts), names


def test_no_layer_imports_one_above_it():
    for depth, layer in enumerate(LAYERS):
        above = tuple(f"loader_server.{each}" for each in LAYERS[depth + 1 :])
        for module, names in imports_of(layer):
            barred = () if module.endswith("steps.loading") else ("pickle", "cloudpickle")
            assert not any(name.startswith(above + barred) for name in names), module


def test_sources_and_store_have_no_import_cycle():
    graph = {
        module: names | {name.rpartition(".")[0] for name in names}
        for layer in ("sources", "store")
        for module, names in imports_of(layer)
    }
    assert "loader_server.sources.opening" in graph["loader_server.store.ensure"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("kind", ["list", "shards"])
def test_serving_a_store_that_is_up_to_date_loads_no_parser(tmp_path, kind):
    source = data.photos(tmp_path, 2) if kind == "list" else packed.shards(tmp_path, 2, 2)
    data.build(source).close()
    code = f"""
import sys
from loader_server.cli import attach, flags, serve
from loader_server.cli.build import store_of
from loader_server.service import worker
store_of(flags.parse(["--list", {str(source)!r}])[1].data).close()
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "loader_server.store.ensure" in loaded
    assert not {"pyarrow", "loader_server.sources.mapping"} & set(loaded)


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("loader_server", {"torch"}),
        ("loader_client", {"cv2", "lmdb", "numba", "ray"}),
    ],
)
def test_each_side_keeps_to_its_own_libraries(package, barred):
    code = f"""
import importlib, pkgutil, sys, {package}
for module in pkgutil.walk_packages({package}.__path__, "{package}."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "zmq" in loaded and not loaded & barred


def test_importing_the_loaders_loads_nothing_of_the_server_or_of_a_trainer():
    code = "import sys; from loader_client import DataLoader, ZmqDataset; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in loaded and not {"loader_server", "accelerate", "transformers"} & set(loaded)


def test_little_is_exported():
    functions = "show", "to_original", "to_targets"
    assert loader_client.__all__ == ["DataLoader", "LoaderError", "ZmqDataset", "ops", *functions]
    assert loader_server.__all__ == ["build_store", "op"]
