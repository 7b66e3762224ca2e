import copy
import io
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from loader_client import LoaderError, ZmqDataset, ops, show, to_original
from loader_client.delivery import drawing
from tests.support import data, servers
from tests.support.data import FACE_OPS, PHOTO_OPS
from tests.support.servers import digest, digests, numbers


def test_each_pass_is_the_next_epoch_with_each_sample_once(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=16, shuffle=True) as ds:
        iter(ds)
        epochs = [list(ds) for _ in range(3)]
        assert (len(ds), ds.num_samples) == (3, 40) and len(
            {tuple(numbers(each)) for each in epochs}
        ) == 3
        for batch in itertools.chain(*epochs):
            assert torch.equal(batch["label"], batch["index"] % 5) and not batch["is_padding"].any()
        assert all(sorted(numbers(each)) == list(range(40)) for each in epochs)
        ds.set_epoch(0)
        assert digest(next(iter(ds))) == digest(epochs[0][0])
        assert digests(ds) == list(map(digest, epochs[1]))
        assert digests(DataLoader(ds, batch_size=None)) == list(map(digest, epochs[2]))
        assert ds.stats()["samples"] == 216 and ds.stats()["wait_seconds"] > 0


def test_the_bytes_are_the_same_with_two_workers_or_three(serve, faces, faces_address):
    seen, three = [], serve("--store", faces, "--workers", 3).address
    for address, seed in ((faces_address, 5), (three, 5), (three, 6)):
        with ZmqDataset(address, FACE_OPS, batch_size=4, shuffle=True, seed=seed) as ds:
            seen.append(digests(ds, 2))
    assert seen[0] == seen[1] and not set(seen[0]) & set(seen[2])


def test_a_kept_batch_never_changes_and_a_dropped_one_is_never_copied(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=2) as ds:
        labels = [batch["label"] for _ in range(3) for batch in ds]
        assert len(labels) == 60 and ds.stats()["copied_batches"] == 0
        kept = [(batch["image"][1, :, 3:], batch["image"][1, :, 3:].clone()) for batch in ds]
        assert ds.stats()["copied_batches"] > 10
        digests(ds, 3)
    assert all(torch.equal(view, then) for view, then in kept)


def test_fields_types_and_memory_order(address):
    with ZmqDataset(address, PHOTO_OPS) as ds:
        (wanted,) = ds
    options = {"dtype": torch.bfloat16, "memory_format": torch.channels_last, "device": "cpu"}
    with ZmqDataset(address, PHOTO_OPS, fields=("label", "is_padding", "image"), **options) as ds:
        ((labels, _, images),) = ds
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images, wanted["image"].bfloat16()) and torch.equal(labels, wanted["label"])


def test_indices_weights_paths_and_labels(address):
    with ZmqDataset(address, PHOTO_OPS, indices=torch.tensor([7, 3, 21])) as ds:
        assert numbers(ds) == [7, 3, 21] and ds.labels().tolist() == [2, 3, 1]
        assert ds.paths([21, 0]) == ["images/21.jpg", "images/0.jpg"]
        assert (ds.info.classes, ds.info.encoding, ds.info.max_side) == (list("01234"), "raw", 0)
    with ZmqDataset(address, PHOTO_OPS, indices=range(10, 20), weights=[0] * 8 + [1, 1]) as ds:
        drawn = numbers(ds) + numbers(ds)
        assert len(drawn) == 20 and set(drawn) == {18, 19}


def test_split_comes_from_a_joined_partition(tmp_path):
    file = data.photos(tmp_path, 9)
    parts = data.listing(
        tmp_path, [f"images/{at}.jpg {at % 3}" for at in range(9)], "partition.txt"
    )
    with ZmqDataset(
        file, PHOTO_OPS, split="val", server_args=["--list", parts, "--workers=1"]
    ) as ds:
        assert numbers(ds) == [1, 4, 7]


@pytest.mark.parametrize(
    "order",
    [{"shuffle": True}, {"weights": range(40)}, {"sampler": DistributedSampler(range(40), 1, 0)}],
)
def test_resuming_from_every_step_gives_the_rest_of_the_run(address, order):
    states, run = [], []
    with ZmqDataset(address, PHOTO_OPS, batch_size=12, seed=3, **order) as ds:
        for batch in itertools.chain(ds, ds, ds):
            run.append(digest(batch))
            states.append(json.loads(json.dumps(ds.state_dict())))
    assert (states[3]["epoch"], states[3]["consumed"]) == (1, 0)
    for done, state in enumerate(states[:-1], 1):
        with ZmqDataset(address, PHOTO_OPS, batch_size=12, **order) as ds:
            ds.load_state_dict(state)
            rest = []
            for epoch in range(state["epoch"], 3):
                ds.set_epoch(epoch)
                rest += digests(ds)
        assert rest == run[done:]


def test_resuming_renders_nothing_that_it_skips(serve, photos):
    server = serve("--store", photos, "--workers", 1)
    with ZmqDataset(server.address, PHOTO_OPS, batch_size=1, prefetch=1) as ds:
        ds.load_state_dict(ds.state_dict() | {"epoch": 9, "consumed": 30})
        assert numbers([next(iter(ds))]) == [30] and server.status()["samples_served"] <= 2


def test_a_loaded_state_takes_effect_in_a_running_pass(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=8) as ds:
        running = iter(ds)
        next(running)
        state, second = ds.state_dict(), digest(next(running))
        next(running)
        ds.load_state_dict(state)
        assert digest(next(running)) == second


def test_other_ranks_and_batch_sizes_get_the_remaining_samples_with_the_same_pixels(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=40, shuffle=True) as ds:
        (whole,) = ds
    with ZmqDataset(address, PHOTO_OPS, batch_size=3, shuffle=True, rank=1, world_size=2) as ds:
        list(itertools.islice(ds, 2))
        state = ds.state_dict()
    rest = {}
    for rank in range(3):
        with ZmqDataset(
            address, PHOTO_OPS, batch_size=4, shuffle=True, rank=rank, world_size=3
        ) as ds:
            ds.load_state_dict(state)
            for batch in ds:
                for at in torch.nonzero(~batch["is_padding"]).ravel():
                    assert (
                        rest.setdefault(int(batch["index"][at]), image := batch["image"][at])
                        is image
                    )
    assert len(rest) == 28
    assert all(
        torch.equal(rest[int(whole["index"][at])], whole["image"][at]) for at in range(12, 40)
    )


def test_a_sampler_is_taken_as_given_and_read_at_the_first_next(address):
    class Noting(DistributedSampler):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    sampler = Noting(range(40), 3, 2)
    with ZmqDataset(address, PHOTO_OPS, batch_size=5, sampler=sampler, rank=2, world_size=3) as ds:
        for epoch in range(2):
            running = iter(ds)
            assert sampler.reads == 2 * epoch
            batches = list(running)
            assert sampler.epoch == epoch and numbers(batches) == list(sampler) and len(ds) == 3
            assert batches[-1]["is_padding"].tolist() == [False, False, False, True]
    with ZmqDataset(address, PHOTO_OPS, batch_size=3, sampler=itertools.cycle([4, 5])) as ds:
        assert numbers(itertools.islice(ds, 2)) == [4, 5, 4, 5, 4, 5]


def test_new_ops_apply_from_the_next_pass(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=20) as ds:
        sides = []
        for batch in itertools.chain(ds, ds):
            ds.set_transform([ops.Resize((48, 48))])
            sides.append(batch["image"].shape[-1])
        assert sides == [32, 32, 48, 48]
        ds.set_transform([ops.CropToBox(9)])
        for _ in range(2):
            with pytest.raises(LoaderError, match="needs box"):
                list(ds)
        ds.set_transform(PHOTO_OPS)
        assert len(list(ds)) == 2


def test_full_size_images_come_one_at_a_time(address):
    with ZmqDataset(address, batch_size=1, dtype=torch.uint8) as ds:
        assert [batch["image"].shape[2:] for batch in ds] == [
            (60 + at % 4 * 13, 80 + at % 9 * 5) for at in range(40)
        ]


def test_a_batch_that_outgrows_its_slot_still_arrives_and_says_so(address, photos, recwarn):
    chain = [ops.RandomApply([ops.Resize((300, 300))], p=0.0005)]
    with ZmqDataset(address, chain, batch_size=1, sampler=[0] * 3000, seed=1) as ds:
        large = next(batch["image"] for batch in ds if batch["image"].shape[-1] == 300)
    assert "larger than its slot" in str(recwarn.pop(UserWarning).message)
    assert np.array_equal(large, data.render(photos, chain[0].transforms, [0])["image"])


def test_views_are_lists(address):
    with ZmqDataset(address, [ops.Views([PHOTO_OPS, [ops.Resize((8, 8))]])]) as ds:
        (batch,) = ds
    assert [image.shape[-1] for image in batch["image"]] == [32, 8] and batch["label"].shape == (
        40,
    )


@pytest.mark.parametrize("last", [[], [ops.NormalizeLandmarks()]])
def test_to_original_undoes_the_ops_and_the_swap(faces, faces_address, last):
    wanted = torch.from_numpy(
        np.concatenate([data.render(faces, [], [at])["landmarks"] for at in range(50)])
    )
    with ZmqDataset(faces_address, [*FACE_OPS, *last]) as ds:
        (batch,) = ds
        for given in (batch, dict(batch)):
            assert torch.allclose(to_original(batch["landmarks"], given), wanted, atol=1e-3)
    saved = io.BytesIO()
    torch.save(batch, saved)
    assert digest(torch.load(io.BytesIO(saved.getvalue()))) == digest(batch)


def test_show_denormalises_and_marks_left_and_right(faces, faces_address):
    with ZmqDataset(
        faces_address, [ops.CropToLandmarks(256), ops.ToBGR(), data.NORMALIZE], batch_size=1
    ) as ds:
        batch = next(iter(ds))
    picture = np.asarray(show(batch))[2:258, 2:258]
    assert (picture == data.levels(faces, [ops.CropToLandmarks(256)], [0])[0]).mean() > 0.99
    x, y = batch["landmarks"][0, :3].round().long().T
    assert picture[y, x].tolist() == [list(drawing.LEFT), list(drawing.RIGHT), list(drawing.MIDDLE)]


def test_a_copy_goes_on_by_itself(address):
    with ZmqDataset(address, PHOTO_OPS, shuffle=True) as ds:
        list(ds)
        with pickle.loads(pickle.dumps(ds)) as pickled, copy.deepcopy(ds) as copied:
            assert digests(pickled) == digests(copied) == digests(ds)


def test_bad_arguments_are_clear_errors(address):
    for options, words in [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 400_000}, "limit of 2 GiB"),
        ({"indices": [40]}, "indices holds 40"),
        ({"indices": []}, "no samples"),
        ({"weights": [1]}, "weights has 1"),
        ({"split": "val"}, "partition"),
        ({"fields": ["landmarks"]}, "fields asks for 'landmarks'"),
        ({"fields": [np.str_("box")]}, "fields asks for 'box'"),
        ({"fields": ["\udc80"]}, "not valid Unicode"),
        ({"dtype": torch.uint8}, "uint8 cannot hold"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"device": "nowhere"}, "device"),
        ({"sampler": [40]}, "sampler gave 40"),
        ({"sampler": [[1]]}, "BatchSampler"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"server_args": ["--strict"]}, "needs a path"),
    ]:
        with (
            pytest.raises(LoaderError, match=words),
            ZmqDataset(address, PHOTO_OPS, **options) as ds,
        ):
            list(ds)
    with ZmqDataset(address, [ops.Resize(20)]) as ds:
        with pytest.raises(LoaderError, match="one size"):
            list(ds)
        with pytest.raises(LoaderError, match="num_workers=0"):
            list(DataLoader(ds, batch_size=None, num_workers=1))
        for state, words in [
            ({}, "state_dict"),
            ({"format": 2}, "Upgrade"),
            (ds.state_dict() | {"consumed": 1, "num_samples": 7}, "num_samples=7"),
        ]:
            with pytest.raises(LoaderError, match=words):
                ds.load_state_dict(state)
    with pytest.raises(LoaderError, match="closed"):
        list(ds)


def test_bad_sources_are_clear_errors(tmp_path, address):
    for source, options, words in [
        (tmp_path / "absent.txt", {}, "absent.txt does not exist"),
        (data.listing(tmp_path, ["a.jpg 1"]), {}, "none of the 1 images .* --root"),
        (tmp_path / "train.txt", {"server_args": ["--wrokers", "2"]}, "--wrokers"),
        (servers.free_address(), {"timeout": 0.2}, "No sign of life for 0.2 s"),
        (f"ipc://{tmp_path}/x"[:60], {"timeout": 0.2}, "No sign of life"),
        ("tcp://", {}, "is no address"),
        ("localhost:5555", {}, "Write it as tcp://localhost:5555"),
        ("[::1]:5555", {}, r"Write it as tcp://\[::1\]:5555"),
        (["tcp://127.0.0.1:1", "127.0.0.1:2"], {}, "Write it as tcp://127.0.0.1:2"),
        (address.removeprefix("ipc://"), {}, f"Write it as {address}"),
        (7, {}, "source must be"),
    ]:
        with pytest.raises(LoaderError, match=words):
            ZmqDataset(source, **options)
