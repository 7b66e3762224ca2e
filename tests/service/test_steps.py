"""Python steps in a real server: how they get there, who may have them, and what faults do."""

import contextlib
import os
import random
import signal
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from torchvision.transforms import ToTensor

from loader_client import LoaderError, ZmqDataset, ops, to_original
from loader_client.protocol import paths
from loader_client.recipes import shipping
from loader_client.transport import link
from loader_server import op
from loader_server.cli.status import ask
from tests.support import servers
from tests.support.forked import Script
from tests.support.stepping import KeptServers

FLAGS = ["--workers", "2", "--hang-timeout", "2"]
CROP = ops.RandomResizedCrop(16)


def noisy(image):
    """It needs no torch, so a worker that is replaced starts quickly."""
    return image.rotate(90 * (random.random() + np.random.rand()))


@pytest.fixture(scope="module")
def kept(photos):
    with contextlib.ExitStack() as stack:
        kept = KeptServers(stack)
        kept.keep(photos, server_args=FLAGS)
        yield kept


@pytest.fixture
def dataset(kept, photos):
    with kept.in_use(), contextlib.ExitStack() as stack:
        yield lambda transform, **options: stack.enter_context(
            ZmqDataset(photos, transform, **{"batch_size": 4, "server_args": FLAGS} | options)
        )


def images(batches):
    return torch.cat([batch["image"] for batch in batches])


def test_batches_are_the_same_after_a_kill_a_resume_and_with_other_sizes(dataset):
    chain = [CROP, noisy, ops.ColorJitter(0.5)]
    wanted = images(dataset(chain, shuffle=True))
    disturbed = dataset(chain, shuffle=True, prefetch=1)
    batches = iter(disturbed)
    first = [next(batches), next(batches)]
    state, (entry,) = disturbed.state_dict(), servers.started_by_clients()
    os.kill(ask(entry.address).workers[0].pid, signal.SIGKILL)
    assert images([*first, *batches]).equal(wanted)
    resumed = dataset(chain, shuffle=True, batch_size=7, server_args=["--workers", "1"])
    resumed.load_state_dict(state)
    assert images(resumed).equal(wanted[8:]) and not images(disturbed).equal(wanted)


@pytest.mark.filterwarnings("ignore:The Python step draws takes most")
def test_a_worker_imports_no_library_until_a_step_does_and_seeds_it_then(photos):
    name = "torch".upper()  # A pickle that named the library would have it imported beforehand.

    @op
    def draws(sample, rng):
        if sample["index"] == 5:
            return sample | {"draw": __import__(name.lower()).rand(()).item()}
        return sample | {"draw": -float(name.lower() in sys.modules)}

    options = {"indices": [1], "batch_size": 1, "server_args": ["--workers=1"]}
    with ZmqDataset(photos, [CROP, draws, ToTensor()], **options) as ds:
        assert next(iter(ds))["draw"] == 0
        ds.indices, found = [5], []
        for _ in range(2):
            ds.set_epoch(0)
            found.append(next(iter(ds))["draw"])
        assert found[0] == found[1]


def test_an_exception_comes_with_its_traceback_and_the_samples_path(dataset):
    @op
    def picky(sample, rng):
        if sample["index"] in (0, 6):
            raise KeyError("no such thing")
        return sample

    failing = dataset([CROP, picky], indices=range(4, 8))
    with pytest.raises(LoaderError, match=r"(?s)picky, on images/6.jpg, .*raise KeyError.*no such"):
        next(iter(failing))
    failing.indices = range(1, 5)
    assert servers.numbers(failing) == [1, 2, 3, 4]


def test_a_step_that_cannot_be_handed_over_is_named(dataset):
    numbers = (each for each in range(9))

    def counting(image):
        return next(numbers)

    class Unloadable:
        def __call__(self, image):
            return image

        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(LoaderError, match="step counting cannot be handed.*a generator"):
        dataset([CROP, noisy, counting])
    with pytest.raises(LoaderError, match=r"(?s)cannot load .*Unloadable.*no number"):
        dataset([CROP, Unloadable()])


@pytest.mark.parametrize(
    ("fault", "how", "bad"), [(os.abort, "SIGABRT", 0), (signal.pause, "no progress", 5)]
)
def test_a_step_that_crashes_or_hangs_is_a_bad_sample(dataset, fault, how, bad):
    """Sample 0 is also among those that are tried as the dataset opens."""

    @op
    def deadly(sample, rng):
        if sample["index"] == bad:
            fault()
        return sample

    ds = dataset([CROP, deadly], indices=[2, bad])
    with pytest.raises(LoaderError, match=f"/{bad}.jpg ends its worker every time .{how}.*step"):
        next(iter(ds))
    ds.indices = [2, 3]
    assert servers.numbers(ds) == [2, 3]


class Loading:
    def __init__(self, *call):
        self.call = call

    def __setstate__(self, state):
        state["call"][0](*state["call"][1:])

    def __call__(self, image):
        return image


def test_a_step_that_blocks_as_it_loads_is_an_error_for_its_own_dataset(dataset):
    other = dataset([CROP, noisy])
    with pytest.raises(LoaderError, match=r"Loading .* \(Loading\).*no progress.*--hang-timeout"):
        dataset([CROP, Loading(signal.pause)])
    assert len(images(other))


def test_imports_that_outlast_the_hang_timeout_together_are_no_hang(dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for number in range(5):
        rest = f"import slow{number + 1}" if number < 4 else ""
        (tmp_path / f"slow{number}.py").write_text(f"import time; time.sleep(0.5)\n{rest}")
    assert len(images(dataset([CROP, Loading(__import__, "slow0")], indices=[0])))


def test_a_blocked_step_ends_with_its_trainer(photos, tmp_path):
    flags, marker = ["--workers=1", "--hang-timeout=3600"], tmp_path / "pid"
    (tmp_path / "train.py").write_text(f"""
import os, signal
from loader_client import ZmqDataset

def block():
    os.symlink(str(os.getpid()), {str(marker)!r})
    signal.pause()

class Blocked:
    __call__ = print
    def __reduce__(self):
        return block, ()

ZmqDataset({str(photos)!r}, Blocked(), server_args={flags})
""")
    with ZmqDataset(photos, CROP, server_args=flags) as other:
        trainer = Script(tmp_path / "train.py")
        try:
            servers.until(marker.is_symlink, "the step to block")
        finally:
            trainer.kill()
        servers.until(lambda: not psutil.pid_exists(int(os.readlink(marker))), "the step to end")
        assert len(images(other))


def test_nothing_that_a_step_sets_reaches_another_dataset(dataset):
    def sets(image):
        os.environ["SET_BY_A_STEP"], np.set_by_a_step = "1", True
        return image

    def reads(image):
        return np.array("SET_BY_A_STEP" in os.environ or hasattr(np, "set_by_a_step"))

    earlier, setting = dataset(reads), dataset([CROP, sets])
    list(setting)
    for found in (images(earlier), images(dataset(reads))):
        assert not found.any()


@pytest.mark.filterwarnings("ignore:The Python step noisy takes most")
def test_a_closed_dataset_leaves_no_process_or_ring_in_the_workers(dataset):
    def held():
        (entry,) = (each for each in servers.started_by_clients() if each.options.hang_timeout == 2)
        found = psutil.Process(entry.pid).children(recursive=True)
        maps = [line for each in found for line in each.memory_maps(grouped=False)]
        return len(found), max(line.size for line in maps if "memfd" in line.path) > 64 << 20

    def settles_at(processes):
        def holds():
            with contextlib.suppress(psutil.Error):
                return held() == (processes, False)

        servers.until(holds, "the forks and the ring to go")

    large = dataset([ops.Resize((1024, 1024)), lambda image: image], indices=range(8))
    list(large)
    assert held()[1]
    small = dataset([CROP, noisy], batch_size=1)
    list(small), large.close()
    settles_at(4)
    small.close()
    settles_at(2)


def test_one_warning_names_a_step_that_takes_most_of_the_time(dataset):
    def sleepy(image):
        time.sleep(0.02)
        return image

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(dataset([CROP, lambda image: image]))
        assert not caught
        slow = dataset([CROP, lambda image: image, sleepy])
        list(slow), list(slow)
    assert ["sleepy takes most" in str(each.message) for each in caught] == [True]


def test_each_pass_has_the_steps_as_they_are_then(dataset):
    class Level:
        level = 1

        def __call__(self, image):
            return np.array(self.level)

    ds = dataset(step := Level(), indices=[0])
    assert images(ds) == 1
    step.level = 2
    assert images(ds) == 2 and len(list(paths.runtime_folder().glob("*.steps"))) == 1
    ds.close()
    assert not list(paths.runtime_folder().glob("*.steps"))


def test_a_step_may_be_a_method_of_the_dataset_or_of_what_holds_it(kept, photos):
    class Filled(ZmqDataset):
        def __init__(self):
            self.value = 3.0
            super().__init__(photos, self.fill, server_args=FLAGS)

        def fill(self, _):
            return np.full((1, 2, 2), self.value)

    class Module:
        def __init__(self):
            self.ds = ZmqDataset(photos, self.fill, server_args=FLAGS)

        def fill(self, _):
            return np.full((1, 2, 2), getattr(self, "value", 3.0))

    with kept.in_use(), Filled() as own, (module := Module()).ds as held:
        for ds, holder in ((own, own), (held, module)):
            assert images(ds).unique().tolist() == [3]
            holder.value, sizes = 5.0, set()
            for _ in range(3):
                assert images(ds).unique().tolist() == [5]
                sizes.add(len(shipping.packed(ds._chain)))
            assert len(sizes) == 1


def test_two_datasets_that_share_a_class_keep_their_own_generators(dataset):
    rng = np.random.default_rng()

    class Draw:
        def __call__(self, image):
            return np.array(rng.random())

    first = dataset(Draw())
    wanted = images(first)
    list(dataset([CROP, Draw()]))
    first.set_epoch(0)
    assert images(first).equal(wanted)


def test_a_script_brings_its_classes_its_modules_and_its_folder(dataset, photos, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import pathlib, numpy, helper
from loader_client import ZmqDataset

class Numbers:
    def __call__(self, image):
        import late
        return numpy.array([helper.number(), late.NUMBER, int(pathlib.Path("number").read_text())])

helper.NUMBER += 10
with ZmqDataset({str(photos)!r}, Numbers(), server_args={FLAGS}) as ds:
    print(*next(iter(ds))["image"][0].tolist())
""")
    for number in (1, 22):
        (tmp_path / "helper.py").write_text(f"NUMBER = {number}\ndef number(): return NUMBER")
        (tmp_path / "late.py").write_text(f"NUMBER = {number}")
        (tmp_path / "number").write_text(str(number))
        printed = Script(tmp_path / "train.py", cwd=tmp_path).output()
        assert printed.split() == [str(number + 10), str(number), str(number)]
    assert "helper" not in sys.modules


def test_the_trainers_globals_hold_beside_what_cannot_be_pickled(dataset, photos, tmp_path):
    (tmp_path / "settings.py").write_text("LATE = 1")
    (tmp_path / "helper.py").write_text("""
import functools, sqlite3, threading, numpy as np
NUMBER, LOCK, BASE = 1, threading.Lock(), sqlite3.connect(":memory:")
RNG, SEEN = np.random.default_rng(), 0

@functools.cache
def cached(): return NUMBER

def see():
    global SEEN
    SEEN = NUMBER

def query(image): return BASE.execute("select 1").fetchone()

class Step:
    @functools.cached_property
    def number(self):
        from settings import LATE
        with LOCK:
            return LATE
""")
    (tmp_path / "train.py").write_text(f"""
import functools, numpy, helper, settings
from loader_client import LoaderError, ZmqDataset

@functools.lru_cache
def of_main(): return 7

def numbers(image):
    helper.see()
    own = helper.cached(), helper.SEEN, helper.Step().number, of_main(), helper.RNG.random()
    return numpy.array(own)

def first(step):
    try:
        with ZmqDataset({str(photos)!r}, step, server_args={FLAGS}) as ds:
            return next(iter(ds))["image"][0].tolist()
    except LoaderError as error:
        return str(error).splitlines()[-1]

helper.NUMBER, settings.LATE = 5, 6
found = first(numbers)
helper.RNG.random()
print(found[:4], found == first(numbers), first(helper.query), sep="\\n")
print(first(lambda image: helper.BASE))
""")
    lines = Script(tmp_path / "train.py", cwd=tmp_path).output().splitlines()
    assert lines[:2] == ["[5.0, 5.0, 6.0, 7.0]", "True"]
    assert ["helper.BASE cannot be pickled" in line for line in lines[2:]] == [True, True]


def test_the_dataset_tells_what_runs_and_what_it_gives(dataset):
    @op
    def with_more(sample, rng):
        return sample | {"weight": 0.5, "note": "text"}

    ds = dataset([CROP, with_more], memory_format=torch.channels_last, dtype=torch.bfloat16)
    assert ds.info.fields["weight"] == "numbers" and ds.info.fields["note"] == "text"
    batch = next(iter(ds))
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    assert batch["image"].equal(next(iter(dataset(CROP, dtype=torch.bfloat16)))["image"])
    with pytest.raises(LoaderError, match="cannot undo a Python step"):
        to_original(torch.zeros(4, 1, 2), batch)


def test_only_a_datasets_own_server_runs_steps_and_only_on_its_private_socket(
    photos, serve, tmp_path, monkeypatch
):
    marker, remote, other = tmp_path / "ran", servers.free_address(), f"ipc://{tmp_path}/s"

    def touching(image):
        marker.touch()
        return image

    def refuses(address):
        with pytest.raises(LoaderError, match="touching is a Python step.*--plugin"):
            ZmqDataset(address, [CROP, touching])

    refuses(serve("--store", photos, "--workers", 1).address)
    flags = ["--workers=1", "--bind", remote, "--insecure", "--bind", other]
    with ZmqDataset(photos, CROP, server_args=flags):
        refuses(remote), refuses(other)
        # The server does not rely on the client to keep the digest back.
        monkeypatch.setattr(link, "_is_private", lambda address: True)
        refuses(remote)
    assert not marker.exists()
