"""Input that is very deep, wide or large once expanded is refused or skipped quickly, by name."""

import gzip
import re
import struct
import sys
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from loader_client import LoaderError
from loader_server import build_store
from loader_server.store.folder import open_store
from tests.support import capped, data, packed
from tests.support.sources import labels_of, store_of

MIB = 1 << 20
PHOTOS = {f"c{at % 2}/{at}.jpg": packed.photo(at) for at in range(4)}


def blank_png(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(bytes(((width + 7) // 8 + 1) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))


def unpacked(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def source_of(path, members):
    return packed.archive(path, members) if path.suffix else unpacked(path, members)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "folder"])
def test_folders_may_be_256_deep(tmp_path, name):
    depth = 257 if name == "folder" else 1500
    deep = source_of(tmp_path / f"deep-{name}", PHOTOS | {"c0/" * depth + "a.jpg": packed.photo(0)})
    with pytest.raises(LoaderError, match=f"{depth} folders deep, past the limit of 256"):
        store_of(deep)
    source = source_of(tmp_path / name, PHOTOS | {"c0/" * 256 + "a.jpg": packed.photo(0)})
    with store_of(source, "--format", "folder") as store:
        assert len(store) == 5


def test_a_glob_finds_deep_shards_once_or_refuses_them(tmp_path):
    packed.shard(tmp_path / "set/0.tar", packed.samples(2))
    packed.shard(tmp_path / "set" / ("a/" * 20) / "1.tar", packed.samples(2, 2))
    (tmp_path / "set/a/back").symlink_to(tmp_path / "set")
    with store_of(tmp_path / "set/**/*.tar") as store:
        assert len(store) == 4
    (tmp_path / "set" / ("a/" * 257)).mkdir(parents=True)
    with pytest.raises(LoaderError, match="257 folders deep"):
        store_of(tmp_path / "set/**/*.tar")


@pytest.mark.parametrize(
    ("name", "form", "opener", "closer"),
    [
        ("a.jsonl", '{"file_name": "0.jpg", "x": %s}\n{"file_name": "0.jpg"}', "[", "]"),
        ("a.json", '[{"file_name": "0.jpg", "x": %s}]', '{"a":', "}"),
        ("a.yaml", "train: .\nnames: %s", "[", "]"),
        ("a.xml", "<dataset><image file='0.jpg'>%s</image></dataset>", "<box>", "</box>"),
    ],
)
def test_deep_nesting_is_read_or_refused(tmp_path, name, form, opener, closer):
    (tmp_path / "0.jpg").write_bytes(packed.photo(0))
    # A value that can just be parsed may be too deep for what follows.
    limit = sys.getrecursionlimit()
    near = range(limit - 100, limit, 10) if "json" in name else ()
    for depth in [*near, 100_000]:
        (tmp_path / name).write_text(form % f"{opener * depth}1{closer * depth}")
        try:
            labels_of(tmp_path / name)
            assert depth in near
        except LoaderError as error:
            cause = re.search("too deep|recursion depth|limit of 256|the column x", str(error))
            assert cause and name in str(error)


@pytest.mark.parametrize(("key", "size"), [("image", (150_000_000, 1)), ("mask", (1, 1_000_001))])
@pytest.mark.parametrize("way", ["a.tar", "list", "python"])
def test_a_side_past_the_limit_is_skipped_and_named(tmp_path, size, way, key):
    good = dict.fromkeys(("image", "mask"), blank_png(8, 8))
    samples = [good, good | {key: blank_png(*size)}, good]
    members = {f"{at}.{x}.png": y for at, own in enumerate(samples) for x, y in own.items()}
    if way == "python":
        samples[1][key] = np.broadcast_to(np.uint8(0), size[::-1])
        samples[2] = good | {key: Image.new("1", size)}
        build_store([*samples, good], tmp_path / "store")
        store = open_store(tmp_path / "store")
    elif way == "list":
        rows = ["image,mask", *(f"{at}.image.png,{at}.mask.png" for at in range(3))]
        store = store_of(data.listing(unpacked(tmp_path, members), rows, "a.csv"))
    else:
        store = store_of(packed.archive(tmp_path / way, members))
    with store:
        said = str(store.problems()[0])
        assert len(store) == 2 and f"has {size[0]} x {size[1]} pixels, past the limit" in said
        assert ("sample 1" if way == "python" else f"1.{key}.png") in said


@pytest.mark.parametrize("size", [(1_000_000, 1), (1, 1_000_000)])
@pytest.mark.parametrize("encoding", ["auto", "blocks", "jpeg"])
def test_the_longest_side_is_built(tmp_path, size, encoding):
    folder = unpacked(tmp_path, dict.fromkeys(("a.png", "b.png"), blank_png(*size)))
    file = data.listing(folder, ["image,mask", "a.png,b.png"], "a.csv")
    with store_of(file, "--encoding", encoding) as store:
        assert len(store) == 1


@pytest.mark.parametrize("name", ["a.tar", "folder"])
def test_a_sample_that_runs_a_worker_out_of_memory_is_named(tmp_path, name):
    members = {"0.png": blank_png(8, 8), "big.png": blank_png(14_000, 14_000)}
    source = source_of(tmp_path / name, members)
    kind = "webdataset" if name == "a.tar" else "images"
    status, said = capped.build(source, "--format", kind, "--max-side=64")
    assert status == 1 and re.search(rf"{source}(/|:2: )big.png. Out of memory", said)


def long_line(file, start):
    """A sparse file is quick to make. Its start is text, as a list's kind is told by that."""
    with open(file, "wb") as out:
        out.write(start + b"a" * 5 * MIB)
        out.truncate(1 << 30)
    return file


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.txt", b"0.jpg 1\n"), ("a.jsonl", b'{"file_name": "0.jpg"}\n{"file_name": "')],
)
def test_a_huge_line_on_disk_is_refused_by_its_start(tmp_path, name, start):
    status, said = capped.build(long_line(tmp_path / name, start))
    assert status == 2 and f"{name}:2: the line is past the limit of 1 MiB" in said


def zip_of(file, name, start, piece, count):
    """Write one member of `count` such pieces, each of which is compressed only once."""
    packer = zlib.compressobj(wbits=-15)
    first, each = (packer.compress(x) + packer.flush(zlib.Z_FULL_FLUSH) for x in (start, piece))
    with zipfile.ZipFile(file, "w") as out:
        out.writestr(name, first + each * count + packer.flush())
        info = out.getinfo(name)
        info.compress_type, info.file_size = zipfile.ZIP_DEFLATED, len(start) + len(piece) * count
    return file


@pytest.mark.parametrize(
    ("name", "piece", "message"),
    [
        ("a.txt", b"a", "a.zip/a.txt:2: the line is past the limit of 1 MiB"),
        ("a.json", b" ", "a.zip/a.json expands from"),
    ],
)
def test_a_huge_line_in_a_zip_is_refused(tmp_path, name, piece, message):
    start = b"0.jpg 1\n" if name == "a.txt" else b"[{"
    status, said = capped.build(zip_of(tmp_path / "a.zip", name, start, piece * MIB, 1024) / name)
    assert status == 2 and message in said


def test_a_long_list_is_read_whole_whatever_its_start_is_cut_at(tmp_path):
    (tmp_path / "0.jpg").write_bytes(packed.photo(0))
    file = data.listing(tmp_path, ["image,caption", *["0.jpg," + "猫" * 300_000] * 6], "a.csv")
    for flags in ([], ["--assume", "encoding=utf-8"]):
        assert len(labels_of(file, "--column", "caption=text", *flags).samples) == 6


@pytest.mark.parametrize(
    ("kind", "count", "mebibytes", "message"),
    [
        ("webdataset", 1, 3072, "0.jpg has 3.00 GiB, past the limit of 2 GiB for a member"),
        ("webdataset", 1, 1024, "for 0.jpg alone, expands from"),
        ("images", 2000, 32, "past the limit of 1.00 GiB plus 200 times its size"),
    ],
)
def test_a_gzipped_tar_that_expands_hugely_is_refused(tmp_path, kind, count, mebibytes, message):
    zeros = gzip.compress(bytes(MIB)) * mebibytes
    with open(tmp_path / "a.tgz", "wb") as out:
        for at in range(count):
            member = tarfile.TarInfo(f"{at}.jpg")
            member.size = mebibytes * MIB
            out.write(gzip.compress(member.tobuf()) + zeros)
        out.write(gzip.compress(bytes(1024)))
    status, said = capped.build(tmp_path / "a.tgz", "--format", kind)
    assert status == 2 and message in said
