"""The commit protocol: atomic changes to a set of files, and consistent snapshots of them.

`manifest.json` has the version and digest of every file. A transaction writes its files under
hidden names, commits by replacing the manifest, and then moves each file to its public name. The
next writer completes any moves that remain, and a reader opens the hidden names in the meantime.
"""

import errno
import hashlib
import json
import os
import posixpath
import re
import resource
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from tubeflow.errors import StoreError
from tubeflow.storage.atomic_write import TEMPORARY_PREFIX
from tubeflow.storage.filesystem import format_file_stamp
from tubeflow.storage.store.backends import Backend, build_lock_error

MANIFEST_PATH = "manifest.json"
MAX_SNAPSHOT_ATTEMPTS = 100
#: The renames of an interrupted commit in format 1.
_JOURNAL_PATH = ".journal"
_FILE_NAME = re.compile(r"part-\d{6}\.parquet")


class DamagedFileError(StoreError):
    """A file is missing, or its content is not what was committed."""


class ReplacedFileError(StoreError):
    """A writer has replaced a file since the snapshot, and the snapshot had not opened it."""


@dataclass(frozen=True)
class FileEntry:
    """A file in the manifest.

    Attributes:
        version: Identifies one write of the file.
        digest: The SHA-256 of the content. None in a store without a manifest.
        stamp: The stamp at which the digest was last correct. None until the file is moved.
        is_contiguous: Whether each row group ends with its embeddings as one plain array.
    """

    version: str
    digest: str | None
    stamp: str | None = None
    is_contiguous: bool = False


@dataclass
class _OpenFile:
    version: str
    handle: pa.NativeFile | None
    verified_stamp: str | None = None


class FileSet:
    """The files `part-NNNNNN.parquet` in some directories of a backend, as of one commit."""

    def __init__(self, backend: Backend, directories: Sequence[str]) -> None:
        self.backend, self.directories = backend, directories
        self.entries: dict[str, FileEntry] = {}
        self._pinned_files: dict[str, _OpenFile] = {}
        self._recent_files: dict[str, _OpenFile] = {}
        self._staged_entries: dict[str, FileEntry] = {}
        self._writer_id = uuid.uuid4().hex
        self._is_writer = self._is_interrupted = False

    def take_snapshot(self, pinned_directories: Collection[str]) -> None:
        """Read the manifest, and open the files of `pinned_directories` as of that commit.

        Raises:
            StoreError: A writer committed during every attempt.
        """
        self.entries, _ = self._read_manifest()
        for _ in range(MAX_SNAPSHOT_ATTEMPTS):
            _reserve_file_descriptors(len(self.entries))
            paths = [path for path in self.entries if posixpath.dirname(path) in pinned_directories]
            for path in paths:
                file = self._pinned_files.get(path)
                if not file or file.version != self.entries[path].version:
                    self._pinned_files[path] = self._open_version(path)
            latest_entries, _ = self._read_manifest()
            if all(self._is_current(path, latest_entries) for path in paths):
                return
            self.entries = latest_entries
        raise StoreError(f"A run changes {self.backend.root} too often to read it. Try again.")

    def list_paths(self, directory: str) -> list[str]:
        """Return the sorted paths of a directory's files."""
        return sorted(path for path in self.entries if path.startswith(f"{directory}/"))

    def open_file(self, path: str) -> pa.NativeFile:
        """Return a handle on a file, which the caller must not close.

        The content is hashed unless the file's stamp is one at which it was found intact.

        Raises:
            DamagedFileError: The file is missing or corrupt.
            ReplacedFileError: The snapshot's version of the file no longer exists.
        """
        if not (entry := self.entries.get(path)):
            raise self.build_damage_error(path)
        directory = posixpath.dirname(path)
        file = self._pinned_files.get(path) or self._recent_files.get(directory)
        if not file or file.version != entry.version:
            file = self._recent_files[directory] = self._open_version(path)
        if _verify_file(file, entry):
            return file.handle
        # A writer must not read the manifest here: its next write would ignore a successor's.
        if not self._is_writer and not self._is_current(path, self._read_manifest()[0]):
            raise ReplacedFileError(
                f"A run changed {self.backend.root / path} while it was read. Try again."
            )
        raise self.build_damage_error(path)

    def build_damage_error(self, path: str) -> DamagedFileError:
        """Return the error for a missing or corrupt file."""
        return DamagedFileError(
            f"{self.backend.root / path} is missing or corrupt. Run `tubeflow reprocess` to "
            "recompute its rows."
        )

    def list_stamps(self) -> dict[str, str]:
        """Return the current stamp of each existing file, including those not in the manifest."""
        return {
            path: stamp
            for directory in self.directories
            for path, stamp in self.backend.list_files(directory).items()
            if self._is_table_path(path)
        }

    def begin_writing(self) -> None:
        """Complete or discard an interrupted transaction. The caller must hold the lock."""
        self._is_writer = True
        self.entries, _ = self._read_manifest()
        self._write_manifest()  # A previous writer that is still alive can no longer commit.
        self._complete_transaction()
        self.backend.remove_file(_JOURNAL_PATH)

    @contextmanager
    def open_transaction(self, *, reverse: bool = False) -> Iterator[None]:
        """Commit the files staged in the block, and move them in that order or in reverse.

        Raises:
            StoreError: The backend failed. The transaction is then whole or absent.
        """
        self.recover_transaction()
        self._staged_entries, self._is_interrupted = {}, True
        try:
            yield
            if self._staged_entries:
                self.backend.sync_directories(self._staged_entries)
                for path, entry in [*self._staged_entries.items()][:: -1 if reverse else 1]:
                    self.entries.pop(path, None)
                    self.entries[path] = entry
                self._write_manifest()
                self._move_staged_files()
            self._is_interrupted = False
        finally:
            with suppress(OSError, StoreError):  # The next transaction or writer tries again.
                self.recover_transaction()

    def recover_transaction(self) -> bool:
        """Adopt the outcome of a failed transaction, and return whether there was one."""
        if not self._is_interrupted:
            return False
        entries, writer_id = self._read_manifest()
        if writer_id != self._writer_id:
            raise build_lock_error(self.backend.root)
        self.entries = entries
        self._complete_transaction()
        self._is_interrupted = False
        return True

    def stage_file(self, path: str, content: pa.Buffer, *, is_contiguous: bool = False) -> None:
        """Write a new version of a file, within a transaction."""
        digest = compute_digest(pa.BufferReader(content))
        entry = FileEntry(uuid.uuid4().hex, digest, None, is_contiguous)
        self.backend.write_file(_get_staged_path(path, entry), content)
        self._staged_entries[path] = entry

    def update_entries(self, entries: dict[str, FileEntry]) -> None:
        """Record new stamps or digests of files whose content is unchanged."""
        if entries:
            self.entries |= entries
            self._write_manifest()

    def _is_table_path(self, path: str) -> bool:
        directory, name = posixpath.split(path)
        return directory in self.directories and bool(_FILE_NAME.fullmatch(name))

    def _is_current(self, path: str, latest_entries: dict[str, FileEntry]) -> bool:
        return path in latest_entries and latest_entries[path].version == self.entries[path].version

    def _open_version(self, path: str) -> _OpenFile:
        entry = self.entries[path]
        staged = None if entry.stamp else self.backend.open_file(_get_staged_path(path, entry))
        return _OpenFile(entry.version, staged or self.backend.open_file(path))

    def _read_manifest(self) -> tuple[dict[str, FileEntry], str | None]:
        """Return the entries and the last writer's ID. Without a manifest, list the files."""
        content = self.backend.read_document(MANIFEST_PATH)
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            manifest = json.loads(content or b"")
            entries = {path: FileEntry(**entry) for path, entry in manifest["files"].items()}
            if all(map(self._is_table_path, entries)):
                return entries, manifest["writer"]
        entries = {
            path: FileEntry(f"{path} {stamp}", None, stamp)
            for path, stamp in self.list_stamps().items()
        }
        for path in json.loads(self.backend.read_document(_JOURNAL_PATH) or b"[]"):
            entries[path] = FileEntry(posixpath.basename(path), None)
        return entries, None

    def _write_manifest(self) -> None:
        files = {path: vars(entry) for path, entry in self.entries.items()}
        text = json.dumps({"writer": self._writer_id, "files": files})
        self.backend.replace_document(MANIFEST_PATH, text)

    def _move_staged_files(self) -> None:
        moved_entries = {}
        for path, entry in self.entries.items():
            if not entry.stamp:
                # Without a staged file, an interrupted writer has moved it: its stamp is unknown.
                stamp = self.backend.move_file(_get_staged_path(path, entry), path) or "unknown"
                moved_entries[path] = replace(entry, stamp=stamp)
        self.backend.sync_directories(moved_entries)
        self.update_entries(moved_entries)

    def _complete_transaction(self) -> None:
        self._move_staged_files()
        for directory in self.directories:
            for path in self.backend.list_files(directory):
                if posixpath.basename(path).startswith(TEMPORARY_PREFIX):
                    self.backend.remove_file(path)


def compute_digest(file: pa.NativeFile) -> str:
    """Return the SHA-256 of a file, as 32 hexadecimal digits."""
    digest, block_size = hashlib.sha256(), 1 << 20
    for offset in range(0, file.size(), block_size):
        digest.update(file.read_at(block_size, offset))
    return digest.hexdigest()[:32]


def _verify_file(file: _OpenFile, entry: FileEntry) -> bool:
    """Return whether an open file has the content of `entry`."""
    if not file.handle:
        return False
    try:
        stamp = format_file_stamp(os.fstat(file.handle.fileno()))
        is_verified = not entry.digest or stamp in (entry.stamp, file.verified_stamp)
        if not is_verified and compute_digest(file.handle) != entry.digest:
            return False
    except OSError as error:
        if error.errno != errno.ESTALE:  # On NFS, another machine has replaced the file.
            raise
        return False
    file.verified_stamp = stamp
    return True


def _get_staged_path(path: str, entry: FileEntry) -> str:
    return f"{posixpath.dirname(path)}/{TEMPORARY_PREFIX}{entry.version}"


def _reserve_file_descriptors(count: int) -> None:
    """Raise the soft limit on open files, which is often 1,024, if a snapshot could reach it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < (limit := 4 * count + 256):
        limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
