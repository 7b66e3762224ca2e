import numpy as np
import pytest
import torch
from PIL import Image

from loader_client import LoaderError
from loader_server import build_store
from tests.support import data


def test_build_store_takes_every_kind_of_image(tmp_path):
    pixels = data.picture(0, 20, 10)
    file = data.save(tmp_path / "a.png", pixels)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)

    class Kinds(torch.utils.data.Dataset):
        images = (
            file,
            str(file),
            file.read_bytes(),
            pixels,
            Image.fromarray(pixels),
            tensor,
            tensor / 255,
        )

        def __len__(self):
            return len(self.images)

        def __getitem__(self, at):
            return self.images[at], ["dog", "cat"][at % 2]

    store = build_store(Kinds(), tmp_path / "store", workers=1)
    assert (data.levels(store, []) == pixels).all()
    assert data.render(store, [])["label"].tolist() == [1, 0, 1, 0, 1, 0, 1]
    build_store(((255 - pixels, 3) for _ in range(2)), store)
    assert (data.levels(store, []) == 255 - pixels).all()


@pytest.mark.parametrize(
    ("sample", "options", "words"),
    [
        ({"img": 1}, {}, "Sample 0: .* 'image'"),
        ({"image": b"", "index": 1}, {}, "Sample 0: 'index' is a key that batches have"),
        ((np.full((4, 4, 3), -1.0), 0), {}, "not normalised"),
        ((b"", 0.5), {}, "values"),
        ({"image": b"", "landmarks": np.zeros((3, 3))}, {}, "K x 2"),
        ((b"", 0), {"max_size": 3}, "no option max_size"),
        ((b"", 0), {}, "sample 0 is empty"),
    ],
)
def test_build_store_says_what_is_wrong(tmp_path, sample, options, words):
    with pytest.raises(LoaderError, match=words):
        build_store([sample], tmp_path / "store", **options)


def test_build_store_keeps_class_numbers_whatever_the_names(tmp_path):
    samples = [(data.picture(0, 4, 4), label) for label in range(11)]
    store = build_store(samples, tmp_path / "store", classes=sorted(map(str, range(11))))
    assert data.render(store, [])["label"].tolist() == list(range(11))


@pytest.mark.parametrize("mask_values", ["auto", "index"])
def test_a_one_bit_mask_holds_classes_0_and_1(tmp_path, mask_values):
    bits = np.eye(4, dtype=bool)
    for at, mask in enumerate((bits, Image.fromarray(bits))):
        sample = {"image": data.picture(0, 4, 4), "mask": mask}
        store = build_store([sample], tmp_path / str(at), mask_values=mask_values)
        assert np.array_equal(data.render(store, [])["mask"][0], bits)
