"""The file operations that the commit protocol needs, on a local directory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import filelock
import pyarrow as pa

from tubeflow.errors import StoreError
from tubeflow.storage.atomic_write import (
    fsync_path,
    translate_disk_full_error,
    write_text_atomically,
)
from tubeflow.storage.filesystem import Location, format_file_stamp


class Backend(Protocol):
    """The storage of one store. Paths are relative to `root`, with forward slashes."""

    @property
    def root(self) -> Location:
        """The store's directory or prefix."""

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Exclude other writers for the block, or raise StoreError."""

    def list_files(self, directory: str) -> dict[str, str]:
        """Return the stamp of each file in `directory`, by path. A stamp starts with "size:"."""

    def read_document(self, path: str) -> bytes | None:
        """Return a small file's content, or None if it does not exist."""

    def replace_document(self, path: str, text: str) -> None:
        """Replace a small file atomically and durably. It must have been read before."""

    def open_file(self, path: str) -> pa.NativeFile | None:
        """Return a handle that a later replacement does not affect, or None without a file."""

    def write_file(self, path: str, content: pa.Buffer) -> None:
        """Write a new file. An interruption can leave a part of it."""

    def move_file(self, source: str, destination: str) -> str | None:
        """Replace `destination` atomically, and return its stamp, or None without a `source`."""

    def remove_file(self, path: str) -> None:
        """Delete a file if it exists."""

    def sync_directories(self, paths: Iterable[str]) -> None:
        """Make the creation or replacement of these files durable."""


def build_lock_error(root: Location) -> StoreError:
    """Return the error for a store that has another writer."""
    return StoreError(
        f"Another run is using the store {root}. Wait for it, or choose another --store."
    )


class LocalBackend:
    """A `Backend` that uses renames and a file lock."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        ancestor = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise StoreError(f"Cannot write in {ancestor}. Choose another --store directory.")
        with translate_disk_full_error(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(self.root / ".lock", thread_local=False).acquire(timeout=0)
            except filelock.Timeout:
                raise build_lock_error(self.root) from None
        with lock:
            yield

    def list_files(self, directory: str) -> dict[str, str]:
        stamps = {}
        for path in (self.root / directory).glob("*"):
            with suppress(FileNotFoundError):
                stamps[f"{directory}/{path.name}"] = format_file_stamp(path.stat())
        return stamps

    def read_document(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.root / path).read_bytes()
        return None

    def replace_document(self, path: str, text: str) -> None:
        write_text_atomically(self.root / path, text)
        fsync_path(self.root)

    def open_file(self, path: str) -> pa.NativeFile | None:
        with suppress(FileNotFoundError):
            return pa.OSFile(os.fsencode(self.root / path))
        return None

    def write_file(self, path: str, content: pa.Buffer) -> None:
        with translate_disk_full_error(self.root):
            (self.root / path).parent.mkdir(exist_ok=True)
            (self.root / path).write_bytes(content)
            fsync_path(self.root / path)

    def move_file(self, source: str, destination: str) -> str | None:
        if not (self.root / source).exists():
            return None
        (self.root / destination).parent.mkdir(exist_ok=True)
        return format_file_stamp((self.root / source).replace(self.root / destination).stat())

    def remove_file(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)

    def sync_directories(self, paths: Iterable[str]) -> None:
        for directory in {(self.root / path).parent for path in paths}:
            with suppress(FileNotFoundError):
                fsync_path(directory)
