"""A file gives the same text in any UTF, and what is no text or past a limit is refused."""

import tracemalloc

import pytest

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading.rows import Request
from loader_server.storage.texts import line_of


def document(folder, content, **assumed):
    (folder / "a").write_bytes(content)
    return Request(str(folder / "a"), str(folder), assumed=assumed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_each_utf_and_line_end_gives_the_same_lines(tmp_path, encoding):
    found = document(tmp_path, "café.jpg 1\r\n,,\r 照片.jpg 2\n\x1a".encode(encoding))
    assert found.lines_in(found.path) == [(1, "café.jpg 1"), (3, "照片.jpg 2")]


def test_another_encoding_needs_its_name(tmp_path):
    content = "a.png tea\nb.png café\n".encode("cp1252")
    with pytest.raises(LoaderError, match="a:2: .*--assume encoding=cp1252"):
        document(tmp_path, content).text()
    assert document(tmp_path, content, encoding="cp1252").text().endswith("café\n")


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("ISO-8859-1", "utf-8"), ("ISO-8859-1", "latin-1"), ("gbk", "gbk"), ("utf-8", "utf-16")],
)
def test_xml_is_read_as_it_declares_unless_it_is_a_utf(tmp_path, declared, encoding):
    text = f'<?xml version="1.0" encoding="{declared}"?>\n<a>\n<b>café</b></a>'
    (child,) = document(tmp_path, text.encode(encoding)).xml
    assert (child.text, line_of(child)) == ("café", 3)


ENTITIES = "".join(f'<!ENTITY e{x + 1} "{f"&e{x};" * 10}">' for x in range(9))
HOSTILE = {
    "a:2: the line is past the limit of 1 MiB": "a.jpg 1\n" + "x" * 30_000_000,
    "a:1: XML entities": f'<!DOCTYPE d [<!ENTITY e0 "x">{ENTITIES}]><dataset>&e9;</dataset>',
    "a:1: the XML nests past": "<dataset>" * 300 + "</dataset>" * 300,
    "a:2: this is not whole JSON": '[{"a":\n',
    "the JSON is too deep": '{"a":' * 100_000,
    "a:2: this is not text": "a.jpg 1\n" + "\0" * 64,
}


@pytest.mark.parametrize("words", HOSTILE)
def test_hostile_files_are_refused_in_little_memory(tmp_path, words):
    found = document(tmp_path, HOSTILE[words].encode())
    tracemalloc.start()
    with pytest.raises(LoaderError, match=words):
        found.text() if found.syntax == "text" else getattr(found, found.syntax)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
