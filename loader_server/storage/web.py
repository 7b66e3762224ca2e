"""Adapt fsspec's HTTP file system to ask for a file's plain bytes, by its URL's own spelling."""

import contextlib
import email.utils
import string
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from loader_client.protocol.errors import LoaderError, printable
from loader_server.storage.remote import is_busy

_SILENT_SECONDS = 30
# A body whose length is not stated is held in memory, and may have no end.
_LARGEST_UNSTATED = 2 << 30


class _SpelledRequest(aiohttp.ClientRequest):
    """A signature covers a URL's spelling, so only what cannot be sent at all is quoted."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        target = urllib.parse.quote(url.raw_path_qs, string.punctuation, errors="surrogateescape")
        spelled = yarl.URL(f"{url.origin()}{target}", encoded=True)
        super().__init__(method, spelled, **options)


def _is_encoded(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "") not in ("", "identity")


def _info_of(reply: aiohttp.ClientResponse) -> dict[str, Any]:
    """Return fsspec's info. Its date is left out if the file could change within that second."""
    if reply.content_type == "text/html" and reply.url.path.endswith("/"):
        return {"type": "directory", "size": 0}
    headers = reply.headers
    info = {name: headers.get(name) for name in ("ETag", "Content-MD5", "Digest")}
    modified, now = (email.utils.parsedate(headers.get(x)) for x in ("Last-Modified", "Date"))
    if modified and now and modified < now:
        info["Last-Modified"] = headers["Last-Modified"]
    return info | {"type": "file", "size": None if _is_encoded(headers) else reply.content_length}


class Web(HTTPFileSystem):
    cachable = False

    def __init__(self, client_kwargs: Mapping[str, Any] | None = None, **options: Any) -> None:
        patience = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        ours = {"timeout": patience, "trust_env": True, "requote_redirect_url": False}
        session = {**ours, "request_class": _SpelledRequest, **(client_kwargs or {})}
        super().__init__(client_kwargs=session, **options)

    @contextlib.asynccontextmanager
    async def _asking(self, method: str, url: str, **headers: str) -> AsyncIterator[Any]:
        """Send a request that asks for no compression, as a range counts in the bytes as sent."""
        headers = self.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"} | headers
        session, options = await self.set_session(), self.kwargs | {"headers": headers}
        async with session.request(method, yarl.URL(url, encoded=True), **options) as reply:
            reply.raise_for_status()
            yield reply

    async def _info(self, url: str, **_: object) -> dict[str, Any]:
        """Try HEAD and then GET, as a server or a signature may allow only GET."""
        try:
            async with self._asking("HEAD", url) as reply:
                if (info := _info_of(reply))["size"]:
                    return info
        except aiohttp.ClientError as error:
            if is_busy(error):
                raise
        async with self._asking("GET", url) as reply:
            return _info_of(reply)

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **_: object
    ) -> bytes:
        """Return the range, or else the whole file, if the server cannot give a range of it."""
        if end is not None:
            try:
                async with self._asking("GET", url, Range=f"bytes={start}-{end - 1}") as reply:
                    if reply.status != 206 or not _is_encoded(reply.headers):
                        return await _body(url, reply)
            except aiohttp.ClientResponseError as error:
                if error.status != 416:  # The range may lie behind the compressed bytes.
                    raise
        async with self._asking("GET", url) as reply:
            return await _body(url, reply)


async def _body(url: str, reply: aiohttp.ClientResponse) -> bytes:
    if reply.content_length is not None and not _is_encoded(reply.headers):
        return await reply.read()
    pieces, size = [], 0
    async for piece in reply.content.iter_any():
        pieces.append(piece)
        if (size := size + len(piece)) > _LARGEST_UNSTATED:
            raise LoaderError(
                f"{printable(url)} is past the limit of 2 GiB for a file whose server does not "
                "tell its size. Download it."
            )
    return b"".join(pieces)
