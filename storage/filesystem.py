"""Locations of files: a local `Path`, or a `Url` that fsspec reads."""

import errno
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import fsspec
import tenacity

from tubeflow.errors import ConfigurationError

MAX_ATTEMPT_COUNT = 4
RETRY_DELAY_S = 1.0
HTTP_TIMEOUT_S = 60
#: Marks the stamp of an object that has no ETag or time. No two such stamps are equal.
UNVERSIONED = "unversioned"

_HTTP_PROTOCOLS = ("http", "https")
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}
#: The keys under which fsspec's file systems report an object's version, in order of preference.
_VERSION_KEYS = (
    "ETag", "etag", "Last-Modified", "LastModified", "last_modified", "mtime", "modify", "updated",
    "created",
)  # fmt: skip
#: The query parameters of signed URLs of S3, Google Cloud, CloudFront and Azure.
_SIGNATURE_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|signature|expires|key-pair-id|policy"
    r"|(access_)?token|sig|s[eiprtv]|sip|spr|srt|ss|sk(oid|tid|[estv])",
    re.IGNORECASE,
)


class Url:
    """A remote file or prefix, with the methods of `Path` that readers use.

    `str` and `repr` omit a password, and an HTTP URL's query. Query parameters other than a
    signature identify the file, so a hash of them is appended as `#HASH`.

    Args:
        text: The complete URL.
        stamp: The object's size and version, if a listing has provided them.
    """

    __slots__ = ("_public_text", "_request_text", "protocol", "stamp")

    def __init__(self, text: str, stamp: str | None = None) -> None:
        protocol, _, remainder = text.partition("://")
        self.protocol, self.stamp = protocol.lower(), stamp
        if self.is_http:
            remainder, _, fragment = remainder.partition("#")
            address, _, query = remainder.partition("?")
            public_text = re.sub(r"^[^/]*@", "", address)
            parameters = parse_qsl(query, keep_blank_values=True)
            identity = [pair for pair in parameters if not _SIGNATURE_PARAMETER.fullmatch(pair[0])]
            if identity:
                public_text += "#" + hashlib.sha256(repr(sorted(identity)).encode()).hexdigest()[:8]
            elif re.fullmatch("[0-9a-f]{8}", fragment):
                public_text += f"#{fragment}"
        else:
            remainder = remainder.rstrip("/")
            public_text = re.sub(r"^[^/:]*:[^/]*@", "", remainder)
        self._public_text = f"{self.protocol}://{public_text}"
        self._request_text = f"{self.protocol}://{remainder}"

    def __str__(self) -> str:
        return self._public_text

    def __repr__(self) -> str:
        return f"Url({self._public_text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self._public_text == other._public_text

    def __hash__(self) -> int:
        return hash(self._public_text)

    def __truediv__(self, name: str) -> "Url":
        return self if name == "." else Url(f"{self._request_text}/{name}")

    @property
    def is_http(self) -> bool:
        """Whether the protocol is HTTP or HTTPS, which has files but no prefixes."""
        return self.protocol in _HTTP_PROTOCOLS

    @property
    def parts(self) -> tuple[str, ...]:
        """`PROTOCOL://`, the bucket or host, and the components of the key."""
        components = self._public_text.partition("://")[2].split("/")
        return f"{self.protocol}://", *(map(unquote, components) if self.is_http else components)

    @property
    def name(self) -> str:
        """The last component."""
        return self.parts[-1]

    @property
    def stem(self) -> str:
        """The last component without its suffix."""
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Url":
        """The URL without its last component."""
        return Url((self._public_text if self.is_http else self._request_text).rpartition("/")[0])

    def as_posix(self) -> str:
        """Return the URL without secrets."""
        return self._public_text

    def with_suffix(self, suffix: str) -> "Url":
        """Return the URL with another suffix."""
        return self.parent / PurePosixPath(self.name).with_suffix(suffix).name

    def with_stamp(self, stamp: str) -> Self:
        """Return a copy that denotes the version `stamp` of the object."""
        copy = type(self)(self._request_text, stamp)
        copy._public_text = self._public_text
        return copy

    def exists(self) -> bool:
        """Return whether the object or prefix exists. Raise OSError if that is unknown."""
        return self._read_type() is not None

    def is_file(self) -> bool:
        """Return whether this is an object. Raise OSError if that is unknown."""
        return self._read_type() == "file"

    def is_dir(self) -> bool:
        """Return whether this is a prefix of objects. Raise OSError if that is unknown."""
        return not self.is_http and self._read_type() == "directory"

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Yield the objects and prefixes below this prefix that match `pattern`."""
        names = self.send_request(
            lambda fs, key: [name[len(key) :] for name in fs.glob(f"{key}/{pattern}")]
        )
        return (self / name.strip("/") for name in names)

    def rglob(self, pattern: str) -> Iterator["Url"]:
        """Yield the matches of `pattern` at any depth."""
        return self.glob(f"**/{pattern}")

    def iterdir(self) -> Iterator["Url"]:
        """Yield the objects and prefixes directly below this prefix."""
        return self.glob("*")

    def write_bytes(self, content: bytes) -> None:
        """Replace the object atomically."""
        self.send_request(lambda fs, key: fs.pipe_file(key, content))

    def read_bytes(self) -> bytes:
        """Return the object's content."""
        return self.send_request(lambda fs, key: fs.cat_file(key))

    def read_text(self, encoding: str = "utf-8") -> str:
        """Return the object's decoded content."""
        return self.read_bytes().decode(encoding)

    def fetch_stamp(self) -> str:
        """Request the object's current "size:version"."""
        return _format_stamp(self.send_request(lambda fs, key: fs.info(key)))

    def list_objects(self) -> dict[str, str]:
        """Return the stamp of every object below this prefix, by its key relative to the prefix."""

        def find_objects(fs: Any, key: str) -> dict[str, str]:
            prefix = key.rstrip("/") + "/"
            return {
                name.removeprefix(prefix): _format_stamp(info)
                for name, info in fs.find(key, detail=True).items()
                if name.startswith(prefix) and not name.endswith("/")
            }

        return self.send_request(find_objects)

    def send_request[Result](self, request: Callable[[Any, str], Result]) -> Result:
        """Call `request` with the fsspec file system and the key, and retry transient errors.

        Raises:
            ConfigurationError: The protocol is unsupported, or its package is not installed.
            OSError: The request failed. The exception contains no secret of the URL.
        """
        file_system, key = self._connect()

        def send_once() -> Result:
            try:
                return request(file_system, key)
            except Exception as error:  # Each file system has its own exception classes.
                code, reason = _describe_error(error, self._public_text != self._request_text)
            raise OSError(code, reason, self._public_text)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: getattr(e, "errno", 0) == errno.EIO),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPT_COUNT),
            wait=tenacity.wait_exponential(RETRY_DELAY_S),
            reraise=True,
        )(send_once)

    def _read_type(self) -> str | None:
        try:
            return "file" if self.stamp else self.send_request(lambda fs, key: fs.info(key))["type"]
        except FileNotFoundError:
            return None

    def _connect(self) -> tuple[Any, str]:
        try:
            fsspec.get_filesystem_class(self.protocol)
        except ValueError:
            raise ConfigurationError(
                f"Unsupported URL {self}: fsspec has no protocol {self.protocol!r}."
            ) from None
        except ImportError as error:
            extra = _EXTRAS.get(self.protocol)
            remedy = f"Run `pip install 'tubeflow[{extra}]'`." if extra else f"{error}."
            raise ConfigurationError(f"{self} requires another package. {remedy}") from None
        if self.is_http:
            import aiohttp

            # The default timeout applies to a whole download.
            timeout = aiohttp.ClientTimeout(sock_connect=HTTP_TIMEOUT_S, sock_read=HTTP_TIMEOUT_S)
            options = {"timeout": timeout, "trust_env": True}
            # A signature covers the URL's exact percent-encoding.
            key = quote(self._request_text, safe="%/:?&=@[]+,;!$'()*")
            return fsspec.filesystem("http", encoded=True, client_kwargs=options), key
        if self.protocol in _EXTRAS and self._public_text != self._request_text:
            raise ConfigurationError(f"Remove the credentials from {self}: use AWS_* variables.")
        return fsspec.url_to_fs(self._request_text, use_listings_cache=False)


Location = Path | Url


def parse_location(value: "Location | str") -> Location:
    """Convert a URL to a `Url`, and anything else to a `Path`."""
    if isinstance(value, Url):
        return value
    text = os.fspath(value)
    match = re.match(r"([a-zA-Z][\w+.:-]+):/(/?)", text)
    if not match:
        return Path(text)
    # `Path` collapses the two slashes of a URL, which then resembles a directory named "SCHEME:".
    if not match[2] and match[1] not in fsspec.available_protocols() and Path(text).exists():
        return Path(text)
    if match[1] == "file":
        return Path(unquote(urlsplit(text).path))
    return Url(f"{match[1]}://{text[match.end() :]}")


def resolve_location(value: "Location | str") -> Location:
    """Parse a location, and make a local path absolute."""
    location = parse_location(value)
    return location if isinstance(location, Url) else location.expanduser().resolve()


def require_local_path(value: "Location | str", parameter_name: str) -> Path:
    """Return `value` as a path, or raise ConfigurationError if it is a URL."""
    location = parse_location(value)
    if isinstance(location, Url):
        raise ConfigurationError(f"{parameter_name} must be a local path; got the URL {location}.")
    return location


def get_relative_path(location: Location, root: Location) -> PurePosixPath:
    """Return the components of `location` below `root`, which must contain it."""
    return PurePosixPath(*location.parts[len(root.parts) :])


def read_stamp(location: Location) -> str:
    """Return a text that starts with "size:" and changes with the content, which is not read.

    Raises:
        OSError: The file, directory or object cannot be accessed.
    """
    if isinstance(location, Url):
        return location.stamp or location.fetch_stamp()
    children = list(location.iterdir()) if location.is_dir() else []
    return format_file_stamp(*(path.stat() for path in (*children, location)))


def format_file_stamp(*stats: os.stat_result) -> str:
    """Return "size:mtime:ctime" of some files. A copy can preserve mtime, but not ctime."""
    mtime_ns = max(stat.st_mtime_ns for stat in stats)
    ctime_ns = max(stat.st_ctime_ns for stat in stats)
    return f"{sum(stat.st_size for stat in stats)}:{mtime_ns}:{ctime_ns}"


def _format_stamp(info: dict[str, Any]) -> str:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    if isinstance(version, datetime):  # Some listings give the same time as a number.
        version = version.timestamp()
    version = str(version).strip('"') if version else f"{UNVERSIONED}-{uuid.uuid4().hex}"
    return f"{info.get('size') or 0}:{version}"


def _describe_error(error: BaseException, has_secret: bool) -> tuple[int, str]:
    """Return an errno, which is EIO for a transient error, and a message."""
    # fsspec reports every HTTP failure, even a refused connection, as FileNotFoundError.
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp"):
        error = cause or error
    elif isinstance(cause, TimeoutError):
        error = cause
    response = getattr(cause, "response", None)  # botocore's
    status = getattr(error, "status", None)  # aiohttp's
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    name = type(error).__name__
    reason = (f"HTTP status {status}" if status else name) if has_secret else str(error) or name
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return errno.ENOENT, "No such object or bucket"
    if isinstance(error, FileExistsError) or status == 412:
        return errno.EEXIST, "The condition of the request was not met"
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in name:
        return errno.EACCES, reason
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return error.errno, reason
    is_permanent = status and 400 <= status < 500 and status not in (408, 409, 429)
    return errno.EINVAL if is_permanent or isinstance(error, ValueError) else errno.EIO, reason
