"""A URL is asked for as it was given, and neither its location nor a message holds its secrets."""

import random
import time
import urllib.parse

import pytest

from loader_client import LoaderError
from loader_client.protocol import urls
from loader_client.protocol.errors import printable
from loader_server.storage import secrets


def word(rng, marks):
    """Any part of it that leaks holds a Z, which nothing else does."""
    return "Z" + "".join(rng.choice(marks) + "Z" for _ in range(rng.randrange(4)))


@pytest.mark.parametrize("seed", range(3))
def test_random_secrets_are_sent_and_never_shown(seed):
    rng = random.Random(seed)
    for number in range(300):
        host = rng.choice(
            [f"h{seed}-{number}.example", f"h{seed}-{number}:8080", f"[::{seed}:{number}]:9"]
        )
        user, password = word(rng, "@.-_"), word(rng, [*"@:#!$&'\"*+,;= é", "%2F", "%40"])
        login = rng.choice(["", f"{user}@", f"{user}:{password}@", f":{password}@"])
        value = word(rng, [*"@:/?'\"=", "%2F", "http://"])
        query = rng.choice(["", f"?{value}", f"?a=1&sig={value}", f"?X-Amz-Signature={value}"])
        path = rng.choice(["/a.tar", "/a%20b/c%2Fd.tar", "/a@2x.png", "/get/", ""])
        url = f"{rng.choice(['http', 'https'])}://{login}{host}{path}{query}"
        location = secrets.admit(url)
        assert str(secrets.whole(location)) == url.replace("#", "%23")
        said = printable(f"line 3: '{url}' and {url} fail")
        assert "Z" not in location + secrets.name_of(url) + said, url
        assert f"{host}{path}' and" in said or "://" in query, url
        assert said.startswith("line 3: 'http") and said.endswith(f"{host}{path} fail"), url


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("http://me:Z/Z@host/a.tar", "write / as %2F"),
        ("http://me@corp.com:Z?Z@host/a.tar", "write / as %2F"),
        ("https://me:Z[Z@host/a.tar", "write / as %2F"),
        ("s3://ZZ:Z/Z+Z@bucket/a.tar", "AWS_ACCESS_KEY_ID"),
        ("s3://ZZ:Z@bucket/a.tar", "AWS_ACCESS_KEY_ID"),
        ("zip://a.csv::https://me:Z@host/a.zip?sig=Z", "Give the plain URL"),
    ],
)
def test_a_url_that_is_refused_is_not_shown(url, advice):
    with pytest.raises(LoaderError, match=advice) as refusal:
        secrets.admit(url)
    assert "Z" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "tcp://127.0.0.1:5555, for me@host",
        "tcp://127.0.0.1:* or ipc://@name",
        "ipc:///run/user@1000/socket",
        "s3://bucket/train-00?.tar",
        "hf://datasets/me/set@main/a.parquet",
        "https://host:8443/a@2x.png",
        "C:/me@home/a.png",
    ],
)
def test_what_has_no_secret_is_shown_whole(text):
    assert urls.public(text) == text


def test_masking_a_huge_cell_ends():
    began = time.process_time()
    for piece in ("ab:/", "http://a:", "a", "http://a?", "http://a:b/"):
        urls.public("http://" + piece * ((1 << 18) // len(piece)))
    assert time.process_time() - began < 8


def test_only_a_cloud_s_signature_may_differ_in_one_location():
    def count(*endings):
        return len(
            {secrets.admit(ending.replace("URL", "https://one/a.tar")) for ending in endings}
        )

    assert count("URL", "URL?part=1", "URL?part=2", "URL?token=a", "URL?sig=a", "URL?sp=r") == 6
    assert count("URL?Signature=1", "URL?Signature=2", "https://ann:a@one/a.tar", "URL") == 4
    assert count("ftp://ann:a@one/a", "ftp://ann:b@one/a", "ftp://bob:a@one/a") == 2
    assert count("abfs://one@account/a", "abfs://two@account/a") == 2
    for signature in (
        "X-Amz-Date=N&X-Amz-Signature=N",
        "X-Goog-Date=N&X-Goog-Signature=N",
        "AWSAccessKeyId=N&Expires=N&Signature=N",
        "Policy=N&Signature=N&Key-Pair-Id=N",
        "sv=N&se=N&sp=r&sig=N",
    ):
        one, other = (signature.replace("=N", f"={number}") for number in range(2))
        assert count("URL", f"URL?{one}", f"URL?{other}") == 1
        assert count(f"URL?v=1&{one}", f"URL?v=1&{other}", f"URL?v=2&{one}") == 2


def test_files_borrow_from_the_nearest_url_of_their_host_alone():
    listed = secrets.admit("https://me:pw@near/o/set%2Fa.zip/train.csv?X-Amz-Signature=1")
    images = secrets.admit("https://near/images.zip/all?X-Amz-Signature=2")
    assert [
        str(secrets.whole(location))
        for location in (listed[:-10], images[:-4], "https://far/a", "http://near/a")
    ] == [
        "https://me:pw@near/o/set%2Fa.zip?X-Amz-Signature=1",
        "https://me:pw@near/images.zip?X-Amz-Signature=2",
        "https://far/a",
        "http://near/a",
    ]


def test_any_file_name_reaches_a_web_server_as_itself():
    rng, folder = random.Random(0), secrets.admit("https://names/my%20set")
    for _ in range(300):
        name = "".join(rng.choices([*"a %?#+&=;[]{}é\\\udcff", "%20", "%2F"], k=5))
        sent = urllib.parse.urlsplit(str(secrets.whole(f"{folder}/{name}"))).path
        assert urllib.parse.unquote_plus(sent, errors="surrogateescape") == f"/my set/{name}"
