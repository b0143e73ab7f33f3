"""Atomic file replacement, and the translation of disk-full errors."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tubeflow.errors import DiskFullError
from tubeflow.storage.filesystem import Location, Url

#: Parquet readers skip names that start with a dot.
TEMPORARY_PREFIX = ".tmp-"


@contextmanager
def write_file_atomically(path: Path, staging_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        staging_directory: The temporary file's directory, on the same file system as `path`.
            By default, the parent of `path`.

    Raises:
        DiskFullError: The file system has no space left.
    """
    temporary_name = f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}"
    temporary_path = (staging_directory or path.parent) / temporary_name
    try:
        with translate_disk_full_error(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            fsync_path(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text` in UTF-8, as `write_file_atomically` does."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_bytes_atomically(location: Location, content: bytes) -> None:
    """Replace a file, as `write_file_atomically` does, or an object."""
    if isinstance(location, Url):
        location.write_bytes(content)
        return
    with write_file_atomically(location) as temporary_path:
        temporary_path.write_bytes(content)


def copy_file_atomically(source: Path, destination: Location) -> None:
    """Copy a local file to a path, as `write_file_atomically` does, or to an object."""
    if isinstance(destination, Url):
        destination.send_request(lambda fs, key: fs.put_file(str(source), key))
        return
    with write_file_atomically(destination) as temporary_path:
        shutil.copyfile(source, temporary_path)


@contextmanager
def translate_disk_full_error(directory: Path) -> Iterator[None]:
    """Convert ENOSPC, EDQUOT and EFBIG in the block to a DiskFullError that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError(
            f"The disk is full: cannot write in {directory}. Free some space and run again; "
            "finished videos are not recomputed."
        ) from error


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the storage device."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
