"""Local copies of remote files, in a cache of bounded size that a user's processes share."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path

from fsspec.callbacks import Callback

from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.filesystem import UNVERSIONED, Location, Url, read_stamp

#: Copies that are not in use are deleted beyond these limits, least recently used first.
MAX_CACHE_BYTES = 2 << 30
MAX_CACHED_FILE_COUNT = 256

#: Called repeatedly during a download, which lets a worker reset its stall timeout.
download_heartbeat: ContextVar[Callable[[], None]] = ContextVar("heartbeat", default=lambda: None)


def get_cache_directory(name: str) -> Path:
    """Create and return a subdirectory of the cache, which only the user can read."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tubeflow"
    (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    return root / name


def hash_text(text: object) -> str:
    """Return a file name that identifies `str(text)`."""
    return sha256(str(text).encode(errors="backslashreplace")).hexdigest()[:32]


@contextmanager
def open_local_copy(location: Location) -> Iterator[Path]:
    """Yield a local path with the content of `location`. A local path is yielded unchanged.

    Raises:
        OSError: The download failed, or the object is no longer the version `location.stamp`.
        DiskFullError: The cache's file system has no space left.
    """
    if not isinstance(location, Url):
        yield location
        return
    stamp, cache_directory = read_stamp(location), get_cache_directory("downloads")
    directory = cache_directory / hash_text(f"{location} {stamp}")
    # The decoder uses the name for its messages, and the suffix to identify the format.
    name = location.name.replace("/", "_").encode()[-200:].decode(errors="ignore")
    path = directory / (name if name.strip(".") else "file")
    while True:
        directory.mkdir(exist_ok=True)
        with suppress(FileNotFoundError), _lock_directory(directory, fcntl.LOCK_SH) as descriptor:
            # Another process may have evicted the directory before it was locked.
            if os.path.samestat(os.fstat(descriptor), directory.stat()):
                lock_descriptor = os.dup(descriptor)
                break
    try:
        os.utime(directory)
        if not path.exists():
            _evict_copies(cache_directory)
            download_file(location.with_stamp(stamp), path)
        yield path
    finally:
        os.close(lock_descriptor)


def fetch_immutable_files(location: Location) -> Path:
    """Return a local path for a file or prefix whose name identifies its content.

    A URL is downloaded once, and its copy is never evicted.

    Raises:
        OSError: The download failed.
    """
    if not isinstance(location, Url):
        return location
    directory = get_cache_directory("models") / hash_text(location)
    path, marker_path = directory / location.name, directory / ".complete"
    if not marker_path.exists():
        if location.is_dir():
            for name in location.list_objects():
                download_file(location / name, path / name)
        else:
            download_file(location, path)
        marker_path.touch()
    return path


def download_file(url: Url, path: Path) -> None:
    """Download an object to `path`, atomically.

    Raises:
        OSError: The download failed, or the object is no longer the version `url.stamp`.
        DiskFullError: The file system has no space left.
    """
    heartbeat = download_heartbeat.get()
    callback = Callback(hooks={"heartbeat": lambda *_, **__: heartbeat()})
    with write_file_atomically(path) as temporary_path:
        url.send_request(lambda fs, key: fs.get_file(key, str(temporary_path), callback=callback))
        if url.stamp and UNVERSIONED not in url.stamp and url.fetch_stamp() != url.stamp:
            raise OSError(errno.ESTALE, "The object was replaced during the run", str(url))


@contextmanager
def _lock_directory(directory: Path, operation: int) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield descriptor
    finally:
        os.close(descriptor)


def _evict_copies(cache_directory: Path) -> None:
    entries = []
    for directory in cache_directory.iterdir():
        with suppress(FileNotFoundError):
            size = sum(path.stat().st_size for path in directory.iterdir())
            entries.append((directory.stat().st_mtime_ns, size, directory))
    total_bytes = 0
    for index, (_, size, directory) in enumerate(sorted(entries, reverse=True)):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES or index >= MAX_CACHED_FILE_COUNT:
            with suppress(OSError), _lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(directory)
