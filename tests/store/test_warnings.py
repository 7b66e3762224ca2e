"""A store's warnings come to every trainer, and a store that may be misread is built again."""

import warnings

from loader_client import ZmqDataset
from loader_server.store import build, ensure
from tests.support import data, servers


def given_to_trainer(source, *flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        ZmqDataset(source, server_args=flags).close()
    return [str(each.message) for each in caught]


def test_the_trainer_is_warned_at_each_opening_from_any_source(tmp_path, serve):
    data.photos(tmp_path, 2)
    rows = ["file,label", "images/0.jpg,0", "images/1.jpg,1", "absent.jpg,1"]
    file, remote = data.listing(tmp_path, rows), servers.free_address()
    said = given_to_trainer(file, "--workers=1")
    assert len(said) == 1 and "train.txt:4: absent.jpg" in said[0]
    with data.build(file) as cached:
        serve("--store", cached.folder, "--bind", remote, "--insecure", "--workers=1")
    assert given_to_trainer(file, "--workers=1") == given_to_trainer(remote) == said
    with data.build(data.listing(tmp_path, rows[:-1])) as corrected:
        assert corrected.description.of_skipped == []


def test_a_store_from_another_way_of_reading_is_built_again(tmp_path, monkeypatch):
    file = data.photos(tmp_path, 2)
    with monkeypatch.context() as earlier:
        earlier.setattr(build, "READING", ensure.READING - 1)
        data.build(file).close()
    with data.build(file) as store:
        assert store.description.reading == ensure.READING
