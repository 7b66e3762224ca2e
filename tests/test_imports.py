"""Imports run one way, and neither side loads the other's heavy libraries."""

import ast
import collections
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


@pytest.fixture(scope="module")
def trees():
    """The syntax tree of each module of both packages, by its name."""
    roots = (Path(package.__path__[0]) for package in (loader_client, loader_server))
    return {
        ".".join(file.relative_to(root.parent).with_suffix("").parts): ast.parse(file.read_text())
        for root in roots
        for file in root.rglob("*.py")
    }


def nodes_that_run(tree):
    for node in tree.body:
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from ast.walk(node)


@pytest.fixture(scope="module")
def imports(trees):
    """The dotted names that each module imports, in its functions too."""
    return {
        module: {
            f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
            for node in nodes_that_run(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }
        for module, tree in trees.items()
    }


def test_no_layer_imports_one_above_it(imports):
    for depth, layer in enumerate(LAYERS):
        above = tuple(f"loader_server.{name}" for name in LAYERS[depth + 1 :])
        for module in (name for name in imports if name.startswith(f"loader_server.{layer}.")):
            barred = () if module.endswith("steps.loading") else ("pickle", "cloudpickle")
            assert not any(name.startswith(above + barred) for name in imports[module]), module


def test_the_parts_of_a_package_have_no_import_cycle(imports):
    def part(name):
        return ".".join(name.split(".")[:2])

    graph = collections.defaultdict(set)
    for module, names in imports.items():
        graph[part(module)] |= set(map(part, names)) - {part(module)}
    assert "loader_client.ops" in graph["loader_client.recipes"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_modules_of_sources_store_and_recipes_have_no_import_cycle(imports):
    parts = "loader_server.sources.", "loader_server.store.", "loader_client.recipes."
    graph = {
        module: names | {name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
        if module.startswith(parts)
    }
    assert "loader_client.recipes.natives" in graph["loader_client.recipes.convert"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_server_takes_nothing_private_from_the_client(imports):
    taken = {name for module in imports if "loader_server" in module for name in imports[module]}
    assert "loader_client.ops.contract" in taken
    assert not [name for name in taken if name.startswith("loader_client.") and "._" in name]


def test_each_class_name_belongs_to_one_class(trees):
    homes = collections.defaultdict(list)
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert "ZmqDataset" in homes
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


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
