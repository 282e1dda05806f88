"""A stand-in for S3 on loopback: moto's server, behind a handler that notes each request and can fail it."""

import logging
import os
import threading
import uuid
from contextlib import contextmanager

import fsspec
import pytest

from torchere.plugins.io import files

_ERROR = b"<Error><Code>InternalError</Code><Message>The stand-in is failing.</Message></Error>"


class Bucket:
    def __init__(self, app):
        self._app = app
        self.reset()

    def reset(self):
        self.url = f"s3://bucket/{uuid.uuid4().hex[:8]}"
        self.requests = []
        self.fails = lambda request: False
        """Given a werkzeug request. True answers 500, and "late" does so after the request has taken effect."""

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        self.requests.append(request := Request(environ))
        if not (failure := self.fails(request)):
            return self._app(environ, start_response)
        if failure == "late":
            Response.from_app(self._app, environ, buffered=True)
        else:
            request.get_data()
        return Response(_ERROR, 500)(environ, start_response)

    @property
    def outsider(self):
        """Another client, which shares no cache with torchere's, as in another process."""
        return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)

    def names(self):
        return sorted(f"s3://{path}".removeprefix(f"{self.url}/") for path in self.outsider.find(self.url))


@contextmanager
def reaching(endpoint):
    """Point every client at the endpoint alone. botocore's own retries are off, so that torchere's are tested."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        variables = {
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT"), endpoint),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        patch.setattr(files, "RETRY_PAUSES", (0.01,) * len(files.RETRY_PAUSES))
        yield


def require_s3():
    for package in ("s3fs", "moto.server"):
        pytest.importorskip(package)


@contextmanager
def serving():
    require_s3()
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    bucket = Bucket(DomainDispatcherApplication(create_backend_app))
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    bucket.endpoint = f"http://127.0.0.1:{server.port}"
    (thread := threading.Thread(target=server.serve_forever)).start()
    try:
        with reaching(bucket.endpoint):
            bucket.outsider.makedirs("bucket", exist_ok=True)
            yield bucket
    finally:
        server.shutdown()
        thread.join()
