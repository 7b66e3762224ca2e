"""Splits are not mixed, and sample numbers do not shift, unless the user says so."""

import msgspec
import pytest
from torch.utils.data import SequentialSampler

from loader_client import LoaderError, ZmqDataset
from loader_client.protocol.fields import SPLITS
from loader_server.service.catalogue import Catalogue
from tests.support import data, packed, servers
from tests.support.sources import images, write

ONE = ["--workers", "1"]
RENUMBER = ["--assume", "skipped=renumber"]


def labels(ds):
    return [label for batch in ds for label in batch["label"].tolist()]


def rows(folder, splits=None, damaged=()):
    """Write a list of eight rows, in which a row's class is its number."""
    images(folder, " ".join(f"{row}.png" for row in range(8)), 8, 8)
    for row in damaged:
        (folder / f"{row}.png").write_text("no image")
    lines = ["file,label", *(f"{row}.png,{row}" for row in range(8))]
    return write(
        folder, map(",".join, zip(lines, ["split", *splits], strict=True)) if splits else lines
    )


def split_folders(folder):
    images(
        folder / "set", " ".join(f"{'train' if at < 5 else 'val'}/a/{at}.png" for at in range(8))
    )
    return folder / "set"


def named_shards(folder):
    packed.shard(folder / "set/train-0.tar", packed.samples(5))
    packed.shard(folder / "set/val-0.tar", packed.samples(3))
    return folder / "set"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [split_folders, named_shards])
def test_folders_and_shards_give_splits_as_a_column_does(tmp_path, make):
    with data.build(make(tmp_path)) as store:
        assert [SPLITS[code] for code in store.splits()] == ["train"] * 5 + ["val"] * 3


def test_splits_are_mixed_only_on_request(tmp_path, serve):
    address = serve("--list", rows(tmp_path, ["train"] * 5 + ["val"] * 3), *ONE).address
    for mixing in ({}, {"indices": [4, 5]}, {"sampler": [0]}):
        with pytest.raises(LoaderError, match='of train, . of val.*split="all"'):
            ZmqDataset(address, **mixing)
    for chosen, count in (({"split": "all"}, 8), ({"split": "all", "indices": [4, 5]}, 2)):
        with ZmqDataset(address, **chosen) as ds:
            assert ds.num_samples == count
    with ZmqDataset(address, indices=[5, 6]) as ds:
        with pytest.raises(LoaderError, match='split="all"'):
            ds.indices = None
        assert ds.num_samples == 2


def test_one_split_or_none_needs_no_choice(tmp_path, address):
    with ZmqDataset(rows(tmp_path, ["val"] * 8), server_args=ONE) as ds:
        assert ds.num_samples == 8
    with ZmqDataset(address, split="all") as ds:
        assert ds.num_samples == 40


def test_a_text_column_called_split_is_no_partition(tmp_path):
    file, flags = rows(tmp_path, ["trainval", "other"] * 4), [*ONE, "--column", "split=text"]
    with ZmqDataset(file, server_args=flags, timeout=10) as ds:
        assert ds.num_samples == 8 and not ds.stats()["reconnects"]


@pytest.mark.filterwarnings("ignore:1 sample is skipped")
def test_numbers_past_a_skipped_row_are_refused_until_the_flag_is_given(tmp_path, serve):
    file = rows(tmp_path, damaged=[3])
    with data.build(file) as store:
        folder = store.folder
    address = serve("--store", folder, *ONE).address
    refusal = r"(?s)train\.csv:5: 3\.png.*--assume skipped=renumber"
    for shifting in (
        {"indices": [2, 3]},
        {"indices": range(8)},
        {"sampler": SequentialSampler(range(8))},
        {"sampler": iter([0, 3])},
        {"batch_sampler": [[0], [1, 4]]},
    ):
        with pytest.raises(LoaderError, match=refusal), ZmqDataset(address, **shifting) as ds:
            next(iter(ds))
    with ZmqDataset(address, sampler=[2, 0]) as ds:
        assert labels(ds) == [2, 0]
        with pytest.raises(LoaderError, match=refusal):
            ds.indices = [0, 1, 3]
    with ZmqDataset(address) as ds:
        assert labels(ds) == [0, 1, 2, 4, 5, 6, 7]
    for source, flags in (address, RENUMBER), (folder, ["--assume=skipped=renumber"]):
        with ZmqDataset(source, indices=[2, 3], sampler=[1, 0], server_args=flags) as ds:
            assert labels(ds) == [4, 2]
    assert list(folder.parent.iterdir()) == [folder]
    with ZmqDataset(serve("--list", file, *RENUMBER, *ONE).address, sampler=[3]) as ds:
        assert labels(ds) == [4]


@pytest.mark.filterwarnings("ignore:1 sample is skipped")
def test_a_sampler_counts_within_its_split(tmp_path, serve):
    address = serve("--list", rows(tmp_path, ["train", "val"] * 4, [5]), *ONE).address
    with ZmqDataset(address, split="val", sampler=[1, 0]) as ds:
        assert servers.numbers(ds) == [3, 1]
    with (
        ZmqDataset(address, split="val", sampler=[2]) as ds,
        pytest.raises(LoaderError, match="5.png"),
    ):
        list(ds)


def test_a_store_that_does_not_place_its_skipped_rows_may_shift_any_number(tmp_path):
    with data.build(rows(tmp_path, damaged=[3])) as store:
        store.description = msgspec.structs.replace(store.description, gap=None)
        gap = Catalogue(store, None, []).facts.gap
    assert gap.number == 0 and "3.png" in gap.row
