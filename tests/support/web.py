"""A web server on loopback, with the habits of real ones."""

import contextlib
import email.utils
import gzip
import http.server
import threading
import time
import urllib.parse
import zlib

from loader_server.sources.spec import ListSpec
from loader_server.storage import secrets
from tests.support import data


class Site(http.server.ThreadingHTTPServer):
    """It shows a folder.

    Attributes:
        missing: The status for a file that is not there.
        version: The header that tells a file's version, or None.
        gzips: "asked" compresses for a client that accepts it, and "always" for every client.
        before: It gets each request, and may answer with a status, headers and a body.
        asked: The method and the target of each request.
    """

    daemon_threads, request_queue_size = False, 64
    missing, version, gzips, tells_length, knows_ranges = 404, "ETag", None, True, True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.asked, self.before = folder, [], lambda request: None
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"

    def handle_error(self, *_):
        """A client may leave once it has the headers."""

    def gets(self):
        """Return the targets that were fetched since the last call."""
        asked, self.asked = self.asked, []
        return [target for method, target in asked if method == "GET"]


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append((self.command, self.path))
        self.name, _, self.query = self.path.partition("?")
        status, headers, body = self.server.before(self) or self.file(self.name)
        self.send_response(status)
        length = {"Content-Length": len(body)} if self.server.tells_length else {}
        for name, value in (length | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def file(self, name):
        site = self.server
        file = site.folder / urllib.parse.unquote(name, errors="surrogateescape").lstrip("/")
        if not file.is_file():
            return site.missing, {}, b""
        body, date = file.read_bytes(), email.utils.formatdate(file.stat().st_mtime, usegmt=True)
        versions = {"ETag": f'"{zlib.crc32(body)}"', "Last-Modified": date}
        headers = {site.version: versions[site.version]} if site.version else {}
        if site.gzips == "always" or site.gzips and "gzip" in self.headers["Accept-Encoding"]:
            body, headers["Content-Encoding"] = gzip.compress(body, 1, mtime=0), "gzip"
        if not (site.knows_ranges and self.headers["Range"]):
            return 200, headers, body
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
        return (206 if first < len(body) else 416), headers, body[first : last + 1]


@contextlib.contextmanager
def showing(folder):
    folder.mkdir(exist_ok=True)
    with Site(folder) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        try:
            yield site
        finally:
            site.shutdown()
    time.sleep(0.05)  # The client closes its sockets in a thread of its own.


def build(*urls, folder=None, built=None, **flags):
    """Build in this process, from URLs as a user writes them."""
    if "root" in flags:
        flags["root"] = secrets.admit(flags["root"])
    lists = tuple(secrets.admit(x) if isinstance(x, str) else str(x) for x in urls)
    return data.build(ListSpec(lists, **flags), folder, built=built)
