"""Sources and stores in a real S3 server on loopback, with faults put in."""

import secrets

import fsspec.asyn
import numpy as np
import pytest

from loader_client import ZmqDataset
from loader_client.protocol import paths, urls
from loader_server.storage import remote
from loader_server.store import folder as folders
from loader_server.store import publishing
from tests.support import buckets, data, packed, servers
from tests.support.data import PHOTO_OPS


@pytest.fixture(scope="module")
def endpoint():
    fsspec.asyn.get_loop()  # It keeps two sockets, which no test must be blamed for.
    with buckets.running() as address:
        yield address


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    for name, value in buckets.environment(endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(remote, "_busy_until", {})
    own = buckets.Bucket(endpoint, f"b{secrets.token_hex(4)}")
    yield own
    own.faults()


def run(*flags):
    ended = servers.call(*flags)
    return ended.returncode, ended.stderr


def fingerprint(source, folder, *flags):
    status, said = run("build", "--list", source, "--store", folder, *flags)
    assert status == 0, said
    with folders.open_store(folder) as store:
        return store.fingerprint


def fault(method, part, action, **counts):
    return {"method": method, "part": part, "action": action, **counts}


def gets(log):
    return [path.rpartition("/")[2] for method, path, _ in log if method == "GET"]


def test_every_source_gives_its_local_store_through_faults(tmp_path, bucket):
    here = tmp_path / "data"
    packed.shards(here / "tars", 5, 3)
    packed.parquet(here / "hub/train-0.parquet", packed.dataset(9))
    packed.files(here / "my files", 17)
    packed.archive(here / "a.zip", packed.contents(here / "my files"))
    bucket.put(here)
    for name in ("tars/*.tar", "hub", "a.zip/train.txt", "my files/train.txt"):
        bucket.faults(
            *(fault(method, "", "503", hit=2) for method in ("GET", "LIST", "HEAD")),
            *(
                fault(method, "", "cut", hit=2, skip=skip)
                for method, skip in (("GET", 0), ("LIST", 1))
            ),
        )
        with data.build(here / name) as store:
            assert fingerprint(f"{bucket.url}/{name}", tmp_path / "store") == store.fingerprint


def test_shards_are_read_once_and_then_only_looked_at(tmp_path, bucket):
    noise = np.random.default_rng(0).integers(0, 256, (3, 40, 99, 99, 3), np.uint8)
    for at, images in enumerate(noise):
        rows = [{"__key__": f"{k}", "ppm": x} for k, x in enumerate(images)]
        size = packed.shard(tmp_path / f"data/{at}.tar", rows).stat().st_size
    bucket.put(tmp_path / "data")
    bucket.faults()
    fingerprint(f"{bucket.url}/{{0..1}}.tar", tmp_path / "store")
    assert sum(count for method, _, count in bucket.faults() if method == "GET") == 2 * size
    fingerprint(f"{bucket.url}/{{0..1}}.tar", tmp_path / "store")
    assert [method for method, _, _ in bucket.faults()] == ["HEAD"] * 2
    fingerprint(f"{bucket.url}/*.tar", tmp_path / "store")
    assert set(gets(bucket.faults())) == {"0.tar", "2.tar"}  # The first samples set the fields.


def test_what_cannot_be_reached_is_an_error(tmp_path, bucket, monkeypatch):
    packed.shards(tmp_path / "data", 5, 2)
    packed.files(tmp_path / "data", 6)
    bucket.put(tmp_path / "data")
    for name, faulty, message in (
        ("*.tar", fault("LIST", "", "503", skip=1), "in 7 tries"),
        ("train.txt", fault("GET", "00004.jpg", "503"), "00004.jpg cannot be read, in 7 tries"),
        ("*.tar", fault("GET", "part-003", "replace"), "part-003.tar changed while it was being"),
    ):
        bucket.faults(faulty)
        status, said = run("build", "--list", f"{bucket.url}/{name}", "--store", tmp_path / "s")
        assert status == 1 and message in said and not (tmp_path / "s/manifest.json").exists()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    status, said = run("build", "--list", f"{bucket.url}/*.tar")
    assert status == 2 and "access is denied" in said and "AWS_ACCESS_KEY_ID" in said
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers.free_address().replace("tcp", "http"))
    assert "in 7 tries" in run("build", "--list", f"{bucket.url}/*.tar")[1]


def test_a_store_is_published_with_its_manifest_last_and_copied_once(tmp_path, bucket):
    source, url = packed.shards(tmp_path / "data", 4, 3), f"{bucket.url}/my.store"
    bucket.faults(fault("PUT", ".mdb", "503", skip=3))
    assert run("build", "--list", source, "--store", url)[0] == 1
    assert "my.store/manifest.json" not in bucket.names()
    bucket.faults()
    assert run("build", "--list", source, "--store", url)[0] == 0
    puts = [path for method, path, _ in bucket.faults() if method == "PUT"]
    count = sum(key.endswith(".mdb") for key in bucket.names())
    assert puts[-1].endswith("manifest.json") and len(puts) == count - 3 + 2

    bucket.faults(fault("GET", ".mdb", "503", skip=4))
    assert run("check", "--store", url)[0] == 1
    bucket.faults(fault("GET", ".mdb", "cut", hit=1))
    with publishing.fetch(url) as copy, data.build(source) as local:
        assert np.array_equal(*(data.levels(store, PHOTO_OPS[:1]) for store in (copy, local)))
    assert sum(name.endswith(".mdb") for name in gets(bucket.faults())) == count - 4 + 1
    assert run("build", "--store", url, "--list", source)[0] == 0
    publishing.fetch(url).close()
    assert not any(path.endswith(".mdb") or how == "PUT" for how, path, _ in bucket.faults())


def test_a_damaged_copy_is_refused_and_other_files_are_left_alone(tmp_path, bucket):
    source, url = packed.shards(tmp_path / "data", 1, 3), f"{bucket.url}/store"
    assert run("build", "--list", source, "--store", url)[0] == 0
    bucket.faults(fault("HEAD", ".mdb", "replace", hit=1))
    status, said = run("check", "--store", url)
    assert status == 2 and "fails its checksum" in said
    bucket.put(tmp_path / "data", "theirs/")
    assert "did not make" in run("build", "--list", source, "--store", f"{bucket.url}/theirs")[1]


def shards_in(bucket):
    return {key.rpartition("/")[2] for key in bucket.names() if key.endswith(".mdb")}


@pytest.mark.parametrize("damage", ["fails its checksum", "is missing"])
def test_check_reads_the_url_despite_a_copy_and_publishing_mends_it(tmp_path, bucket, damage):
    url = f"{bucket.url}/store"
    with data.build(packed.files(tmp_path / "data", 3)) as store:
        publishing.publish(store, url)
        publishing.fetch(url).close()
        place = {"Bucket": bucket.name, "Key": f"store/shards/{store.files()[1].name}"}
        whole = store.files()[1].read_bytes()
    with bucket.client() as client:
        client.delete_object(**place)
        if damage != "is missing":
            client.put_object(**place, Body=whole[::-1])
        status, said = run("check", "--store", url)
        assert status == 2 and f"{damage}. Publish it again" in said
        said = run("build", "--list", tmp_path / "data/train.txt", "--store", url)[1]
        assert "1 new shards" in said and client.get_object(**place)["Body"].read() == whole


def test_fetching_mends_a_damaged_copy_with_only_the_damaged_shard(tmp_path, bucket):
    with data.build(packed.files(tmp_path / "data", 3)) as store:
        publishing.publish(store, url := f"{bucket.url}/store")
    with publishing.fetch(url) as copy:
        files = copy.files()
    for file in files:
        bucket.faults()
        with file.open("r+b") as opened:
            opened.write(b"damage")
        with publishing.fetch(url) as copy:
            copy.verify_files()
        assert gets(bucket.faults()) == ["manifest.json", file.name]


def test_old_shards_are_deleted_and_a_copy_under_way_takes_the_new_version(
    tmp_path, bucket, monkeypatch
):
    file, url = packed.files(tmp_path / "data", 9), f"{bucket.url}/store"
    assert run("build", "--list", file, "--store", url)[0] == 0
    manifest_at, before = publishing.manifest_at, shards_in(bucket)

    def then_published_anew(url):
        monkeypatch.setattr(publishing, "manifest_at", manifest_at)
        manifest = manifest_at(url)
        file.write_text("".join(file.read_text().splitlines(True)[1:]))
        assert run("build", "--list", file, "--store", url)[0] == 0
        return manifest

    monkeypatch.setattr(publishing, "manifest_at", then_published_anew)
    with publishing.fetch(url) as copy:
        assert len(copy) == 8 and copy.listing.pixels[0].file_name not in before
        assert shards_in(bucket) == {each.name for each in copy.files()}


def test_publishing_needs_no_right_to_delete_and_notices_a_deleted_shard(tmp_path, bucket):
    file, url = packed.files(tmp_path / "data", 3), f"{bucket.url}/store"
    assert run("build", "--list", file, "--store", url)[0] == 0
    packed.files(tmp_path / "data", 2)
    bucket.faults(fault("DELETE", "", "403"), fault("POST", "", "403"))
    status, said = run("build", "--list", file, "--store", url)
    assert status == 0 and "still holds shards of earlier versions" in said
    packed.files(tmp_path / "data", 4)
    bucket.faults(fault("PUT", ".mdb", "drop", hit=1))
    status, said = run("build", "--list", file, "--store", url)
    assert status == 1 and "were deleted while it was being published" in said


def test_a_signed_query_is_in_no_store_log_or_status(tmp_path, bucket):
    packed.shard(tmp_path / "data/a.tar", packed.samples(4))
    bucket.put(tmp_path / "data")
    with bucket.client() as client:
        signed = client.generate_presigned_url(
            "get_object", {"Bucket": bucket.name, "Key": "a.tar"}
        )
    with (
        servers.Server("--list", signed, "--workers=1") as server,
        ZmqDataset(signed, PHOTO_OPS) as ds,
    ):
        shown = [server.log(), repr(ds), servers.call("status", "--json").stdout]
        assert len(ds.dataset) == 4 and urls.public(signed) in shown[-1]
        files = [*paths.cache_home().rglob("*"), *paths.runtime_folder().iterdir()]
        shown += [file.read_text("latin-1") for file in files if file.is_file()]
    bucket.faults(fault("GET", "", "503"), fault("HEAD", "", "503"))
    shown += [run("build", "--list", signed)[1]]
    shown += [run("build", "--list", f"s3://{buckets.KEY}:a/b@{bucket.name}/a.tar")[1]]
    assert "Signature" in signed and not any(buckets.KEY in x or "Signature" in x for x in shown)


def test_a_bucket_that_may_not_be_listed_gives_what_is_named(tmp_path, bucket):
    here = tmp_path / "data"
    packed.shards(here, 2, 3)
    listed = packed.files(here / "set", 20)
    for name in ("100%", "a%20b", "a#1", "what?", "a+b"):
        (here / f"set/{name}.jpg").write_bytes(packed.photo(1))
        listed.write_text(f"{listed.read_text()}{name}.jpg 1\n")
    data.build(listed, here / "my.store").close()
    bucket.put(here)
    bucket.faults(fault("LIST", "", "403"), *(fault(x, "", "hide") for x in ("HEAD", "GET")))
    for name in ("set/train.txt", "part-{000..001}.tar"):
        with data.build(here / name) as store:
            assert fingerprint(f"{bucket.url}/{name}", tmp_path / "store") == store.fingerprint
    with ZmqDataset(f"{bucket.url}/my.store", server_args=["--workers=1"]) as ds:
        assert ds.num_samples == 25
    assert "cannot be listed: access is denied" in run("build", "--list", f"{bucket.url}/*.tar")[1]


def test_a_bucket_s_retry_after_is_heeded(bucket):
    bucket.faults(fault("HEAD", "", "wait"))
    assert "asks us to wait for 3600 s" in run("build", "--list", f"{bucket.url}/a.tar")[1]
