"""Zeros in a tar are an error or a named skip, and never other samples."""

import random
import subprocess

import numpy as np
import pytest

from loader_client import LoaderError
from loader_server.codecs import images, renditions
from loader_server.codecs.codec import BadImage
from loader_server.codecs.settings import Settings
from tests.support import packed
from tests.support.sources import store_of

PAGE, RAW = 4096, Settings("raw", False, 90, 0, 0, 1)


def members_of(seed, as_shard):
    """Some are smaller than a page, and some span several."""
    rng, members = np.random.default_rng(seed), []
    for at in range(14):
        side, kind = rng.choice([4, 4, 4, 110]), rng.choice(["png", "jpeg"])
        image = packed.encoded(rng.integers(0, 256, (side // 2, side * 2, 3), np.uint8), kind)
        members.append((f"{at}.{kind}" if as_shard else f"c{at % 2}/{at}.{kind}", image))
        if as_shard:
            text = b"A photo of it. " * rng.choice([1, 1, 700])
            members += [(f"{at}.cls", b"%d" % (at % 3)), (f"{at}.txt", text)]
    return members


@pytest.mark.parametrize(
    ("seed", "kind", "name"),
    [(0, "webdataset", "a.tar"), (1, "folder", "a.tar"), (1, "webdataset", "a.tar.gz")],
)
def test_any_zeroed_page_is_an_error_a_named_skip_or_harmless(tmp_path, seed, kind, name):
    members, file = members_of(seed, kind == "webdataset"), tmp_path / name
    # A hole within the last record can leave, byte for byte, a whole tar of fewer members.
    shorter = {packed.archive(file, members[:-n]).read_bytes() for n in range(1, 12)}
    whole, rng = packed.archive(file, members).read_bytes(), random.Random(seed)
    with store_of(file, "--format", kind) as store:
        wanted, count = store.fingerprint, len(store)
    holes = [(at, PAGE) for at in range(0, len(whole), PAGE)]
    holes += [(rng.randrange(0, len(whole), PAGE), rng.randint(2, 6) * PAGE) for _ in range(4)]
    for at, length in holes:
        file.write_bytes(holed := (whole[:at] + bytes(length) + whole[at + length :])[: len(whole)])
        try:
            store = store_of(file, "--format", kind)
        except LoaderError as error:
            assert name in str(error)
            continue
        with store:
            named = len(store.problems())
            is_told = named and len(store) + named == count
            assert is_told or store.fingerprint == wanted or holed in shorter, (at, length)


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_tars_that_were_put_end_to_end_are_refused_with_advice_that_works(tmp_path, name):
    members = [
        (f"{at}.{x}", y) for at in "ab" for x, y in (("jpg", packed.photo(0)), ("cls", b"1"))
    ]
    file = tmp_path / name
    file.write_bytes(
        b"".join(packed.archive(file, members[n : n + 2]).read_bytes() for n in (0, 2))
    )
    with pytest.raises(LoaderError, match="zeros in place of a member.*`tar -xif`.*--sort=name"):
        store_of(file)
    advice = f"mkdir all && tar -xif {name} -C all && tar --sort=name -cf b.tar all"
    subprocess.run(advice, shell=True, cwd=tmp_path, check=True)
    with store_of(tmp_path / "b.tar") as store:
        assert len(store) == 2


def test_a_zeroed_end_is_seen_where_the_writer_fills_no_record(tmp_path):
    """Go's tars end right after their marker."""
    members = [(f"{at}.{x}", y) for at in range(8) for x, y in (("jpg", b"?"), ("cls", b"1"))]
    members[::2] = [(name, packed.photo(0)) for name, _ in members[::2]]
    whole = packed.archive(tmp_path / "a.tar", members).read_bytes()
    end = whole.rindex(b"7.cls") + 4 * 512
    (tmp_path / "a.tar").write_bytes(whole[: whole.index(b"7.jpg")].ljust(end, b"\0"))
    with pytest.raises(LoaderError, match="a.tar is cut short or damaged"):
        store_of(tmp_path / "a.tar")


@pytest.mark.parametrize("ending", ["cls", "txt", "json"])
def test_a_zeroed_label_is_no_label(tmp_path, ending):
    own = {"jpg": packed.photo(0), "cls": b"cat", "txt": b"A cat", "json": b'{"age": 3}'}
    members = {f"{at}.{x}": content for at in range(4) for x, content in own.items()}
    members[f"1.{ending}"] = bytes(len(own[ending]))
    with store_of(packed.archive(tmp_path / "a.tar", members)) as store:
        assert len(store) == 3 and f"1.{ending} is not" in str(*store.problems())


def test_a_hole_in_a_jpeg_is_told_from_padding():
    def decode(file):
        return renditions.of_picture(file, images.read_header(file), 1, [], RAW)[0][0].data

    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    whole = packed.encoded(noise)
    comment = b"\xff\xfe\x10\x02" + bytes(PAGE)
    padded = whole[:2] + comment + whole[2:-2] + bytes(PAGE) + whole[-2:] + bytes(PAGE)
    assert np.array_equal(decode(padded), decode(whole))
    # More zeros than there was data leave libjpeg with bytes to spare, of which it only warns.
    with pytest.raises(BadImage, match="has a hole"):
        decode(whole[:PAGE] + bytes(8 * PAGE) + whole[2 * PAGE :])
