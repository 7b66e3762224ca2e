"""A tar's links read as those of its folder, and a zip's names in the encoding that it states."""

import io
import os
import shlex
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest

from loader_client import LoaderError
from loader_server.storage import snapshot, tree


def files_under(folder, above=()):
    if (real := tree.identity(folder)) in above:
        return {}
    found = {}
    for name, is_folder in tree.entries(folder).items():
        if is_folder:
            inner = files_under(f"{folder}/{name}", (*above, real))
            found |= {f"{name}/{path}": content for path, content in inner.items()}
        else:
            found[name] = tree.read(f"{folder}/{name}")
    return found


def tar_of(folder, mode="w"):
    with tarfile.open(file := f"{folder}.tar", mode) as archive:
        archive.add(folder, folder.name)
    return file


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_has_the_files_that_its_folder_shows(tmp_path, mode):
    (pool := tmp_path / "set/pool/deep").mkdir(parents=True)
    (pool / "0.jpg").write_bytes(b"zero")
    (pool.parent / "1.jpg").write_bytes(b"one")
    os.link(pool / "0.jpg", tmp_path / "set/hard.jpg")
    links = {"cat": "pool/deep", "dog": "cat", "a.jpg": "z.jpg", "z.jpg": "dog/../1.jpg"}
    for name, target in (links | {"pool/up": ".."}).items():
        (tmp_path / "set" / name).symlink_to(target)
    with snapshot.taken():
        found = files_under(tar_of(tmp_path / "set", mode))
    assert found == files_under(str(tmp_path / "set"))
    assert (found["dog/0.jpg"], found["a.jpg"]) == (b"zero", b"one")


@pytest.mark.parametrize("target", ["/elsewhere", "../../elsewhere", "missing", "{}"])
def test_a_link_to_nothing_is_a_bad_file_or_a_folder_that_is_refused(tmp_path, target):
    (tmp_path / "set").mkdir()
    for name in "cat", "a.jpg":
        (tmp_path / "set" / name).symlink_to(target.format(name))
    file = tar_of(tmp_path / "set")
    assert tree.entries(file) == {"cat": True, "a.jpg": False}
    with pytest.raises(OSError, match="link out of the archive"):
        tree.read(f"{file}/a.jpg")
    with pytest.raises(LoaderError, match="set/cat is a link.*tar -h"):
        tree.entries(f"{file}/cat")


def zip_of(folder, written, extra=b""):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return written, self.flag_bits

    (member := Unflagged("name")).extra = extra
    with zipfile.ZipFile(folder / "my set.zip", "w") as archive:
        archive.writestr(member, b"pixels")
    return str(folder / "my set.zip")


def unicode_path(name, written):
    field = struct.pack("<BI", 1, zlib.crc32(written)) + name.encode()
    return struct.pack("<HHB", 0x5455, 1, 0) + struct.pack("<HH", 0x7075, len(field)) + field


@pytest.mark.parametrize(
    ("name", "written", "extra"),
    [
        ("狗.jpg", "狗.jpg".encode(), b""),
        ("Größe café.jpg", "Größe café.jpg".encode("cp437"), b""),
        ("狗.jpg", "狗.jpg".encode("gbk"), unicode_path("狗.jpg", "狗.jpg".encode("gbk"))),
        ("狗.jpg", b"_.jpg", unicode_path("狗.jpg", b"_.jpg")),
        ("é.jpg", "é.jpg".encode(), unicode_path("old.jpg", b"old.jpg")),
    ],
)
def test_a_zip_s_names_are_read_as_it_states_them(tmp_path, name, written, extra):
    assert files_under(zip_of(tmp_path, written, extra)) == {name: b"pixels"}


def test_names_in_another_code_page_are_refused_with_a_command_that_works(tmp_path):
    with pytest.raises(LoaderError, match="does not state the encoding") as raised:
        tree.entries(zip_of(tmp_path, "狗.jpg".encode("gbk")))
    words = shlex.split(str(raised.value).partition(": python ")[2])
    subprocess.run([sys.executable, *words], cwd=tmp_path, check=True)
    assert os.listdir(tmp_path / "FOLDER") == ["狗.jpg"]


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_s_names_of_any_length_come_back(tmp_path, kind):
    files = {
        f"{'é' * (length // 2)}/{length:03}.jpg": os.urandom(length) for length in range(2, 150)
    }
    with tarfile.open(tmp_path / "a.tar", "w", format=kind, encoding="utf-8") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    with snapshot.taken():
        assert files_under(str(tmp_path / "a.tar")) == files
