import shutil
import signal
import warnings

import msgspec
import pytest
import torch

from benchmarks.relay import Relay
from loader_client import LoaderError, ZmqDataset, ops
from loader_client.protocol.keys import read_pair
from tests.support import data, servers
from tests.support.data import FACE_OPS, PHOTO_OPS
from tests.support.rewriting import rewriting
from tests.support.servers import digest, digests, free_address, until

SMALL = {"batch_size": 2, "shuffle": True}


@pytest.fixture
def remote(serve):
    return lambda store, *flags: serve(
        "--store", store, "--workers", 1, *servers.over_tcp(), *flags
    )


def digests_at(address, chain, epochs=1, **options):
    with ZmqDataset(address, chain, **options) as ds:
        return digests(ds, epochs)


@pytest.fixture(scope="module")
def undisturbed(faces_address):
    return digests_at(faces_address, FACE_OPS, 4, **SMALL)


def test_tcp_gives_the_local_bytes_for_a_quarter_of_the_traffic(remote, photos, address):
    local = address
    address = remote(photos).address
    grey = [ops.RandomResizedCrop((9, 13)), ops.Grayscale(), ops.Normalize(0.4, 0.3)]
    for chain, options in [
        (PHOTO_OPS, {"dtype": torch.float16}),
        (PHOTO_OPS, {"dtype": torch.bfloat16, "memory_format": torch.channels_last}),
        (PHOTO_OPS[:1], {"dtype": torch.uint8}),
        (grey, {"memory_format": torch.channels_last}),
        ([*PHOTO_OPS, ops.RandomErasing(), ops.MixUp()], {"dtype": torch.float16}),
    ]:
        with ZmqDataset(address, chain, batch_size=7, **options) as ds:
            assert list(map(digest, list(ds))) == digests_at(local, chain, batch_size=7, **options)
    with (
        Relay(address) as relay,
        ZmqDataset(relay.address, PHOTO_OPS, batch_size=40, sampler=range(40)) as ds,
    ):
        (batch,) = ds
        assert batch["image"].nbytes / 4 < relay.carried < batch["image"].nbytes / 3.5


def test_only_the_listed_keys_are_let_in(remote, photos, address, tmp_path):
    wanted = digests_at(address, PHOTO_OPS)
    ours, other, mixed = (tmp_path / name for name in ("ours", "other", "mixed"))
    assert [servers.run("keygen", each).returncode for each in (ours, other, ours)] == [0, 0, 2]
    shutil.copytree(other, mixed)
    shutil.copy(ours / "server.key", mixed)
    server = remote(photos, "--keys", ours)
    address = server.address
    with ZmqDataset(address, PHOTO_OPS, keys=ours) as ds:
        assert digests(ds) == wanted
    for where, keys, words in [
        (address, mixed, "refused our key. Put"),
        (address, other, "not our server.key"),
        (address, None, "pass keys=DIR"),
        (address, tmp_path, "keygen"),
        (remote(photos).address, ours, "has no --keys"),
    ]:
        with pytest.raises(LoaderError, match=words):
            ZmqDataset(where, keys=keys, timeout=200)
    assert servers.run("status", address, "--keys", ours).returncode == 0
    stranger = read_pair(mixed, "client")[0].decode()
    assert server.log().count(f"Refused the key {stranger} from 127.0.0.1") == 1


@pytest.mark.parametrize("flag", ["--bind=tcp://127.0.0.1:*", "--ray=local"])
def test_tcp_needs_keys_or_insecure_before_any_build(flag, tmp_path):
    result = servers.run("--list", data.photos(tmp_path, 2), "--store", tmp_path / "store", flag)
    assert result.returncode == 2 and "--keys" in result.stderr and "--insecure" in result.stderr
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("fault", ["kill", "stop", "silence"])
def test_a_lost_server_is_worked_around_and_used_again(remote, faces, undisturbed, fault, recwarn):
    lost, other, wanted = remote(faces), remote(faces), undisturbed
    with Relay(lost.address) as relay:
        address = relay.address if fault == "silence" else lost.address
        with ZmqDataset([address, other.address], FACE_OPS, **SMALL) as ds:
            seen = []
            for batch in (batch for _ in range(4) for batch in ds):
                seen.append(digest(batch))
                if len(seen) == 30:
                    assert lost.status()["samples_served"] and other.status()["samples_served"]
                    relay.is_cut = True
                    relay.silence()
                    if fault != "silence":
                        lost.process.send_signal(
                            signal.SIGKILL if fault == "kill" else signal.SIGSTOP
                        )
            assert seen == wanted
            until(lambda: list(ds) and ds.stats()[f"{address} lost"], "the loss to be noticed")
            assert f"{address} was lost" in str(recwarn.pop(UserWarning).message)
            assert not ds.stats()[f"{address} up"] and ds.stats()[f"{other.address} up"]
            relay.is_cut = False
            lost.process.send_signal(signal.SIGCONT)
            if fault == "kill":
                lost.kill()
                lost.start()
            before = lost.status()["samples_served"]

            def serves_again():
                ds.set_epoch(0)
                assert digests(ds) == wanted[:25]
                return lost.status()["samples_served"] > before + 100

            until(serves_again, "the lost server to be used again")
            assert ds.stats()[f"{address} up"] and not ds.stats()[f"{other.address} lost"]


def test_a_server_that_returns_with_other_data_is_dropped(serve, remote, faces, photos, recwarn):
    changed, other, chain = remote(faces), remote(faces), [ops.RandomResizedCrop(9)]
    with ZmqDataset([changed.address, other.address], chain, **SMALL) as ds:
        wanted = digests(ds)
        changed.kill()
        impostor = serve("--store", photos, "--workers", 1, "--bind", changed.address, "--insecure")

        def is_refused():
            ds.set_epoch(0)
            assert digests(ds) == wanted
            return ds.stats()["refused_servers"]

        until(is_refused, "the other data to be noticed")
        assert is_refused() == ds.stats()[f"{changed.address} refused"] == 1
        assert not impostor.status()["samples_served"]
    said = [str(each.message) for each in recwarn if "Not using" in str(each.message)]
    assert len(said) == 1 and f"{changed.address} has other data" in said[0]


def test_a_server_that_never_answers_is_named(remote, faces, recwarn):
    absent = free_address()
    with ZmqDataset([absent, remote(faces).address], FACE_OPS) as ds:
        assert f"{absent} does not answer" in str(recwarn.pop(UserWarning).message)
        assert list(ds)
        assert ds.stats()[f"{absent} up"] == ds.stats()[f"{absent} batches"] == 0


@pytest.mark.filterwarnings("ignore:The server at .* was lost")
def test_a_single_connection_that_goes_silent_is_made_anew(remote, faces, undisturbed):
    with Relay(remote(faces).address) as relay, ZmqDataset(relay.address, FACE_OPS, **SMALL) as ds:
        first = digests(ds)
        relay.silence()
        assert first + digests(ds, 3) == undisturbed
        assert ds.stats()["reconnects"] == 1


def test_servers_with_other_data_or_plugins_are_refused(remote, faces, photos, tmp_path):
    (tmp_path / "extra.py").write_text("")
    first = remote(faces).address
    for other in (remote(photos), remote(faces, "--plugin", tmp_path / "extra.py")):
        with pytest.raises(LoaderError, match="fingerprint"):
            ZmqDataset([first, other.address], batch_size=1)


@pytest.fixture
def slow_to_open(tmp_path):
    """A plugin whose op `pause` takes as many seconds as its server's PAUSE says."""
    (tmp_path / "slow.py").write_text(
        "import os, time, loader_server\n@loader_server.op\ndef pause(sample, rng):\n"
        "    time.sleep(float(os.environ.get('PAUSE', 0)))\n    return sample\n"
    )
    return tmp_path / "slow.py"


def test_a_server_that_is_slow_to_open_is_compared_too(
    remote, faces, photos, slow_to_open, monkeypatch
):
    quick = remote(photos, "--plugin", slow_to_open)
    quick.workers()
    monkeypatch.setenv("PAUSE", "3")
    slow = remote(faces, "--plugin", slow_to_open)
    with pytest.raises(LoaderError, match="fingerprint"):
        ZmqDataset([slow.address, quick.address], [ops.CenterCrop(9), ops.Custom("pause")]).close()


def test_a_server_that_never_opens_holds_up_no_dataset(remote, photos, slow_to_open, monkeypatch):
    quick = remote(photos, "--plugin", slow_to_open)
    quick.workers()
    monkeypatch.setenv("PAUSE", "1000")
    stuck = remote(photos, "--plugin", slow_to_open, "--hang-timeout", 1000)
    chain = [ops.CenterCrop(9), ops.Custom("pause")]
    with ZmqDataset([stuck.address, quick.address], chain, timeout=3) as ds:
        assert digests(ds) == digests_at(quick.address, chain)
    stuck.kill()


def test_servers_that_render_a_probe_differently_get_one_warning(
    remote, photos, tmp_path, monkeypatch
):
    (tmp_path / "drift.py").write_text(
        "import os, loader_server\n@loader_server.op\ndef drift(sample, rng):\n"
        "    sample['image'] |= int(os.environ['DRIFT'])\n    return sample\n"
    )
    addresses = []
    for drift in "013":
        monkeypatch.setenv("DRIFT", drift)
        addresses.append(remote(photos, "--plugin", tmp_path / "drift.py").address)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ZmqDataset(addresses, [ops.CenterCrop(9), ops.Custom("drift")]).close()
    assert sum("render a probe differently" in str(each.message) for each in said) == 1


@pytest.fixture(scope="module")
def real(photos):
    with servers.lasting("--store", photos, "--workers=1", *servers.over_tcp()) as server:
        yield server.address


def _arrays(*entries):
    return "batch", {"arrays": msgspec.msgpack.encode(entries)}, "broke the protocol"


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("opened", {"version": 1}, "Upgrade both"),
        ("opened", {"version": 1, "info": "otherwise"}, "Upgrade both"),
        ("opened", {"slots": -1}, "broke the protocol"),
        ("opened", {"shared": True}, "broke the protocol"),
        ("opened", {"affines": [[1]]}, "broke the protocol"),
        ("batch", {"size": 1 << 20}, "broke the protocol"),
        ("batch", {"arrays": b"\xc1"}, "broke the protocol"),
        _arrays(["image", -1, "object", [40, 3, 1, 1], 0]),
        _arrays(["image", -1, "uint8", [40, 3, 999, 999], 0]),
        _arrays(["image", -1, "uint8", [40, 3], 0]),
        _arrays(["stranger", -1, "int64", [40], 0]),
        _arrays(["label", -1, "int64", [], 0]),
        _arrays(["label", -1, "int64", [40, 0, 1 << 62], 0]),
        _arrays(["label", -1, "int64", [40], 0], ["label", 0, "int64", [40], 0]),
    ],
)
def test_the_client_checks_what_a_server_sends(real, kind, change, words):
    def rewrite(reply, frames):
        return [(reply | change if reply["type"] == kind else reply, frames)]

    with (
        rewriting(real, free_address(), rewrite) as address,
        pytest.raises(LoaderError, match=words),
        ZmqDataset(address, data.PHOTO_OPS) as ds,
    ):
        list(ds)
