"""Whatever the user's code does to a stand-in for a tensor, it gets what torch gives."""

import collections
import copy
import io
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import dlpack
from torch.utils.data import default_collate
from torch.utils.dlpack import to_dlpack
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from loader_client import DataLoader
from tests.support import image_files, oracle
from tests.support.oracle import Mapped, attempt, check, counts

pytestmark = pytest.mark.filterwarnings("ignore")
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return image_files.written(tmp_path_factory.mktemp("images"), ["colour.jpg", "colour.png"])


class Labelled(torch.Tensor):
    pass


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def in_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: (x * 2, torch.stack([x, x]), x.sum())).result()


def assigned(x):
    canvas = torch.zeros(2, *x.shape)
    canvas[0] = x
    canvas[1].copy_(x)
    other = torch.zeros(1, dtype=x.dtype)
    other.data = x
    return canvas, other


def with_aliases(x):
    aliases = x.to(x.dtype), x.as_subclass(torch.Tensor), x.data, x.detach(), x.cpu(), x[0]
    copies = x.clone(), x * 1, torch.stack([x]), x.to(x.dtype, copy=True)
    x.mul_(2)
    aliases[1].add_(1)
    return aliases, copies


def with_an_operand_that_changes(x):
    factor = torch.tensor(2)
    earlier = x * factor
    factor.add_(1)
    return earlier, x * factor


def with_gradient(x):
    weight = torch.tensor(2.0, requires_grad=True)
    (x * weight).sum().backward()
    return weight.grad, x.float().requires_grad_()


def in_inference_mode(x):
    with torch.inference_mode():
        doubled = x * 2
    return doubled, x + 1


def with_another_default_dtype(x):
    earlier = x / 2
    torch.set_default_dtype(torch.float64)
    try:
        return earlier, x / 2
    finally:
        torch.set_default_dtype(torch.float32)


USES = {
    "classes": lambda x: (
        [isinstance(x, kind) for kind in (torch.Tensor, torch.FloatTensor, tv_tensors.Image)],
        (torch.is_tensor(x), type(x).__name__, x.type(), torch.typename(x)),
        (type(x) == torch.Tensor, x.__class__ in {torch.Tensor: 1}),  # noqa: E721
    ),
    "facts": lambda x: (x.shape, x.stride(), x.dtype, x.device, x.is_contiguous(), x.nbytes),
    "memory": lambda x: (x.data_ptr() > 0, x.untyped_storage().nbytes(), x.is_shared()),
    "text": lambda x: (repr(x), f"{x}"),
    "own attribute": lambda x: (setattr(x, "label", 3), x + 1, x.label),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved,
    "deepcopy": copy.deepcopy,
    "copy.copy": copy.copy,
    "asarray": np.asarray,
    "numpy": lambda x: (x.numpy().fill(7), x),
    "ufuncs": lambda x: (np.float32(2) * x, np.sqrt(x), x * np.ones((3, 1, 1))),
    "tolist": lambda x: x.tolist()[0][0],
    "iteration": list,
    "torch.tensor": torch.tensor,
    "torch.as_tensor": lambda x: (torch.as_tensor(x), torch.as_tensor(x, dtype=torch.float64)),
    "torch.asarray": torch.asarray,
    "torch.Tensor": lambda x: torch.Tensor(x),
    "assigned as data": lambda x: (y := torch.zeros(1), setattr(y, "data", x), y + 1)[2],
    "FloatTensor": lambda x: torch.FloatTensor(x),
    "ByteTensor": lambda x: torch.ByteTensor(x),
    "FloatTensor in place": lambda x: torch.FloatTensor(x).mul_(2),
    "new_tensor": lambda x: (torch.zeros(1).new_tensor(x), x.new_zeros(2), torch.ones_like(x)),
    "Variable": lambda x: torch.autograd.Variable(x),
    "Parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "as_subclass": lambda x: x.as_subclass(Labelled),
    "unbound as_subclass": lambda x: torch.Tensor.as_subclass(x, Labelled),
    "tv_tensors": lambda x: (tv_tensors.Image(x), tv_tensors.Mask(x), tv_tensors.Video(x[None])),
    "wrapped like it": lambda x: tv_tensors.wrap(torch.ones(3, 2, 2), like=x),
    "erasing": lambda x: v2.RandomErasing(1)(x),
    "v2 that changes nothing": lambda x: (v2.CenterCrop((5, 8))(x), v2.Resize((5, 8))(x)),
    "to_dlpack": lambda x: torch.from_dlpack(dlpack.to_dlpack(x)),
    "to_dlpack by name": lambda x: torch.from_dlpack(to_dlpack(x)),
    "from_dlpack": lambda x: (np.from_dlpack(x), torch.from_dlpack(x)),
    "assignment": assigned,
    "aliases": with_aliases,
    "an operand that changes": with_an_operand_that_changes,
    "zeros with a sign": lambda x: (1 / (x * 0.0), 1 / (x * -0.0)),
    "an operand for each column": lambda x: x[..., :3] * torch.tensor([1, 2, 3]),
    "an operand that does not fit": lambda x: x * torch.ones(2, 1, 1),
    "an operand that adds an axis": lambda x: x * torch.ones(1, 3, 1, 1),
    "an operand by keyword": lambda x: (torch.sub(input=x, other=1), torch.ones(1).add(other=x)),
    "division in place": lambda x: x.div_(2),
    "a deviation of 0": lambda x: transforms.Normalize([0] * 3, [1, 0, 1])(x),
    "four channels' means": lambda x: v2.Normalize([0] * 4, [1] * 4)(x),
    "dtypes by type": lambda x: v2.ToDtype(
        {torch.Tensor: torch.float64, tv_tensors.Image: torch.half, "others": None}, scale=True
    )(x),
    "fills by type": lambda x: v2.Pad(1, {torch.Tensor: 1, tv_tensors.Image: 2, "others": 0})(x),
    "v2 on a whole sample": lambda x: v2.ToDtype(torch.float64, scale=True)(
        {"image": x, "again": x.clone(), "label": torch.tensor(1)}
    ),
    "a larger output": lambda x: torch.cat([x, x], out=x.clone().resize_(0)),
    "pad_sequence": lambda x: pad_sequence([x, x[:2]]),
    "nested": lambda x: torch.nested.nested_tensor([x, x]).unbind(),
    "interpolate": lambda x: torch.nn.functional.interpolate(x[None], (5, 5)),
    "stack with a real one": lambda x: torch.stack([torch.ones_like(x), x.clone()]),
    "stack of two dtypes": lambda x: torch.stack([x.double(), x]),
    "stack by keyword": lambda x: torch.stack(tensors=[x, x], dim=0),
    "gradient": with_gradient,
    "inference mode": in_inference_mode,
    "default dtype": with_another_default_dtype,
    "share_memory_": lambda x: x.share_memory_().is_shared(),
    "another thread": in_thread,
}
STARTS = {
    "floats": transforms.ToTensor(),
    "levels": transforms.PILToTensor(),
    "v2": v2.ToImage(),
    "v2 floats": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_of_a_tensor_gives_what_it_gives_under_torch(paths, use):
    def sample(start):
        x = STARTS[start](Image.open(paths[0]).crop((1, 2, 9, 7)))
        return {start: (attempt(USES[use], x), x)}

    check(Mapped(sample, list(STARTS)))


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def _in_array(value):
    (array := np.empty(1, object))[0] = value
    return array


# Each way to hide a value, and the way to find it again.
HIDINGS = {
    "attribute": (lambda value: types.SimpleNamespace(value=value), lambda box: box.value),
    "slot": (Slotted, lambda box: box.value),
    "named tuple": (lambda value: Pair(0, value), lambda box: box.second),
    "deque": (lambda value: collections.deque([value]), lambda box: box[0]),
    "array of objects": (_in_array, lambda box: box[0]),
    "closure": (lambda value: lambda: value, lambda box: box()),
    "generator": (lambda value: (each for each in [value]), next),
}


@pytest.mark.parametrize(("workers", "ways"), [(0, list(HIDINGS)), (1, list(HIDINGS)[:5])])
def test_no_stand_in_reaches_the_trainer(paths, workers, ways):
    def hidden(way):
        image = Image.open(paths[0])
        x = transforms.ToTensor()(image)
        values = image, image.transpose(0), x, v2.ToImage()(image), default_collate([x, x])
        return way, HIDINGS[way][0](values)

    def run(kind):
        loader = kind(ways, None, num_workers=workers, collate_fn=hidden)
        return list(oracle.leaves({way: HIDINGS[way][1](box) for way, box in loader}))

    expected = run(oracle.TorchLoader)
    oracle.assert_same(run(DataLoader), expected, name="cold")
    oracle.assert_same(run(DataLoader), expected, name="warm")


def test_no_stand_in_reaches_the_trainer_within_an_exception(paths):
    def sample(path):
        raise ValueError(image := Image.open(path).convert("RGB"), transforms.ToTensor()(image))

    def run(kind):
        with pytest.raises(ValueError) as caught:
            list(kind(Mapped(sample, paths)))
        return list(oracle.leaves(caught.value.args))

    oracle.assert_same(run(DataLoader), run(oracle.TorchLoader))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_that_the_dataset_keeps_are_not_overwritten(paths, workers):
    class Remembering(Mapped):
        def __getitem__(self, index):
            if index == 0:
                self.first = None
            x = transforms.ToTensor()(Image.open(paths[0]).resize((80 + index, 80), 0))
            clip = torch.stack([x, x])
            self.first = clip if self.first is None else self.first
            return clip + 1, self.first.sum()

    loader = check(
        Remembering(None, range(12)), batch_size=None, collate_fn=None, num_workers=workers
    )
    assert sum(counts(loader).values()) == 24


def test_a_batch_can_be_trained_on_after_a_pass_in_inference_mode(paths):
    dataset = Mapped(lambda path: transforms.ToTensor()(Image.open(path)).mul_(3.25), paths)
    loader = DataLoader(dataset, 2)
    with torch.inference_mode():
        (expected,) = loader
    (batch,) = loader
    weight = torch.tensor(1.0, requires_grad=True)
    (batch * weight).sum().backward()
    assert torch.equal(batch, expected) and weight.grad == batch.sum()
    assert counts(loader) == {"deferred": 4}
