"""A planted secret is in no file, output or command line."""

import base64
import contextlib
import json
import os
import pickle
import warnings

import numpy as np
import psutil
import pytest

from loader_client import LoaderError, ZmqDataset
from loader_client.protocol import paths
from loader_server.store import folder as folders
from tests.support import data, packed, servers, web
from tests.support.data import PHOTO_OPS
from tests.support.sources import store_of

LOGIN, QUERY = "me@PLANTED.org:p@PLANTED", "token=PLANTED"


def command_line(pid):
    return " ".join(psutil.Process(pid).cmdline())


@pytest.fixture
def shown(site, tmp_path):
    """The site wants both secrets. What is added here, and all that we leave, is searched."""
    texts, wanted = [], f"Basic {base64.b64encode(LOGIN.encode()).decode()}"

    def before(request):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                texts.append(command_line(child.pid))
        is_known = request.headers["Authorization"] == wanted and request.query == QUERY
        return not is_known and (401, {}, b"")

    site.before = before
    yield texts
    folders_left = paths.cache_home(), paths.runtime_folder(), tmp_path / "store"
    files = [file for folder in folders_left for file in folder.rglob("*") if file.is_file()]
    assert any(file.suffix == ".mdb" for file in files)
    assert [file for file in files if b"PLANTED" in os.fsencode(file) + file.read_bytes()] == []
    assert [text for text in texts if "PLANTED" in text] == []


def secret(site, name):
    return f"http://{LOGIN}@{site.host}/{name}?{QUERY}"


def output(*flags, status=0, run=servers.call):
    ended = run(*flags)
    assert ended.returncode == status, ended.stderr
    return ended.stdout + ended.stderr


def test_a_dataset_shows_no_secret_of_its_source_or_its_rows(site, shown):
    packed.files(site.folder, 5)
    rows = [f"{secret(site, f'{at:05}.jpg')},{at}" for at in range(6)]
    data.listing(site.folder, ["image,label", *rows], "a.csv")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with ZmqDataset(secret(site, "a.csv"), PHOTO_OPS, server_args=["--workers", "1"]) as ds:
            assert ds.paths(range(5)) == [f"{site.url}/{at:05}.jpg" for at in range(5)]
            shown += [repr(ds), repr(ds.info), repr(ds.state_dict()), repr(pickle.dumps(ds))]
            shown += [output("status"), output("status", "--json")]
            shown += [command_line(server.pid) for server in servers.started_by_clients()]
    shown += [str(each.message) for each in warned]
    with pytest.raises(LoaderError, match="does not exist") as refusal:
        ZmqDataset(secret(site, "missing.tar"))
    shown.append(str(refusal.value))


def test_the_commands_show_no_secret(site, shown, tmp_path):
    packed.shards(site.folder, 2, 3)
    source, store = secret(site, "part-{000..001}.tar"), tmp_path / "store"
    with servers.Server("--list", source, "--store", store, "--workers", 1) as server:
        shown += [output("status", "--json"), server.log()]
        shown.append(command_line(server.process.pid))
    shown.append(output("check", f"--list={source}", "--json", "--workers", 1, run=servers.run))
    shown.append(output("build", "--list", source, source, status=2, run=servers.run))
    # This comes last, or a request that outlives it could see a command before its restart.
    shown.append(output("build", "--list", source.replace("p@", "wrong@"), status=2))


def rows_in(kind, folder, urls):
    if kind == "csv":
        rows = [f"{url},{url},{'' if at == 1 else at}" for at, url in enumerate(urls)]
        return data.listing(folder, ["image,mask,label", *rows], "a.csv")
    if kind == "txt":
        return data.listing(folder, [f"{url} {at}" for at, url in enumerate(urls)])
    if kind == "jsonl":
        rows = [json.dumps({"image": url, "label": 1}) for url in urls]
        return data.listing(folder, rows, "a.jsonl")
    if kind == "coco":
        boxes = [[2, 2, 9 * (at != 1), 9] for at in range(len(urls))]
        coco = {
            "images": [{"id": at, "file_name": url} for at, url in enumerate(urls)],
            "categories": [{"id": 1, "name": "ant"}],
            "annotations": [
                {"id": at, "image_id": at, "category_id": 1, "bbox": box}
                for at, box in enumerate(boxes)
            ],
        }
        return data.listing(folder, [json.dumps(coco)], "a.json")
    import pyarrow.parquet

    images = [{"bytes": None, "path": url} for url in urls]
    pyarrow.parquet.write_table(pyarrow.table({"image": images}), folder / "a.parquet")
    return folder / "a.parquet"


@pytest.mark.parametrize("kind", ["csv", "txt", "jsonl", "coco", "parquet"])
def test_no_format_keeps_a_row_s_secret(site, shown, tmp_path, kind):
    """One row's file is missing. Where a list may have one, another row names another host."""
    for at in range(7):
        data.save(site.folder / f"{at}.png", data.picture(at, 20, 20)[..., 0] // 128)
    urls = [secret(site, f"{at}.png") for at in range(8)]
    urls += [] if kind == "parquet" else [urls[0].replace(site.host, "elsewhere.invalid")]
    listed = rows_in(kind, tmp_path, urls)
    web.build(listed, folder=tmp_path / "store", root=site.url).close()
    shown.append(output("check", "--list", listed, "--root", site.url, "--json", status=2))
    with folders.open_store(tmp_path / "store") as store:
        causes = {problem.cause for problem in store.problems()}
        assert len(store) >= 6 and ("another host" in causes) == (kind != "parquet")


def test_a_further_column_of_urls_keeps_no_secret(site, shown, tmp_path):
    for at in range(3):
        data.save(site.folder / f"{at}.png", data.picture(at, 20, 20)[..., 0] // 128)
    urls = [secret(site, f"{at}.png") for at in range(3)]
    listed = data.listing(tmp_path, ["image,mask", *(f"{url},{url}" for url in urls)], "a.csv")
    with web.build(listed, root=site.url) as store:
        assert [field.name for field in store.schema] == ["image", "mask"]
    data.listing(
        site.folder, ["image,label", *(f"{at}.png,{urls[at]}" for at in range(3))], "b.csv"
    )
    with pytest.raises(LoaderError, match="would name a class") as refusal:
        store_of(site.folder / "b.csv", "--column", "label=label")
    shown += [
        str(refusal.value),
        output("check", "--list", site.folder / "b.csv", "--json", status=2),
    ]
    origin = f"https://{LOGIN}@cdn.example/a.png?w=9&X-Amz-Signature=PLANTED"
    rows = [f"{at}.png,{at},{origin}" for at in range(3)]
    with data.build(data.listing(site.folder, ["image,label,url", *rows], "c.csv")) as store:
        texts = store.texts(store.rows(np.arange(3)), store.layout.texts["url"])
        assert texts == [b"https://cdn.example/a.png?w=9"] * 3
