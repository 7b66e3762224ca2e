"""Release 1's code, from the history, works with today's: as a client, a server, and a builder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_client.ops._base import to_plain
from loader_server import build_store
from loader_server.store import folder as folders
from tests.support import data, released, servers
from tests.support.servers import digests

RELEASE = "c16d0f0"
TRAINER = """
import sys, loader_client
from loader_client import ZmqDataset, ops
assert loader_client.__file__.startswith(sys.argv[2])
chain = [ops.RandomResizedCrop(32), ops.Normalize(0.5, 0.2)]
with ZmqDataset(sys.argv[1], chain, batch_size=3, shuffle=True) as ds:
    for batch in [*ds, *ds]:
        print(*(f"{key}={value.numpy().tobytes().hex()}" for key, value in batch.items()))
"""
RENDERER = """
import json, pathlib, sys, numpy
from loader_client.ops._base import from_plain
from tests.support import data
for number, (folder, chain) in enumerate(json.loads(sys.argv[1])):
    batch = data.render(pathlib.Path(folder), from_plain(chain), seed=number)
    numpy.savez(f"{sys.argv[2]}/{number}.npz", **batch)
"""
# None shrinks more than 3 times, from where release 1's weights drifted.
CHAINS = [
    [ops.RandomResizedCrop(37), ops.RandomHorizontalFlip(), data.NORMALIZE],
    [ops.Resize((5, 31), "nearest"), ops.ToBGR()],
    [ops.Resize((33, 40)), ops.ColorJitter(0.4, 0.4, 0.4, 0.1), ops.RandomErasing()],
    [ops.Resize((60, 60)), ops.RandomAffine(30, (0.1, 0.1), (0.6, 1.2)), ops.GaussianBlur(3)],
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[1]
    archive = subprocess.run(["git", "-C", root, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("the checkout has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def within(release):
    return {"cwd": release, "env": os.environ | {"PYTHONPATH": f"{release}:{release / 'client'}"}}


def built_by(release, file, *flags):
    result = servers.run("build", "--list", file, "--workers=1", *flags, **within(release))
    assert result.returncode == 0, result.stderr


def masks(folder):
    for at in range(6):
        data.save(folder / f"{at}.jpg", data.picture(at, 40, 30))
        data.save(folder / f"{at}.png", (data.picture(at, 40, 30)[..., 0] > 128) * np.uint8(255))
    return data.listing(folder, [f"{at}.jpg {at}.png" for at in range(6)])


def test_its_client_gets_todays_batches_without_the_keys_that_it_would_refuse(
    release, serve, tmp_path
):
    samples = [
        {"image": data.picture(at, 40, 30), "label": at, "caption": "a", "visit": at}
        for at in range(7)
    ]
    address = serve(
        "--store", build_store(samples, tmp_path / "s", workers=1), "--workers=1"
    ).address
    chain = [ops.RandomResizedCrop(32), ops.Normalize(0.5, 0.2)]
    with (
        servers.python(TRAINER, address, release, **within(release)) as trainer,
        ZmqDataset(address, chain, batch_size=3, shuffle=True) as ds,
    ):
        keys = ("image", "label", "index", "affine", "is_padding")
        wanted = [
            f"{key}={each[key].numpy().tobytes().hex()}" for each in [*ds, *ds] for key in keys
        ]
        assert trainer.communicate()[0].split() == wanted


def test_its_server_gives_todays_client_todays_batches(release, serve, tmp_path, faces_address):
    file, remote = data.faces(tmp_path, 50), servers.free_address()
    local = f"ipc://{os.environ['XDG_RUNTIME_DIR']}/old"
    serve("--list", file, "--workers=1", "--bind", local, "--bind", remote, **within(release))
    options = {"batch_size": 9, "shuffle": True}
    with ZmqDataset(faces_address, data.FACE_OPS, **options) as ds:
        wanted, info = digests(ds, 2), ds.info
    for address in (local, remote):
        with ZmqDataset(address, data.FACE_OPS, **options) as ds:
            assert digests(ds, 2) == wanted and ds.info == info
            assert ds.paths([3]) == ["images/3.jpg"]
    assert local in servers.run("status").stdout


def test_its_stores_and_todays_give_the_bytes_that_it_gave(release, tmp_path):
    twins = {released.unpack(file, tmp_path / file.stem): None for file in released.FORMAT_1}
    for name, make, options in [
        ("faces", lambda folder: data.faces(folder, 6), {}),
        ("photos", lambda folder: data.photos(folder, 6), {"encoding": "jpeg", "max_side": 70}),
        ("masks", masks, {"encoding": "original"}),
    ]:
        file, folder = make(tmp_path / name), tmp_path / f"{name}.store"
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        built_by(release, file, "--store", folder, *flags)
        twins[folder] = data.build(file, **options)
    cases = [(folder, chain) for folder in twins for chain in CHAINS]
    cases += [(tmp_path / "faces.store", [*data.FACE_OPS, ops.Heatmaps(9, 1.5)])]
    cases += [
        (tmp_path / "photos.store", [*data.RICH, ops.RandomChoice([ops.MixUp(), ops.CutMix()])])
    ]
    cases += [(tmp_path / "masks.store", [ops.RandomResizedCrop(19), ops.OneHotMask(2)])]
    plain = json.dumps([(str(folder), to_plain(chain)) for folder, chain in cases])
    subprocess.run([sys.executable, "-c", RENDERER, plain, tmp_path], check=True, **within(release))
    for number, (folder, chain) in enumerate(cases):
        with np.load(tmp_path / f"{number}.npz") as then:
            for store in filter(None, (folder, twins[folder])):
                now = data.render(store, chain, seed=number)
                assert list(now) == list(then)
                for key in then:
                    assert np.asarray(now[key]).tobytes() == then[key].tobytes(), (
                        folder,
                        chain,
                        key,
                    )


@pytest.mark.parametrize("in_cache", [True, False])
@pytest.mark.parametrize(
    "make", [lambda folder: data.faces(folder, 6), masks], ids=["faces", "masks"]
)
def test_a_list_with_its_store_is_read_again_and_the_pixels_are_reused(
    release, tmp_path, make, in_cache
):
    file, folder = make(tmp_path / "data"), None if in_cache else tmp_path / "store"
    built_by(release, file, *["--store", folder] * (not in_cache))
    (old,) = tmp_path.rglob("data.mdb")
    reader, before, done = folders.open_store(old.parent), old.read_bytes(), []
    with data.build(file, folder, data.counting(done)) as store:
        assert not done and store.manifest
        assert store.fingerprint == data.build(file, tmp_path / "anew").fingerprint
    folders.open_store(old.parent, reader.fingerprint).close()
    reader.close()
    if in_cache:
        assert old.read_bytes() == before and store.folder != old.parent
        assert "format 2 has superseded it" in servers.run("clean").stdout
    else:
        refused = servers.run("build", "--list", file, "--store", folder, **within(release))
        assert "did not make" in refused.stderr
    assert not list(tmp_path.rglob("*data.mdb")) + list(tmp_path.rglob("superseded/*"))


def test_a_cached_store_that_it_misread_is_corrected(release, tmp_path):
    data.photos(tmp_path, 2)
    rows = ["file,bbox_left,bbox_top,bbox_w,bbox_h", "images/0.jpg,5,6,10,20"]
    built_by(release, file := data.listing(tmp_path, rows))
    with folders.open_store(next(tmp_path.rglob("data.mdb")).parent) as misread:
        assert "box" not in misread.schema.names
    with ZmqDataset(file, server_args=["--workers=1"]) as ds:
        assert next(iter(ds))["box"].tolist() == [[5, 6, 15, 26]]


def test_a_copy_over_its_store_while_that_is_read_is_an_error(tmp_path):
    first, other = (released.unpack(file, tmp_path / file.stem) for file in released.FORMAT_1[:2])
    first, other = sorted((first, other), key=lambda each: (each / "data.mdb").stat().st_size)
    with folders.open_store(first) as store:
        rows = store.rows(np.arange(1))
        store.check_unchanged(rows)
        shutil.copyfile(other / "data.mdb", first / "data.mdb")
        with pytest.raises(LoaderError, match="overwritten"):
            store.check_unchanged(rows)
