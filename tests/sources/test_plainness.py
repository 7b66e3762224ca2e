"""A new kind of file gets a function or a table's row, and not one more branch in an old one."""

from pathlib import Path

from radon.complexity import cc_visit

from loader_server import sources

MOST_PATHS = 15


def test_no_function_has_more_paths_than_a_reader_can_follow():
    files = sorted(Path(sources.__file__).parent.rglob("*.py"))
    blocks = [(file.name, block) for file in files for block in cc_visit(file.read_text())]
    tangled = {
        f"{name}:{block.name}": block.complexity
        for name, block in blocks
        if block.letter != "C" and block.complexity > MOST_PATHS
    }
    assert blocks and not tangled
