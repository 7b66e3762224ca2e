import operator
import os
import shutil
import signal

import msgspec
import pytest
import torch

from benchmarks.relay import Relay
from loader_client import LoaderError, ZmqDataset, ops
from loader_client.protocol.keys import read_pair
from tests.support import data, servers
from tests.support.data import PHOTO_OPS
from tests.support.rewriting import rewriting
from tests.support.servers import digest, digests, free_address, until

SMALL = {"batch_size": 2, "shuffle": True}


@pytest.fixture
def remote(serve):
    return lambda store, *flags: serve(
        "--store", store, "--workers", 1, *servers.over_tcp(), *flags
    )


@pytest.fixture(scope="module")
def real(photos):
    """The TCP address of a server of the photos, for tests that leave it alone."""
    with servers.lasting("--store", photos, "--workers=1", *servers.over_tcp()) as server:
        yield server.address


def digests_at(address, chain, epochs=1, **options):
    with ZmqDataset(address, chain, **options) as ds:
        return digests(ds, epochs)


def test_tcp_gives_the_local_bytes_for_a_quarter_of_the_traffic(real, address):
    local, address = address, real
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


def test_only_the_listed_keys_are_let_in(remote, real, photos, address, tmp_path):
    wanted = digests_at(address, PHOTO_OPS)
    ours, other, mixed = (tmp_path / name for name in ("ours", "other", "mixed"))
    assert [servers.call("keygen", each).returncode for each in (ours, other, ours)] == [0, 0, 2]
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
        (real, ours, "has no --keys"),
    ]:
        with pytest.raises(LoaderError, match=words):
            ZmqDataset(where, keys=keys, timeout=200)
    assert servers.call("status", address, "--keys", ours).returncode == 0
    stranger = read_pair(mixed, "client")[0].decode()
    assert server.log().count(f"Refused the key {stranger} from 127.0.0.1") == 1


@pytest.mark.parametrize("flag", ["--bind=tcp://127.0.0.1:*", "--ray=local"])
def test_tcp_needs_keys_or_insecure_before_any_build(flag, tmp_path):
    result = servers.call("--list", data.photos(tmp_path, 2), "--store", tmp_path / "store", flag)
    assert result.returncode == 2 and "--keys" in result.stderr and "--insecure" in result.stderr
    assert not (tmp_path / "store").exists()


def test_lost_servers_are_worked_around_and_used_again(
    remote, real, photos, faces, address, recwarn
):
    killed, stopped, cut_off, changed = (remote(photos) for _ in range(4))
    chain, absent = [ops.RandomResizedCrop(9)], free_address()
    wanted = digests_at(address, chain, 4, **SMALL)
    with Relay(cut_off.address) as relay:
        lost = {killed.address: killed, stopped.address: stopped, relay.address: cut_off}
        with ZmqDataset([*lost, changed.address, real, absent], chain, **SMALL) as ds:

            def stats(name, addresses=lost):
                ds.set_epoch(0)
                assert digests(ds) == wanted[:20]
                return [ds.stats()[f"{each} {name}"] for each in addresses]

            assert f"{absent} does not answer" in str(recwarn.pop(UserWarning).message)
            until(lambda: all(stats("batches", [*lost, real])), "every server to be used")
            ds.set_epoch(0)
            seen = []
            for batch in (batch for _ in range(4) for batch in ds):
                seen.append(digest(batch))
                if len(seen) == 30:
                    relay.is_cut = True
                    relay.silence()
                    killed.kill(), changed.kill()
                    stopped.process.send_signal(signal.SIGSTOP)
            assert seen == wanted
            impostor = remote(faces, "--bind", changed.address)
            until(lambda: all(stats("lost")), "the losses to be noticed", pause=0.05)
            assert not any(stats("up", [*lost, absent])) and all(stats("up", [real]))

            relay.is_cut, before = False, stats("batches")
            stopped.process.send_signal(signal.SIGCONT)
            killed.start()
            until(lambda: all(map(operator.gt, stats("batches"), before)), "them to be used again")
            until(lambda: stats("refused", [changed.address]) == [1], "other data to be noticed")
            assert all(stats("up")) and stats("lost", [real]) == stats("batches", [absent]) == [0]
            assert ds.stats()["refused_servers"] == 1 and not impostor.status()["samples_served"]
    said = [str(each.message) for each in recwarn]
    assert all(any(f"{each} was lost" in text for text in said) for each in lost)
    (refusal,) = (text for text in said if "Not using" in text)
    assert f"{changed.address} has other data" in refusal


@pytest.mark.filterwarnings("ignore:The server at .* was lost")
def test_a_single_connection_that_goes_silent_is_made_anew(real, address):
    with Relay(real) as relay, ZmqDataset(relay.address, PHOTO_OPS, **SMALL) as ds:
        first = digests(ds)
        relay.silence()
        assert first + digests(ds, 3) == digests_at(address, PHOTO_OPS, 4, **SMALL)
        assert ds.stats()["reconnects"] == 1


PLUGIN = """
import os, time, loader_server

@loader_server.op
def pause(sample, rng):
    time.sleep(float(os.environ["PAUSE"]))
    return sample

@loader_server.op
def drift(sample, rng):
    sample["image"] |= int(os.environ["DRIFT"])
    return sample
"""


def test_servers_are_compared_as_the_dataset_opens(serve, real, faces, photos, tmp_path):
    (tmp_path / "odd.py").write_text(PLUGIN)

    def odd(store, pause, drift):
        flags = "--workers=1", "--plugin", tmp_path / "odd.py", *servers.over_tcp()
        return serve("--store", store, *flags, env=os.environ | {"PAUSE": pause, "DRIFT": drift})

    usual, stuck = odd(photos, "0", "0").address, odd(photos, "1000", "1").address
    drifting, slow = odd(photos, "0", "3").address, odd(faces, "1.3", "0").address
    pausing, drifts = ([ops.CenterCrop(9), ops.Custom(name)] for name in ("pause", "drift"))
    with pytest.warns(UserWarning, match="render a probe differently") as said:
        ZmqDataset([usual, stuck, drifting], drifts).close()
    assert len(said) == 1
    # One has no plugin, and the other has other data and is slow to open.
    for other, chain in ((real, pausing[:1]), (slow, pausing)):
        with pytest.raises(LoaderError, match="fingerprint"):
            ZmqDataset([other, usual], chain)
    with ZmqDataset([stuck, usual], pausing, timeout=1) as ds:
        assert digests(ds) == digests_at(usual, pausing)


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
