"""The shortcuts for the random crop and mirror give torchvision's results, or are not taken."""

from unittest import mock

import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from loader_client import DataLoader
from loader_client.dropin import transforms as crops
from tests.support import image_files
from tests.support.oracle import Mapped, check

SIZES = [(64, 48), (200, 9), (7, 150), (1, 1), (33, 33)]
SETTINGS = [{}, {"scale": (0.9, 1.0)}, {"scale": (2, 3)}, {"ratio": (0.2, 0.3)}, {"ratio": (1, 1)}]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    made = (image_files.written(tmp_path_factory.mktemp("set"), ["colour.png"], s) for s in SIZES)
    return [path for paths in made for path in paths] * 20


def cropped(paths, transform):
    return Mapped(lambda path: transform(Image.open(path).convert("RGB")), paths)


def boxes_and_next_number(dataset):
    """Return each box that the transform cuts out, and the trainer's next random number."""

    def boxes(images):
        return [image._window.box if hasattr(image, "_window") else None for image in images]

    torch.manual_seed(3)
    batches = list(DataLoader(dataset, 25, collate_fn=boxes))
    return batches, torch.rand(1).item()


@pytest.mark.parametrize("library", [transforms, v2])
@pytest.mark.parametrize("settings", SETTINGS)
def test_it_cuts_the_librarys_boxes_and_leaves_the_generator_as_that_does(paths, library, settings):
    dataset = cropped(paths, library.RandomResizedCrop((31, 29), **settings))
    with mock.patch.object(crops, "_is_stock", return_value=False):
        expected = boxes_and_next_number(dataset)
    with mock.patch.dict(crops._SHORTCUTS, RandomResizedCrop=(spy := mock.Mock(wraps=crops._crop))):
        assert boxes_and_next_number(dataset) == expected
    assert spy.call_count == len(paths)


@pytest.mark.parametrize("library", [transforms, v2])
@pytest.mark.parametrize("chance", [0.5, 0.3])
def test_it_mirrors_the_images_that_the_library_mirrors(paths, library, chance):
    dataset, spy = (
        cropped(paths, library.RandomHorizontalFlip(chance)),
        mock.Mock(wraps=crops._flip),
    )
    with mock.patch.dict(crops._SHORTCUTS, RandomHorizontalFlip=spy):
        check(dataset, batch_size=50)
    assert (spy.call_count > len(paths)) == (chance == 0.5)


def test_a_replaced_mirror_is_followed_also_where_the_first_image_is_not_mirrored(paths):
    with mock.patch.object(transforms.functional, "hflip", lambda image: image.transpose(1)):
        check(cropped(paths, transforms.RandomHorizontalFlip()), batch_size=5)


def test_a_replaced_get_params_is_called_for_every_image(paths):
    real = transforms.RandomResizedCrop.get_params
    with mock.patch.object(transforms.RandomResizedCrop, "get_params", side_effect=real) as spy:
        boxes_and_next_number(cropped(paths, transforms.RandomResizedCrop(31)))
    assert spy.call_count == len(paths)


def test_a_library_that_draws_otherwise_is_followed(paths):
    dataset, real = cropped(paths, transforms.RandomResizedCrop(31)), torch.randint
    with mock.patch.object(torch, "randint", lambda *args, **kw: 0 * real(*args, **kw)):
        batches, _ = boxes_and_next_number(dataset)
    # Each batch starts with the same file, on which the shortcut's corner is another.
    assert {box[:2] for batch in batches for box in batch[::5]} == {(0, 0)}
