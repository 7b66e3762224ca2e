"""A bad sample is skipped and named. A bad shard is an error, and never a smaller data set."""

import gzip
import random
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import pytest

from loader_client import LoaderError
from loader_server.sources.reading import webdataset
from loader_server.storage import objects
from tests.support import data, packed
from tests.support.sources import store_of

GOOD = [(f"{at}.{x}", y) for at in range(8) for x, y in (("jpg", packed.photo(at)), ("cls", b"1"))]


def problems(source, *words):
    with store_of(source, *words) as store:
        assert bool(store.description.of_skipped) == bool(store.problems())
        return len(store), [str(each) for each in store.problems()]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"x.cls": b"1"}, "x.cls has no image"),
        ({"x.jpg": b"junk", "x.cls": b"1"}, "x.jpg is no image"),
        ({"x.jpg": packed.photo(0), "x.cls": b"1", "x.json": b"{"}, "x.json is not whole JSON"),
        ({"x.jpg": packed.photo(0), "x.cls": b"\xff"}, "x.cls is not text in UTF-8"),
        (
            {"x.jpg": packed.photo(0), "x.txt": bytes(2**20 + 1)},
            "x.txt is past the limit of 1.0 MiB",
        ),
        ({"../x.jpg": packed.photo(0), "../x.cls": b"1"}, "has '..' in its name"),
        (
            [("x.jpg", packed.photo(0)), ("x.cls", b"1"), ("x.cls", b"2")],
            "x.cls is in its sample twice",
        ),
    ],
)
def test_a_bad_sample_is_reported_with_its_shard_and_member(tmp_path, members, message):
    bad = list(members.items()) if isinstance(members, dict) else members
    leftovers = [("__MACOSX/._0.jpg", b"?"), ("._1.jpg", b"?")]
    file = packed.archive(tmp_path / "a.tar", [*GOOD[:4], *leftovers, *bad, *GOOD[4:]])
    count, (problem,) = problems(file)
    assert count == 8 and problem.startswith(f"{file}:3: ") and message in problem
    with pytest.raises(LoaderError, match="a.tar:3: .*--strict"):
        data.build(file, strict=True)


def test_a_member_past_the_limit_is_passed_over_unread(tmp_path):
    whole, huge = packed.archive(tmp_path / "a.tar", GOOD).read_bytes(), tarfile.TarInfo("big.jpg")
    huge.size = 3 << 30
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(huge.tobuf())
        file.seek(huge.size, 1)
        file.write(whole[: whole.rindex(b"7.cls") + 4 * tarfile.BLOCKSIZE])
    count, (problem,) = problems(tmp_path / "a.tar")
    assert count == 8 and "big.jpg is past the limit of 2.00 GiB" in problem
    count, (problem,) = problems(tmp_path / "a.tar", "--format", "images")
    assert count == 8 and "big.jpg is past the limit of 2 GiB" in problem


@pytest.mark.parametrize("name", ["1.tar", "1.tar.gz", "1.parquet"])
def test_a_shard_that_is_cut_anywhere_is_an_error(tmp_path, name):
    for file in (tmp_path / name.replace("1", "0"), tmp_path / name):
        packed.parquet(file, packed.dataset(8)) if "parquet" in name else packed.archive(file, GOOD)
    whole = file.read_bytes()
    end = len(whole.rstrip(b"\0")) if name == "1.tar" else len(whole)
    cuts = [0, 1, end - 1, *random.Random(0).sample(range(end), 4), *range(512, end, 3584)]
    for cut in cuts:
        file.write_bytes(whole[:cut])
        with pytest.raises(LoaderError, match=f"{name} is cut short or damaged"):
            store_of(tmp_path / "*")


@pytest.mark.parametrize("flags", [[], ["--format", "images"]])
def test_zeros_that_a_download_left_are_no_end(tmp_path, flags):
    whole = packed.archive(tmp_path / "a.tar", GOOD * 4).read_bytes()
    end = len(whole.rstrip(b"\0")) - 3 * tarfile.RECORDSIZE
    for at in [0, *random.Random(0).sample(range(end), 4), *range(512, end, 15872)]:
        (tmp_path / "a.tar").write_bytes(whole[:at].ljust(len(whole), b"\0"))
        with pytest.raises(LoaderError, match="a.tar is cut short or damaged"):
            store_of(tmp_path / "a.tar", *flags)


@pytest.mark.parametrize("blocks", [1, 20, 126, 128, 2048])
def test_the_zeros_that_tar_fills_up_with_are_an_end(tmp_path, blocks):
    for name, content in GOOD:
        (tmp_path / name).write_bytes(content)
    subprocess.run(
        ["tar", "-b", str(blocks), "-cf", "a.tar", *dict(GOOD)], cwd=tmp_path, check=True
    )
    assert problems(tmp_path / "a.tar") == (8, [])


def test_a_bad_header_or_checksum_is_no_end(tmp_path):
    whole = packed.archive(tmp_path / "a.tar", GOOD).read_bytes()
    at, zipped = whole.index(b"5.jpg"), gzip.compress(whole)
    for content in (whole[:at] + b"?" + whole[at + 1 :], zipped[:-8] + bytes(4) + zipped[-4:]):
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(LoaderError, match="a.tar is cut short or damaged"):
            store_of(tmp_path / "a.tar")


def test_a_zip_that_expands_without_end_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        for at in range(5):
            file.writestr(f"{at}.bmp", b"")
            file.getinfo(f"{at}.bmp").file_size = 1 << 30
    with pytest.raises(LoaderError, match="a.zip expands from .* to 5.00 GiB, past the limit"):
        store_of(tmp_path / "a.zip")


def test_null_cells_skip_their_samples(tmp_path):
    import pyarrow
    import pyarrow.parquet

    images = [{"bytes": packed.photo(at), "path": None} for at in range(8)]
    images[1:3] = [None, {"bytes": None, "path": None}]
    rows = pyarrow.table({"image": images, "label": [0, 1, 2, None, 4, 5, 6, 7]})
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet")
    count, found = problems(tmp_path / "a.parquet", "--blank", "skip")
    assert count == 5 and [each.split(":")[1] for each in found] == ["2", "3", "4"]
    assert "has no image" in found[0] and "has no class" in found[2]


@pytest.mark.parametrize(
    ("word", "flags", "message"),
    [
        ("part-{000..002}.tar", [], r"part-002\.tar does not exist"),
        ("none-*.tar", [], "matches no file"),
        ("part-{0..100000}.tar", [], "more than 100000 shards"),
        ("part-{0..999999999999999}.tar", [], "more than 100000 shards"),
        ("part-{000,{0..9999}{0..9999}{0..9999}}.tar", [], "more than 100000 shards"),
        ("part-{000..001}{.tar", [], r"part-000\{\.tar does not exist"),
        ("part-{000..001}-{1..a}.tar", [], r"part-000-\{1\.\.a\}\.tar does not exist"),
        ("labels.csv", ["--list", "part-*.tar"], "labels.csv is no shard.*join behind them"),
        ("part-*.tar", ["--per-image"], "gives no boxes"),
        ("part-*.tar", ["--format", "parquet"], "is no shard of the format parquet"),
    ],
)
def test_shards_that_are_named_wrongly_are_refused(tmp_path, monkeypatch, word, flags, message):
    packed.shards(tmp_path, 2, 2)
    monkeypatch.chdir(tmp_path)
    data.listing(tmp_path, ["a.jpg,1"], "labels.csv")
    with pytest.raises(LoaderError, match=message):
        store_of(word, *flags)


def test_telling_a_lone_tar_s_kind_keeps_no_image(tmp_path):
    members = [(f"{at}.{x}", bytes(1 << 20)) for at in range(20) for x in ("jpg", "png")]
    file = str(packed.archive(tmp_path / "a.tgz", members))
    with objects.Blocks(file, objects.look(file)) as blocks:
        tracemalloc.start()
        try:
            assert webdataset.is_shard(blocks) and tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()


def test_too_many_columns_are_refused_and_a_list_may_hold_as_many(tmp_path):
    import pyarrow.parquet

    cells = {"image": [packed.photo(0)]} | {f"c{at}": [0] for at in range(4096)}
    pyarrow.parquet.write_table(pyarrow.table(cells), tmp_path / "a.parquet")
    with pytest.raises(LoaderError, match="4097 columns.*at most 4096"):
        store_of(tmp_path / "a.parquet")
    cells = {"image": cells["image"], "scores": [[0.5] * 4096]}
    pyarrow.parquet.write_table(pyarrow.table(cells), tmp_path / "a.parquet")
    with store_of(tmp_path / "a.parquet") as store:
        assert store.column("values").shape == (1, 4096)


@pytest.mark.parametrize("first", [0, 2, 10])
def test_members_that_are_no_neighbours_are_refused(tmp_path, first):
    members = [(name.replace("cls", "txt"), content) for name, content in GOOD]
    apart = members[:first] + members[first::2] + members[first + 1 :: 2]
    with pytest.raises(LoaderError, match="txt is no neighbour.*tar --sort=name"):
        store_of(packed.archive(tmp_path / "a.tar", apart), "--format", "webdataset")


def test_a_duplicate_key_skips_only_the_later_samples_even_alone_in_a_later_shard(tmp_path):
    packed.archive(tmp_path / "0.tar", GOOD)
    packed.archive(tmp_path / "1.tar", GOOD[:2] * 3)
    count, found = problems(tmp_path / "*.tar")
    assert count == 9 and len(found) == 2 and "1.tar:2: 0.jpg is in its sample twice" in found[0]


def test_a_key_that_comes_again_later_is_a_further_sample_as_in_webdataset(tmp_path):
    assert problems(packed.archive(tmp_path / "a.tar", GOOD * 2)) == (16, [])


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_in_a_shard_are_read_and_one_to_nothing_is_skipped(tmp_path, mode):
    for name, content in GOOD:
        (tmp_path / name).write_bytes(content)
    for name in "1.jpg", "2.jpg", "3.jpg":
        (tmp_path / name).unlink()
    (tmp_path / "1.jpg").hardlink_to(tmp_path / "0.jpg")
    (tmp_path / "2.jpg").symlink_to("7.jpg")
    (tmp_path / "3.jpg").symlink_to("../7.jpg")
    with tarfile.open(tmp_path / "a.tar", mode) as archive:
        for name, _ in GOOD:
            archive.add(tmp_path / name, name)
    with store_of(tmp_path / "a.tar") as store:
        pixels = data.render(store, [data.ops.Resize((8, 8))])["image"].tolist()
        assert "a.tar:4: 3.jpg is a link out of the tar" in str(*store.problems())
    assert [pixels.index(image) for image in pixels] == [0, 0, 2, 3, 4, 5, 2]


def test_a_missing_library_gets_the_line_that_installs_it(tmp_path):
    code = "import sys; sys.modules['fsspec'] = None; import loader_server.cli.main as m; m.run()"
    command = [sys.executable, "-c", code, "build", "--list", "s3://b/a.tar"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2 and ended.stderr.strip().endswith("pip install s3fs")
