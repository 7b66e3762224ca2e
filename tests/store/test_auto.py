"""The default store: exact wherever a chain has no random scale or angle, and quick elsewhere."""

import shutil

import numpy as np
import pytest
from PIL import Image

from loader_client import LoaderError, ops
from loader_server import build_store, machine
from loader_server.codecs import blocks, jpeg, table
from loader_server.sources.spec import ListSpec
from loader_server.store import folder as folders
from loader_server.store import survey
from tests.support import data, packed

FILES = jpeg.JPEG_FILE.number, table.IMAGE_FILE.number


@pytest.fixture(params=["small", "large"])
def is_large(request, monkeypatch):
    """Copies are of 64 and 256 px here, so that the photos can be small."""
    monkeypatch.setattr(survey, "_CLASS_SIDES", (64, 256))
    monkeypatch.setattr(survey, "_OTHER_SIDES", (256, 0))
    monkeypatch.setattr(survey, "RAW_BUDGET", 1 if request.param == "large" else 1 << 30)
    return request.param == "large"


large = pytest.mark.parametrize("is_large", ["large"], indirect=True)


def photos(folder, *sizes, ending="jpg"):
    return [
        data.save(folder / f"{at}.{ending}", data.picture(at, *size, grain=3))
        for at, size in enumerate(sizes)
    ]


def classed(files):
    return data.listing(files[0].parent, [f"{file.name} 0" for file in files])


def chosen(store, chain, index=0, count=64):
    """The blob that each of some draws reads, and their windows."""
    maker = data.renderer(store, chain, count)
    inputs = maker.prepare(0, 0, np.arange(count), np.full(count, index)).inputs
    return inputs.blobs["image"], inputs._windows


@pytest.mark.parametrize("way", ["list", "shards", "build_store"])
def test_a_fixed_chain_gets_the_originals_pixels(tmp_path, is_large, way):
    files = photos(tmp_path, (60, 50), (200, 150), (700, 500))
    if way == "build_store":
        store = folders.open_store(build_store([(x, 0) for x in files], tmp_path / "s", workers=1))
    elif way == "shards":
        samples = [{"__key__": x.stem, "jpg": x.read_bytes(), "cls": b"0"} for x in files]
        store = data.build(packed.shard(tmp_path / "shards/0.tar", samples))
    else:
        store = data.build(classed(files))
    assert store.description.settings.encoding == ("blocks" if is_large else "raw")
    for at, file in enumerate(files):
        image = Image.open(file)
        assert np.array_equal(data.levels(store, [], [at])[0], image)
        ours = data.levels(store, [ops.Resize((24, 24))], [at])[0]
        assert data.psnr(ours, image.resize((24, 24), Image.BILINEAR)) > 50
        assert not np.isin(chosen(store, [ops.RandomResizedCrop(16)], at)[0]["codec"], FILES).any()
    assert (
        chosen(store, [ops.Resize((24, 24))], 1)[0]["codec"] == table.RAW.number
    ).all() != is_large


def test_a_crop_gets_the_smallest_copy_that_it_would_not_enlarge(tmp_path, is_large):
    store = data.build(classed(photos(tmp_path, (700, 700), (250, 250))))
    chain = [ops.RandomResizedCrop(40, scale=(0.001, 1))]
    blobs, windows = chosen(store, chain, count=512)
    needed = 700 / windows[:, 4:6].min(axis=1)
    wanted = np.select([needed <= 64, needed <= 256], [64, 256], 700)
    assert blobs["width"].tolist() == wanted.tolist() and set(wanted) == {64, 256, 700}
    # A copy at full size is not shrunk, so it serves any enlargement.
    blobs, _ = chosen(store, [ops.RandomResizedCrop(300)], 1)
    assert (blobs["codec"] == (blocks.COLOUR if is_large else table.RAW).number).all()
    assert data.render(store, chain)["notices"] == []


def test_every_copy_shows_the_same_part_of_its_photo(tmp_path, is_large):
    data.save(tmp_path / "0.jpg", data.picture(0, 901, 603, grain=120)[..., 0], quality=98)
    file, chain = data.listing(tmp_path, ["0.jpg 0"]), [ops.RandomResizedCrop(32, (0.005, 1))]
    exact = data.build(file, encoding="raw", max_side=0)
    ours, wanted = (data.levels(each, chain, [0] * 200) for each in (data.build(file), exact))
    assert min(map(data.psnr, ours, wanted)) > 35


@large
def test_a_lossless_source_never_gets_blocks(tmp_path, is_large):
    blobs = data.records(data.build(classed(photos(tmp_path, (60, 50), (300, 200), ending="png"))))
    blobs = blobs["blobs"][blobs["blobs"]["size"] > 0]
    assert sorted(blobs["codec"]) == [table.RAW.number] * 2 + [table.IMAGE_FILE.number] * 2


def test_a_shrunk_subject_crop_serves_only_a_random_chain(tmp_path, is_large):
    photos(tmp_path, (300, 300))
    rows = [" ".join(["0.jpg", *map(str, (data.FACE * size + 150).ravel())]) for size in (40, 8)]
    listing = data.listing(tmp_path, rows)
    store, exact = data.build(listing, subject_side=64), data.build(listing, encoding="original")
    # The last window ends where the small crop does, so its filter reaches past that.
    for fixed in (ops.CropToLandmarks(12, 1.3), ops.CropToLandmarks(12, 2.5)):
        ours, wanted = (data.levels(each, [fixed]).astype(int) for each in (store, exact))
        assert np.abs(ours - wanted).max() <= 1
    assert np.isin(chosen(store, [ops.CropToLandmarks(12)], 1)[0]["codec"], FILES).all() == is_large
    for side, is_original in ((12, False), (48, True)):
        blobs, _ = chosen(store, [ops.CropToLandmarks(side, 1.3), ops.RandomRotation(9)])
        assert (np.isin(blobs["codec"], FILES) == is_original).all()


def test_a_target_and_a_mask_are_exact_under_a_random_chain(tmp_path, is_large):
    image, target = photos(tmp_path, (700, 500), (700, 500))
    sample = {"image": image, "target_image": target, "mask": np.eye(500, 700, dtype=np.uint8)}
    stores = [
        build_store([sample], tmp_path / name, encoding=name, workers=1) for name in ("auto", "raw")
    ]
    ours, wanted = (data.render(x, [ops.RandomResizedCrop(24)], [0] * 9) for x in stores)
    assert all(np.array_equal(ours[key], wanted[key]) for key in ("target_image", "mask"))
    assert not np.array_equal(ours["image"], wanted["image"])


@large
@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_an_original_stays_a_file_whichever_way_its_tag_is_read(tmp_path, is_large, ending, exif):
    tags = Image.Exif()
    tags[0x0112] = 6
    file = data.save(tmp_path / f"a.{ending}", data.picture(0, 90, 40), exif=tags)
    store = data.build(ListSpec((str(classed([file])),), assume=(f"exif={exif}",)))
    assert data.records(store)["blobs"]["codec"][0, 0] in FILES
    wanted = np.rot90(Image.open(file), -1 if exif == "apply" else 0)
    assert np.array_equal(data.levels(store, [])[0], wanted)


@large
def test_training_reads_no_shard_of_originals(tmp_path, is_large, monkeypatch):
    store = data.build(classed(photos(tmp_path, *[(250, 200)] * 9)), tmp_path / "store")
    ((quick, originals),) = [(shard, shard.originals) for shard in store.listing.pixels]
    monkeypatch.setattr(machine, "usable_memory", lambda: quick.size + originals.size // 2)
    assert store.notes_on_size() == []
    monkeypatch.setattr(machine, "usable_memory", lambda: quick.size)
    assert "Training reads" in store.notes_on_size()[0]
    wanted = data.levels(store, data.PHOTO_OPS[:1])
    with (store.folder / "shards" / originals.file_name).open("r+b") as file:
        file.seek(originals.size // 2)
        file.write(b"damage")
    assert np.array_equal(data.levels(store, data.PHOTO_OPS[:1]), wanted)
    with pytest.raises(LoaderError, match="fail their checksum"):
        data.levels(store, [])


@large
@pytest.mark.parametrize("count", [9, 3], ids=["linked", "copied"])
def test_originals_are_reused_with_their_copies(tmp_path, is_large, count):
    files, done = photos(tmp_path, *[(250, 200)] * 9), []
    first = data.build(classed(files))
    first.close()
    some = data.listing(tmp_path, [f"{at}.jpg 1" for at in range(9 - count, 9)], "some.txt")
    store = data.build(some, None, encoded=done)
    shutil.rmtree(first.folder)
    store.verify_files()
    assert not done
    assert np.array_equal(data.levels(store, []), [Image.open(x) for x in files[9 - count :]])


@large
@pytest.mark.parametrize("way", ["list", "shards"])
def test_a_build_that_would_not_fit_is_refused_with_advice_that_works(
    tmp_path, is_large, monkeypatch, way
):
    files = photos(tmp_path, *[(250, 200)] * 40)

    def source(count):
        if way == "list":
            return classed(files[:count])
        for at in range(0, count, 8):
            if not (tar := tmp_path / f"shards/{at:02}.tar").exists():
                own = files[at : at + 8]
                packed.shard(tar, [{"__key__": x.stem, "jpg": x.read_bytes()} for x in own])
        return tmp_path / "shards/*.tar"

    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: (1 << 40, 0, free))

    with data.build(source(32), tmp_path / "store") as store:
        size = sum(each.size + each.originals.size for each in store.listing.pixels)
    leave(1.1 * size)
    assert len(data.build(source(32), tmp_path / "just")) == 32
    leave(0.7 * size)
    done = []
    with pytest.raises(LoaderError, match="needs about .* --encoding jpeg would need"):
        data.build(source(32), tmp_path / "other", encoded=done, built=done)
    assert not done
    assert len(data.build(source(32), tmp_path / "other", encoding="jpeg")) == 32
    leave(size / 3)
    with pytest.raises(LoaderError, match="needs about") as refusal:
        data.build(source(32), tmp_path / "third")
    assert "blocks" not in str(refusal.value).rpartition("free.")[2]
    assert len(data.build(source(40), tmp_path / "store")) == 40
