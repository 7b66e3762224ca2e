"""Sources behind a real web server on loopback."""

import base64
import email.utils
import json
import os
import threading
import time

import numpy as np
import pytest

from loader_client import LoaderError
from loader_server.storage import remote, secrets, snapshot, tree
from loader_server.storage import web as client
from loader_server.store import cache
from tests.support import data, packed, web


def labels(*urls, **flags):
    with web.build(*urls, **flags) as store:
        return store.column("label").tolist()


def fingerprint(source, **flags):
    with web.build(source, **flags) as store:
        return store.fingerprint


def shard(file, label, count=3):
    return packed.shard(file, [each | {"cls": label} for each in packed.samples(count)])


@pytest.mark.parametrize(
    "habits",
    [
        {"missing": 403},
        {"gzips": "asked"},
        {"gzips": "always"},
        {"gzips": "always", "knows_ranges": False, "version": None},
        {"tells_length": False},
        {"version": None},
        {"before": lambda request: request.command == "HEAD" and (405, {}, b"")},
    ],
    ids=lambda habits: "-".join(habits),
)
def test_every_source_gives_its_local_store(site, habits):
    noise = np.random.default_rng(0).integers(0, 256, (12, 99, 99, 3), np.uint8)
    packed.shard(
        site.folder / "a.tar", [{"__key__": f"{k}", "ppm": x} for k, x in enumerate(noise)]
    )
    packed.parquet(site.folder / "a.parquet", packed.dataset(5))
    packed.files(site.folder / "set/train", 3)
    packed.archive(site.folder / "a.zip", packed.contents(site.folder / "set/train"))
    coco = {
        "images": [{"id": at, "file_name": f"{at:05}.jpg"} for at in range(3)],
        "categories": [{"id": 1, "name": "ant"}],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [2, 2, 9, 9]}],
    }
    (site.folder / "set/instances_train.json").write_text(json.dumps(coco))
    vars(site).update(habits)
    for name in [
        "a.tar",
        "a.parquet",
        "a.zip/train.txt",
        "set/train/train.txt",
        "set/instances_train.json",
    ]:
        assert fingerprint(f"{site.url}/{name}") == fingerprint(site.folder / name), name


def test_a_login_opens_shards_and_lists_and_is_neither_kept_nor_shown(site):
    packed.shards(site.folder, 2, 3)
    packed.files(site.folder / "my files", 3)
    site.before = lambda x: (
        x.headers["Authorization"] != "Basic bWU6aHVudGVyMg==" and (401, {}, b"")
    )
    for name in ("part-{000..001}.tar", "my files/train.txt"):
        with web.build(url := f"http://me:hunter2@{site.host}/{name}") as store:
            assert store.fingerprint == fingerprint(site.folder / name)
            assert b"hunter2" not in b"".join(packed.contents(store.folder).values())
    with pytest.raises(LoaderError, match="access is denied") as refusal:
        web.build(url.replace("hunter2", "hunter3"))
    assert "hunter" not in str(refusal.value)


def test_names_that_need_quoting_give_their_own_files(site):
    names = ["a b", "a%20b", "100%", "a#1", "what?", "a+b", "é", "[1]", "{1}", "a&b=c"]
    (folder := site.folder / "50% [new]").mkdir()
    for at, name in enumerate(names):
        (folder / f"{name}.jpg").write_bytes(packed.photo(at))
    listed = data.listing(folder, ["image,label", *(f"{name}.jpg,1" for name in names)], "a.csv")
    for spelled in ("50%25%20%5Bnew%5D", "50% [new]"):
        assert fingerprint(f"{site.url}/{spelled}/a.csv") == fingerprint(listed)


def test_urls_that_differ_in_their_query_are_other_files(site):
    for part in range(3):
        shard(site.folder / f"{part}.tar", part, 2)
    site.version = "Last-Modified"
    for file in site.folder.iterdir():
        os.utime(file, (1e9, 1e9))
    site.before = lambda request: request.file(f"{request.query[-1:] or 0}.tar")
    urls = [f"{site.url}/get.tar{query}" for query in ("?part=1", "?part=2", "")]
    assert labels(*urls) == [1, 1, 2, 2, 0, 0]
    assert [labels(url) for url in urls] == [[1, 1], [2, 2], [0, 0]]


def test_a_url_that_is_signed_anew_builds_nothing(site):
    shard(site.folder / "a.tar", 1)
    for number in range(2):
        query, built = f"X-Amz-Date={number}&X-Amz-Signature={number}", []
        site.before = lambda request, query=query: request.query != query and (403, {}, b"")
        assert labels(f"{site.url}/a.tar?{query}", built=built) == [1] * 3
        assert built == ([] if number else ["a.tar"])


@pytest.mark.parametrize(
    ("row", "refusal"),
    [
        ("http://HOST/get.jpg?id=N", 404),
        ("http://N:pw@HOST/me.jpg", 401),
        ("http://HOST/N.jpg?X-Amz-Signature=N", 403),
        ("http://HOST/N.jpg?X-Amz-Signature=N", 404),
    ],
)
def test_each_row_is_fetched_with_its_own_secrets_at_each_opening(site, tmp_path, row, refusal):
    def before(request):
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
        number = request.query[-1:] or login[:1].decode()
        return request.file(f"{number:0>5}.jpg") if number else (refusal, {}, b"")

    local, site.before = packed.files(site.folder, 4), before
    rows = [f"{row.replace('HOST', site.host).replace('N', str(at))},{at}" for at in range(4)]
    listed = data.listing(tmp_path, ["image,label", *rows], "a.csv")
    for is_changed in (True, False, True):
        if is_changed:
            (site.folder / "00002.jpg").write_bytes(packed.photo(len(site.asked)))
        secrets._given.clear()  # A later process knows the rows only once it has read the list.
        site.gets()
        with web.build(listed, root=site.url) as store, data.build(local) as own:
            assert np.array_equal(*(data.records(x)["blobs"]["checksum"] for x in (store, own)))
        assert is_changed or len(site.gets()) <= 3  # These are the refused looks.


def test_a_web_server_s_folder_is_no_fault_and_no_list(site):
    names = [
        line.split()[0] for line in packed.files(site.folder / "a", 3).read_text().splitlines()
    ]
    data.listing(site.folder, [f"a/{name}" for name in names])
    answers = {"/a": (301, {"Location": "/a/"}, b""), "/a/": (403, {}, b"")}
    site.before = lambda request: answers.get(request.name)
    with web.build(f"{site.url}/train.txt") as store:
        assert len(store) == 3
    answers["/a/"] = 200, {"Content-Type": "text/html"}, b"<a href=00000.jpg>00000.jpg</a>"
    with pytest.raises(LoaderError, match="a web server cannot be listed"):
        web.build(f"{site.url}/a")


@pytest.mark.parametrize("version", [None, "Last-Modified"])
def test_a_file_that_nothing_shows_to_be_unchanged_is_read_again(site, version):
    """A date that is not older than the reply could hide an edit in the same second."""
    site.version, url, date = version, f"{site.url}/a.tar", time.time() + 60
    for label, is_new in ((0, True), (1, True), (1, False)):
        if is_new:
            os.utime(shard(site.folder / "a.tar", label), (date, date))
        assert labels(url, built=(built := [])) == [label] * 3 and bool(built) == is_new


def test_an_old_date_spares_the_reading(site):
    site.version = "Last-Modified"
    os.utime(shard(site.folder / "a.tar", 1), (1e9, 1e9))
    assert labels(f"{site.url}/a.tar") and site.gets()
    assert labels(f"{site.url}/a.tar") and not site.gets()


def test_a_file_without_a_version_that_changes_in_the_build_is_an_error(site):
    shard(site.folder / "0.tar", 0), shard(site.folder / "1.tar", 1)
    site.version = None
    site.before = lambda request: request.file(f"{int(len(site.asked) > 3)}.tar")
    with pytest.raises(LoaderError, match="a.tar changed while it was being read"):
        labels(f"{site.url}/a.tar")


def test_a_body_without_a_length_is_refused_past_the_limit(site, monkeypatch):
    monkeypatch.setattr(client, "_LARGEST_UNSTATED", 5000)
    shard(site.folder / "a.tar", 1)
    site.gzips = "always"
    with pytest.raises(LoaderError, match="a.tar is past the limit"):
        labels(f"{site.url}/a.tar")


@pytest.mark.parametrize(
    ("location", "sent"),
    [("/a%7eb%2B.tar?type=a%2Fb%3d&x=%7E",) * 2, ("/a b.tar?name=c d", "/a%20b.tar?name=c%20d")],
)
def test_a_redirect_is_followed_as_it_is_spelled(site, location, sent):
    shard(site.folder / "real.tar", 1)
    answers = {"/a.tar": (302, {"Location": location}, b"")}
    site.before = lambda x: x.file("real.tar") if x.path == sent else answers.get(x.path)
    assert labels(f"{site.url}/a.tar") == [1] * 3


def test_secrets_do_not_follow_a_redirect_to_another_host(site, tmp_path):
    with web.showing(tmp_path / "other") as other:
        shard(other.folder / "a.tar", 1)
        site.before = lambda request: (307, {"Location": f"{other.url}/a.tar"}, b"")
        other.before = lambda x: (x.query or x.headers["Authorization"]) and (401, {}, b"")
        assert labels(f"http://me:pw@{site.host}/a.tar?token=1") == [1] * 3


def test_a_403_never_makes_a_set_smaller(site):
    listed = packed.files(site.folder, 6)
    site.missing, url = 403, f"{site.url}/train.txt"
    (site.folder / "00004.jpg").unlink()
    with pytest.raises(LoaderError, match="00004.jpg cannot be read: access is denied, or it is"):
        labels(url)
    site.before = lambda request: (403, {}, b"")
    for source, name in ((url, "train.txt"), (listed, "00000.jpg")):
        with pytest.raises(LoaderError, match=f"{name} cannot be read: access is denied"):
            labels(source, root=site.url)


@snapshot.taken()
def test_a_403_is_not_believed_where_missing_files_get_404_or_all_files_403(site):
    (site.folder / "here").touch()
    assert tree.is_file(f"{site.url}/here")
    site.before = lambda request: request.name == "/a/closed" and (403, {}, b"")
    with pytest.raises(remote.Denied, match="closed"):
        tree.is_file(f"{site.url}/a/closed")
    site.missing = 403
    assert not tree.is_file(f"{site.url}/b/missing")
    site.before = lambda request: (403, {}, b"")
    with pytest.raises(remote.Denied, match="has not expired"):
        tree.is_file(f"{site.url}/b/label.txt")


@pytest.mark.parametrize(("status", "is_date"), [(429, False), (503, True)])
def test_no_request_comes_before_the_time_that_the_server_names(site, status, is_date):
    shard(site.folder / "a.tar", 1)
    times = []

    def before(request):
        if request.command == "GET" or times:
            times.append(time.monotonic())
        when = email.utils.formatdate(time.time() + 2, usegmt=True) if is_date else 1
        return len(times) == 1 and (status, {"Retry-After": when}, b"")

    site.before = before
    assert labels(f"{site.url}/a.tar") == [1] * 3 and times[1] - times[0] >= 1


def test_a_wait_past_the_limit_is_refused_at_once(site):
    site.before = lambda request: (429, {"Retry-After": 3600}, b"")
    with pytest.raises(LoaderError, match="wait for 3600 s, past the limit of 300 s"):
        labels(f"{site.url}/a.tar")
    assert len(site.asked) == 1


def test_a_thread_that_waits_for_a_server_ends_with_its_build(site, monkeypatch):
    monkeypatch.setattr(remote, "_busy_until", {})
    has_asked = threading.Event()
    site.before = lambda request: has_asked.set() or (429, {"Retry-After": 250}, b"")
    with snapshot.Threads(1) as threads:
        waiting = threads.submit(remote.look, f"{site.url}/a.tar")
        assert has_asked.wait(60)
    assert waiting.exception(timeout=60)


def test_each_archive_that_a_list_names_is_watched(tmp_path):
    """Only some rows are probed before the build, and the second is not among them."""
    for name in "ab":
        packed.archive(tmp_path / f"{name}.zip", {"0.jpg": packed.photo(0)})
    listed = data.listing(tmp_path, ["a.zip/0.jpg 0", "b.zip/0.jpg 1", *["a.zip/0.jpg 0"] * 300])
    before = fingerprint(listed)
    packed.archive(tmp_path / "b.zip", {"0.jpg": packed.photo(1)})
    assert fingerprint(listed) != before


def test_nothing_that_was_seen_outlives_its_snapshot(site):
    url = f"{site.url}/a.zip/label"
    for content in (b"one", b"two"):
        packed.archive(site.folder / "a.zip", {"label": content})
        assert tree.read(url) == content
    for content in (b"three", b"four"):
        packed.archive(site.folder / "a.zip", {"label": content})
        with snapshot.taken(), snapshot.Threads(2) as threads:
            assert tree.read(url) == content and site.gets()
            assert set(threads.map(tree.read, [url] * 4)) == {content} and not site.asked


def test_cleaning_the_cache_asks_no_server(site):
    shard(site.folder / "all.zip/0.tar", 1)
    shard(site.folder / "all.zip/1.tar", 2)
    with web.build(f"{site.url}/all.zip/{{0..1}}.tar") as store:
        site.asked.clear()
    assert not cache.Cached(store.folder).is_source_gone and site.asked == []
