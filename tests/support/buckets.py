"""moto's S3 server on loopback, with faults put in. Run as a module, this is that server."""

import contextlib
import json
import logging
import subprocess
import sys
import urllib.request

KEY, SECRET = "dummy-key", "dummy-secret-1234"
_DENIED = b"<Error><Code>InvalidAccessKeyId</Code><Message>No such key.</Message></Error>"


class Faulty:
    """A fault has a `method`, a `part` of the path, an `action`, and counts to `skip` and `hit`.

    Listings have two keys a page. Other keys than ours are refused.
    """

    def __init__(self, app):
        self.app, self.faults, self.log = app, [], []

    def __call__(self, environ, start):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if path == "/_control":
            length = int(environ["CONTENT_LENGTH"])
            self.faults = json.loads(environ["wsgi.input"].read(length))
            log, self.log = self.log, []
            start("200 OK", [])
            return [json.dumps(log).encode()]
        if KEY not in environ.get("HTTP_AUTHORIZATION", "") + environ["QUERY_STRING"]:
            start("403 Forbidden", [("Content-Length", str(len(_DENIED)))])
            return [_DENIED]
        if is_listing := "list-type" in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += "&max-keys=2"
        method = "LIST" if is_listing else method
        action = self._action(method, path)
        if action == "503":
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start("503 Slow Down", [("Content-Length", "0")])
            return []
        if action == "replace":
            self._replace(path)
        if action == "403" or action == "hide" and self._is_missing(path):
            start("403 Forbidden", [("Content-Length", "0")])
            return []
        if action == "wait":
            start("503 Slow Down", [("Content-Length", "0"), ("Retry-After", "3600")])
            return []
        body = b"".join(self.app(environ, start))
        if action == "drop":
            backend, bucket, key = self._place(path)
            backend.delete_object(bucket, key)
        self.log.append([method, path, len(body)])
        return [body[: len(body) // 2] if action == "cut" else body]

    def _action(self, method, path):
        for fault in self.faults:
            if fault["method"] == method and fault["part"] in path:
                fault["seen"] = fault.get("seen", 0) + 1
                if 0 < fault["seen"] - fault.get("skip", 0) <= fault.get("hit", 1 << 30):
                    return fault["action"]
        return None

    @staticmethod
    def _place(path):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"], *path[1:].partition("/")[::2]

    def _is_missing(self, path):
        backend, bucket, key = self._place(path)
        return backend.get_object(bucket, key) is None

    def _replace(self, path):
        """With bytes of the same length, so that only its version tells."""
        backend, bucket, key = self._place(path)
        content = backend.get_object(bucket, key).value
        backend.put_object(bucket, key, content[:-1] + bytes([content[-1] ^ 1]))


class Bucket:
    def __init__(self, endpoint, name):
        self.endpoint, self.name, self.url = endpoint, name, f"s3://{name}"
        with self.client() as client:
            client.create_bucket(Bucket=name)

    def client(self):
        import boto3

        return contextlib.closing(boto3.session.Session().client("s3", endpoint_url=self.endpoint))

    def put(self, folder, prefix=""):
        with self.client() as client:
            for file in filter(lambda each: each.is_file(), folder.rglob("*")):
                key = f"{prefix}{file.relative_to(folder)}"
                client.put_object(Bucket=self.name, Key=key, Body=file.read_bytes())

    def names(self):
        with self.client() as client:
            return [each["Key"] for each in client.list_objects(Bucket=self.name)["Contents"]]

    def faults(self, *faults):
        """Put these in place of the earlier ones. Returns the requests since the last call."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.endpoint}/_control", json.dumps(faults).encode()) as reply:
            return json.load(reply)


@contextlib.contextmanager
def running():
    """The server's endpoint."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


if __name__ == "__main__":
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Faulty(create_backend_app("s3")), threaded=True)
    print(server.port, flush=True)
    server.serve_forever()
