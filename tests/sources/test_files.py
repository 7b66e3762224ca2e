"""A list's paths are found, mended, or refused with a flag that works."""

import os
import re
import types

import pytest

from loader_client import LoaderError
from loader_server.sources.files import FilesNotFound, resolve
from loader_server.storage.roots import Root
from loader_server.storage.watch import Watch
from tests.sources.reading.test_folder_layouts import lay_out


def resolved(listed, *folders, ending=""):
    names, roots = listed.split(" "), [Root(str(folder), Watch()) for folder in folders]
    files, faults, _ = resolve(names, roots, "a.txt:1", ending)
    return types.SimpleNamespace(names=names, files=files, faults=faults)


@pytest.mark.parametrize(
    "listed", ["x/a.png  x/b.png", "x/a  x/b", "x/a.png.png  x/b", "/m/x/a.png  C:/x/b.png"]
)
def test_paths_are_mended_and_an_empty_one_is_passed_over(tmp_path, listed):
    lay_out(tmp_path, "images/x/a.png images/x/b.png")
    a, b = (os.fsencode(tmp_path / f"images/x/{name}.png") for name in "ab")
    assert resolved(listed, tmp_path, tmp_path / "images").files == [a, b"", b]


def test_another_ending_needs_the_flag(tmp_path):
    lay_out(tmp_path, "a.png b.png b.tif")
    with pytest.raises(LoaderError, match=r"a\.jpg is missing.*--assume ending=\.png"):
        resolved("a.jpg", tmp_path)
    assert resolved("a.jpg b.jpg", tmp_path, ending=".png").names == ["a.png", "b.png"]
    assert list(resolved("a b", tmp_path).faults) == [1]


def test_paths_that_lose_their_folders_must_stay_apart(tmp_path):
    with pytest.raises(LoaderError, match="would both be read"):
        resolved("/gone/cat/a.png /gone/dog/a.png", lay_out(tmp_path, "a.png"))


@pytest.mark.parametrize("listed", ["a.png b.png c.png", "a b c"])
def test_each_folder_that_has_the_files_is_offered_as_the_root(tmp_path, listed):
    folder = tmp_path / "above/set"
    lay_out(folder, "few/a.png " + " ".join(f"{x}/{y}.png" for x in ("one", "two") for y in "abc"))
    with pytest.raises(FilesNotFound, match="a.txt:1: none of the 3 images") as raised:
        resolved(listed, folder)
    offered = re.findall(r"--root (\S+)", str(raised.value))
    assert offered == [f"{folder}/one", f"{folder}/two"]
    assert all(map(os.path.isfile, resolved(listed, offered[0]).files))


def test_no_root_is_advised_that_holds_only_some_images(tmp_path):
    lay_out(tmp_path, "set/c0/a.png set/c1/b.png")
    with pytest.raises(FilesNotFound, match="Pass --root DIR"):
        resolved("a.png b.png", tmp_path / "set")
