"""Imports run one way, and neither side loads the other's heavy libraries."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import loader_client
import loader_server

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


def test_no_layer_imports_one_above_it():
    for depth, layer in enumerate(LAYERS):
        for file in Path(loader_server.__path__[0], layer).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = [
                        f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                        for alias in node.names
                    ]
                    above = tuple(f"loader_server.{each}" for each in LAYERS[depth + 1 :])
                    barred = () if file.match("steps/loading.py") else ("pickle", "cloudpickle")
                    assert not any(name.startswith(above + barred) for name in names), file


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
