"""An S3 server on loopback, with injectable failures. It is moto's, run in a thread."""

import logging
import threading
import uuid
from contextlib import contextmanager

import fsspec
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

from tubeflow.storage.filesystem import Url


class S3Server:
    """Attributes: `requests`, the (method, path) so far; `select_failure`, see `handle_request`."""

    def __init__(self):
        self._application = create_backend_app("s3")
        self._lock = threading.Lock()
        self._server = make_server("127.0.0.1", 0, self.handle_request, threaded=True)
        self.requests = []
        self.select_failure = lambda method, path: None
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    @contextmanager
    def serve_requests(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            self._server.shutdown()

    def create_bucket(self):
        """Return the URL of a new bucket. The process must have `environment`."""
        name = f"test-{uuid.uuid4().hex}"
        fsspec.filesystem("s3").mkdir(name)
        return Url(f"s3://{name}")

    def handle_request(self, environment, start_response):
        """Answer with status 503 if `select_failure` returns "request" or "response".

        With "response", the request has taken effect.
        """
        request = environment["REQUEST_METHOD"], environment["PATH_INFO"]
        with self._lock:  # moto's conditional writes are not atomic.
            self.requests.append(request)
            if not (failure := self.select_failure(*request)):
                return list(self._application(environment, start_response))
            if failure == "response":
                list(self._application(environment, lambda *_: None))
        start_response("503 Service Unavailable", [("Content-Length", "0")])
        return []
