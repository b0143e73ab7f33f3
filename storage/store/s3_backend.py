"""The file operations that the commit protocol needs, on S3.

S3 has neither renames nor locks. A move is a copy within the server, the lock is a lease that its
holder renews, and documents are replaced by conditional writes. A writer that has lost its lease
therefore cannot commit: its successor has replaced the manifest, and deleted its staged files.
"""

import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import pyarrow as pa
from fsspec.asyn import sync

from tubeflow.errors import StoreError
from tubeflow.storage.filesystem import Url
from tubeflow.storage.store.backends import build_lock_error

S3_PROTOCOLS = ("s3", "s3a")
LEASE_RENEWAL_INTERVAL_S = 3.0
#: A lease that was not renewed for this long belongs to a writer that was killed.
LEASE_TIMEOUT_S = 30.0
_LEASE_PATH = ".lock"


class _Document(NamedTuple):
    content: bytes
    etag: str
    #: The time since it was written, by the server's clock.
    age_s: float


class S3Backend:
    """A `Backend` for a prefix of a bucket. Any failed request raises StoreError."""

    def __init__(self, root: Url) -> None:
        self.root = root
        self._etags: dict[str, str | None] = {}

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        owner, is_released = uuid.uuid4().hex, threading.Event()
        lease = self._get_document(_LEASE_PATH)
        deadline = time.monotonic() + (LEASE_TIMEOUT_S - lease.age_s if lease else 0)
        while lease and time.monotonic() < deadline:
            time.sleep(LEASE_RENEWAL_INTERVAL_S / 3)
            etag, lease = lease.etag, self._get_document(_LEASE_PATH)
            if lease and lease.etag != etag:
                raise build_lock_error(self.root)
        if not self._put_document(_LEASE_PATH, owner, lease.etag if lease else None):
            raise build_lock_error(self.root)

        def get_own_lease() -> _Document | None:
            lease = self._get_document(_LEASE_PATH)
            return lease if lease and lease.content.startswith(owner.encode()) else None

        def renew_lease() -> None:
            while not is_released.wait(LEASE_RENEWAL_INTERVAL_S):
                with suppress(StoreError):
                    if lease := get_own_lease():
                        self._put_document(_LEASE_PATH, f"{owner} {uuid.uuid4().hex}", lease.etag)

        thread = threading.Thread(target=renew_lease, name="tubeflow-lease", daemon=True)
        thread.start()
        try:
            wrong_etags = None, f'"{owner}"'
            if any(self._put_document(_LEASE_PATH, f"{owner} test", etag) for etag in wrong_etags):
                raise StoreError(
                    f"The server of {self.root} ignores conditional writes (If-Match and "
                    "If-None-Match), which a store requires. Choose another --store."
                )
            yield
        finally:
            is_released.set()
            thread.join()
            with suppress(StoreError):  # The lease then expires.
                if get_own_lease():
                    self.remove_file(_LEASE_PATH)

    def list_files(self, directory: str) -> dict[str, str]:
        with self._translate_errors(), suppress(FileNotFoundError):
            stamps = (self.root / directory).list_objects()
            return {f"{directory}/{name}": stamp for name, stamp in stamps.items()}
        return {}

    def read_document(self, path: str) -> bytes | None:
        document = self._get_document(path)
        self._etags[path] = document.etag if document else None
        return document.content if document else None

    def replace_document(self, path: str, text: str) -> None:
        if not (etag := self._put_document(path, text, self._etags[path])):
            raise build_lock_error(self.root)
        self._etags[path] = etag

    def open_file(self, path: str) -> pa.NativeFile | None:
        with tempfile.NamedTemporaryFile() as file:

            def download(fs: Any, key: str) -> None:
                fs.get_file(key, file.name, max_concurrency=1)

            with self._translate_errors(), suppress(FileNotFoundError):
                (self.root / path).send_request(download)
                return pa.OSFile(file.name)
        return None

    def write_file(self, path: str, content: pa.Buffer) -> None:
        with self._translate_errors():
            (self.root / path).write_bytes(content.to_pybytes())

    def move_file(self, source: str, destination: str) -> str | None:
        destination_url = self.root / destination
        with self._translate_errors(), suppress(FileNotFoundError):
            (self.root / source).send_request(lambda fs, key: fs.cp_file(key, str(destination_url)))
            self.remove_file(source)
            return destination_url.fetch_stamp()
        return None

    def remove_file(self, path: str) -> None:
        with self._translate_errors(), suppress(FileNotFoundError):
            (self.root / path).send_request(lambda fs, key: fs.rm_file(key))

    def sync_directories(self, paths: Iterable[str]) -> None:
        """Do nothing: a completed request is durable."""

    def _get_document(self, path: str) -> _Document | None:
        def get_object(fs: Any, bucket: str, key: str) -> _Document:
            response = fs.call_s3("get_object", Bucket=bucket, Key=key)
            content = sync(fs.loop, response["Body"].read)
            server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
            age_s = (server_time - response["LastModified"]).total_seconds() - 1  # whole seconds
            return _Document(content, response["ETag"], max(age_s, 0))

        with self._translate_errors(), suppress(FileNotFoundError):
            return self._call_api(path, get_object)
        return None

    def _put_document(self, path: str, text: str, etag: str | None) -> str | None:
        """Write if the object has `etag`, or is absent for None. Return the new ETag, or None."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}

        def put_object(fs: Any, bucket: str, key: str) -> str:
            return fs.call_s3("put_object", Bucket=bucket, Key=key, Body=text, **condition)["ETag"]

        # Without an object, If-Match gives 404. With If-None-Match, that means no bucket.
        conflicts = (FileExistsError, FileNotFoundError) if etag else (FileExistsError,)
        with self._translate_errors(), suppress(*conflicts):
            return self._call_api(path, put_object)
        # A retry conflicts with its own first attempt if only the response was lost.
        document = self._get_document(path)
        return document.etag if document and document.content == text.encode() else None

    def _call_api[Result](self, path: str, request: Callable[[Any, str, str], Result]) -> Result:
        return (self.root / path).send_request(lambda fs, key: request(fs, *fs.split_path(key)[:2]))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot access the store {self.root}: {error.strerror}. Correct that and run "
                "again; finished videos are not recomputed."
            ) from error
