"""Fake S3 and Cloud Storage servers on loopback, and an in-process Hub. All record their requests.

S3 is served by moto. Cloud Storage implements the five calls of the JSON API that moejax needs,
because the emulator on PyPI ignores the bounds of a listing.
"""

import contextlib
import hashlib
import itertools
import json
import os
import threading
from typing import NamedTuple
from urllib.parse import quote

from werkzeug import Client, Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

BUCKET = "models"
KEY_ID = "fake-key-id"
SECRET = "fake-secret"
TOKEN = "fake-token"


def build_environment(endpoint):
    """Returns variables that set test credentials, and `endpoint` for every default address."""
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "GCE_METADATA_ROOT": endpoint.removeprefix("http://"),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": TOKEN,
        "TENSORSTORE_GCS_HTTP_URL": endpoint,
        "no_proxy": "127.0.0.1",
    }


class ServedRange(NamedTuple):
    key: str
    start: int
    stop: int


class _SilentRequestHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class FakeServer:
    """The base class of the fake bucket servers.

    Attributes:
        served_ranges: The byte ranges of objects that have been downloaded.
        write_count: The number of requests other than GET and HEAD.
        request_hook: Is called with the key of each request, and may return an error status.
    """

    def __init__(self):
        self.served_ranges = []
        self.write_count = 0
        self.request_hook = lambda key: None
        self._server = make_server(
            "127.0.0.1",
            0,
            Request.application(self._handle_request),
            threaded=True,
            request_handler=_SilentRequestHandler,
        )
        self._server.socket.listen(256)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"

    @contextlib.contextmanager
    def start_background_server(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        yield self
        self._server.shutdown()

    def get_url(self, key):
        return f"{self.scheme}://{BUCKET}/{key}"

    def upload_directory(self, directory, prefix):
        """Stores the files of `directory` below `prefix`, and returns their URL."""
        for path in directory.rglob("*"):
            if path.is_file():
                key = f"{prefix}/{path.relative_to(directory)}".lstrip("/")
                self.put_object(key, path.read_bytes())
        return self.get_url(prefix)

    def _handle_request(self, request):
        key = request.path.partition(self.key_path_prefix)[2] or request.args.get("name", "")
        if request.method not in ("GET", "HEAD"):
            self.write_count += 1
        authorization = request.headers.get("Authorization", "")
        error_status = self.request_hook(key) if self.credential in authorization else 403
        if error_status:
            return self.build_error_response(error_status, authorization)
        response = self.build_response(request, key)
        if key and response.status_code < 300 and self.is_download(request):
            start = response.content_range.start or 0
            self.served_ranges.append(ServedRange(key, start, start + response.content_length))
        return response


class FakeS3(FakeServer):
    scheme = "s3"
    key_path_prefix = f"/{BUCKET}/"
    credential = KEY_ID

    def __init__(self):
        from moto.server import create_backend_app  # slow to import

        super().__init__()
        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()
        self.put_object("", b"")  # creates the bucket

    def put_object(self, key, content):
        path = f"/{BUCKET}/{quote(key)}".rstrip("/")
        assert Client(self._moto).put(path, data=content).status_code == 200

    def build_response(self, request, key):
        with self._lock:
            return Response.from_app(self._moto, request.environ, buffered=True)

    def is_download(self, request):
        return request.method == "GET"

    def build_error_response(self, status, authorization):
        """Like Amazon's errors, the response repeats the credentials of the request."""
        code = "AccessDenied" if status == 403 else "SlowDown"
        return Response(f"<Error><Code>{code}</Code><Sent>{authorization}</Sent></Error>", status)


class FakeCloudStorage(FakeServer):
    scheme = "gs"
    key_path_prefix = f"/b/{BUCKET}/o/"
    credential = TOKEN

    def __init__(self):
        super().__init__()
        self._objects = {}
        self._generations = {}
        self._generation_counter = itertools.count(1)

    def put_object(self, key, content):
        self._generations[key] = str(next(self._generation_counter))
        self._objects[key] = content

    def build_response(self, request, key):
        if request.path.endswith(f"/b/{BUCKET}/o") and request.method == "GET":
            return self._list_objects(request)
        generation = self._generations[key] if key in self._objects else "0"
        if request.args.get("ifGenerationMatch", generation) != generation:
            return self.build_error_response(412, None)
        if request.method == "POST":
            self.put_object(request.args["name"], request.get_data())
            return Response(json.dumps(self._get_metadata(request.args["name"])))
        if key not in self._objects:
            return self.build_error_response(404, None)
        if request.method == "DELETE":
            del self._objects[key]
            return Response(status=204)
        if not self.is_download(request):
            return Response(json.dumps(self._get_metadata(key)))
        response = Response(self._objects[key], headers={"x-goog-generation": generation})
        return response.make_conditional(request, True, len(self._objects[key]))

    def is_download(self, request):
        return request.method == "GET" and request.args["alt"] == "media"

    def build_error_response(self, status, authorization):
        error = {"code": status, "message": "Rejected", "sent": authorization}
        return Response(json.dumps({"error": error}), status)

    def _list_objects(self, request):
        start = request.args.get("startOffset", "")
        end = request.args.get("endOffset")
        keys = [key for key in sorted(self._objects) if start <= key and (not end or key < end)]
        return Response(json.dumps({"items": [self._get_metadata(key) for key in keys]}))

    def _get_metadata(self, key):
        size = str(len(self._objects[key]))
        return {"name": key, "size": size, "generation": self._generations[key]}


class FakeHub:
    """A WSGI application that serves the repository `some/one`.

    Attributes:
        revisions: The directory of each revision. The greatest hash is the newest.
        downloaded_files: The files that have been requested in full.
        error_statuses: The statuses with which the next requests fail.
        supports_ranges: Whether range requests are honored.
    """

    def __init__(self, directory):
        self.revisions = {"a" * 40: directory}
        self.downloaded_files = []
        self.error_statuses = []
        self.supports_ranges = True

    @Request.application
    def __call__(self, request):
        if self.error_statuses:
            return Response(status=self.error_statuses.pop())
        endpoint, _, arguments = request.path.partition("some/one/")[2].partition("/")
        revision, _, key = arguments.partition("/")
        if revision not in self.revisions:
            revision = max(self.revisions)
        directory = self.revisions[revision]
        if endpoint == "resolve":
            content = (directory / key).read_bytes()
            if request.method == "GET" and not request.range:
                self.downloaded_files.append(key)
            headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(content).hexdigest()}
            response = Response(content, headers=headers)
            return response.make_conditional(request, self.supports_ranges, len(content))
        if endpoint == "tree":
            entries = [
                {
                    "type": "file",
                    "path": str(file.relative_to(directory)),
                    "size": file.stat().st_size,
                    "oid": "0",
                }
                for file in directory.rglob("*.*")
            ]
            return Response(json.dumps(entries))
        # A repository's summary need not list its files.
        return Response(json.dumps({"id": "some/one", "sha": revision}))
