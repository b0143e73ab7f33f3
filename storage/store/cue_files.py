"""Flow and part maps on disk: one compressed HDF5 file for each cue of a video.

A file contains `data`, uint8 with a row for each sampled frame, and `frames`, each row's index in
the source video. Its name starts with the video's fingerprint, so it stays valid after a move.
The HDF5 user block, which HDF5 readers skip, has a CRC-32 of the rest of the file.
"""

import os
import shutil
import time
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from tubeflow.errors import DiskFullError
from tubeflow.storage.atomic_write import translate_disk_full_error, write_file_atomically
from tubeflow.storage.download_cache import download_file
from tubeflow.storage.filesystem import Url
from tubeflow.storage.store.paths import CUE_INDEX_FILE_NAME, get_cues_directory

#: Cached cues leave this much of the file system free, for the tables.
RESERVED_FREE_BYTES = 1 << 30
_USER_BLOCK_BYTES = 512
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def get_cue_path(cues_directory: Path, fingerprint: str, kind: str, key: str) -> Path:
    """Return the path of a cue file.

    Args:
        cues_directory: The store's directory of cues.
        fingerprint: The video's content hash.
        kind: `flow` or `parts`.
        key: The cache key of every other input of the cue.
    """
    return cues_directory / fingerprint[:2] / f"{fingerprint}-{kind}-{key}.h5"


def find_newest_cue(cues_directory: Path, fingerprint: str, kind: str) -> Path | None:
    """Return the video's most recently written cue of this kind, with any key, or None."""
    pattern = get_cue_path(cues_directory, fingerprint, kind, "*")
    stats = _read_stats(pattern.parent, pattern.name)
    return max(stats, key=lambda path: stats[path].st_mtime_ns, default=None)


def open_cue(path: Path | None) -> "CueReader | None":
    """Verify and open a cue, and mark it as recently used.

    Returns:
        None if `path` is None, does not exist or is corrupt. A corrupt file is deleted, so that
        the cue is computed again.
    """
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            user_block = file.read(_USER_BLOCK_BYTES)
            if user_block.startswith(_HDF5_SIGNATURE):  # Format 1 has no checksum.
                with CueReader(path) as reader:
                    deque(reader, maxlen=0)
                    is_intact = bool(np.all(np.diff(reader.frames) > 0))
            else:
                is_intact = user_block == _compute_user_block(file)
        if is_intact:
            with suppress(OSError):  # A reader may not own the file.
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return CueReader(path)
    except (FileNotFoundError, PermissionError):
        return None
    except Exception:  # h5py raises many exception types for a corrupt file.
        pass
    with suppress(OSError):
        path.unlink()
    return None


def is_cue_cached(path: Path | None) -> bool:
    """Return whether `open_cue` finds an intact cue."""
    if (reader := open_cue(path)) is None:
        return False
    with reader:
        return True


def evict_cues(cues_directory: Path, max_bytes: float) -> None:
    """Delete the least recently used cues beyond `max_bytes`, and more if the disk is nearly full.

    The cues that `extract` has listed are outputs, and are neither counted nor deleted.
    """
    if not (stats := _read_stats(cues_directory, "*/*.h5")):
        return
    try:
        index = pq.read_table(cues_directory.parent / CUE_INDEX_FILE_NAME).to_pydict()
    except (OSError, pa.ArrowInvalid):
        index = {"flow": [], "parts": []}
    extracted_names = {Path(path).name for path in (*index["flow"], *index["parts"])}
    stats = {path: stat for path, stat in stats.items() if path.name not in extracted_names}
    excess_bytes = max(
        sum(stat.st_size for stat in stats.values()) - max_bytes,
        2 * RESERVED_FREE_BYTES - shutil.disk_usage(cues_directory).free,
    )
    for path in sorted(stats, key=lambda path: max(stats[path].st_atime, stats[path].st_mtime)):
        if excess_bytes <= 0:
            break
        path.unlink(missing_ok=True)
        excess_bytes -= stats[path].st_size


def download_cues(store_root: Url, fingerprint: str, cues_directory: Path) -> None:
    """Copy the cues that `extract` wrote for a video into a store on S3, unless they are local."""
    pattern = get_cue_path(get_cues_directory(Path()), fingerprint, "*", "*")
    for url in store_root.glob(pattern.as_posix()):
        if not (path := cues_directory / url.parent.name / url.name).exists():
            download_file(url, path)


def remove_cues(cues_directory: Path, fingerprints: Collection[str]) -> None:
    """Delete every cue of the videos with these fingerprints."""
    for path in cues_directory.glob("*/*.h5"):
        if path.name.partition("-")[0] in fingerprints:
            path.unlink(missing_ok=True)


class CueWriter:
    """Writes a cue file, atomically at the end of the `with` block.

    Args:
        path: The cue's path.
        max_bytes: If given, the cue is a cache. It is discarded without an error if it exceeds
            this size or the file system is nearly full.
        attributes: The file's HDF5 attributes.

    Raises:
        DiskFullError: The file system has no space left, and `max_bytes` is None.
    """

    def __init__(self, path: Path, max_bytes: float | None = None, **attributes: Any) -> None:
        self.path, self.max_bytes, self.attributes = path, max_bytes, attributes
        self._frames: list[int] = []
        self._byte_count, self._is_discarded = 0, False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with self._discard_when_full(), ExitStack() as stack:
            temporary_path = stack.enter_context(
                write_file_atomically(self.path, self.path.parent.parent)
            )
            # With a Python file object, a full disk raises an OSError that has its errno.
            self._raw_file = stack.enter_context(temporary_path.open("w+b"))
            stack.push(self._write_user_block)
            self._file = stack.enter_context(
                h5py.File(self._raw_file, "w", userblock_size=_USER_BLOCK_BYTES)
            )
            stack.push(self._write_metadata)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        with self._discard_when_full():
            self._stack.__exit__(*exception_info)

    def append(self, block: NDArray[np.uint8], frames: ArrayLike | None = None) -> None:
        """Append rows.

        Args:
            block: uint8 of shape (N, H, W, ...), with the same row shape in every call.
            frames: The rows' source frame indices, of shape (N,). By default, the row indices.
        """
        if self._is_discarded:
            return
        with self._discard_when_full():
            self._write_rows(block, frames)
            if self.max_bytes is not None and (
                self._byte_count > self.max_bytes
                or shutil.disk_usage(self.path.parent).free < RESERVED_FREE_BYTES
            ):
                raise DiskFullError(f"{self.path} exceeds the budget of cached cues.")

    @contextmanager
    def _discard_when_full(self) -> Iterator[None]:
        try:
            with translate_disk_full_error(self.path.parent):
                yield
        except DiskFullError as error:
            if self.max_bytes is None:
                raise
            self._is_discarded = True
            with suppress(DiskFullError, OSError):  # Closing the file flushes it.
                self._stack.__exit__(type(error), error, error.__traceback__)

    def _write_rows(self, block: NDArray[np.uint8], frames: ArrayLike | None) -> None:
        start, shape = len(self._frames), block.shape[1:]
        indices = np.arange(start, start + len(block)) if frames is None else np.asarray(frames)
        if "data" not in self._file:
            self._data = self._file.create_dataset(
                "data", (0, *shape), np.uint8, maxshape=(None, *shape), chunks=(1, *shape),
                compression="gzip", compression_opts=1,
            )  # fmt: skip
        if block.dtype != np.uint8 or (*indices.shape, *self._data.shape[1:]) != block.shape:
            raise ValueError(
                f"Cannot add {block.dtype} {block.shape} for {indices.size} frames "
                f"to a uint8 cue of shape {self._data.shape}."
            )
        self._data.resize(start + len(block), axis=0)
        for index, row in enumerate(block, start):
            chunk = _compress_row(row)
            self._data.id.write_direct_chunk((index, *[0] * row.ndim), chunk)
            self._byte_count += len(chunk)
        self._frames += indices.tolist()

    def _write_metadata(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            if "data" not in self._file:
                self._file["data"] = np.empty(0, np.uint8)
            self._file["frames"] = np.array(self._frames, np.int32)
            self._file.attrs.update(self.attributes)

    def _write_user_block(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            user_block = _compute_user_block(self._raw_file)
            self._raw_file.seek(0)
            self._raw_file.write(user_block)


def _compute_user_block(file: BinaryIO) -> bytes:
    file.seek(_USER_BLOCK_BYTES)
    checksum = 0
    while block := file.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return f"tubeflow crc32 {checksum:08x}".encode().ljust(_USER_BLOCK_BYTES)


def _read_stats(directory: Path, pattern: str) -> dict[Path, os.stat_result]:
    stats = {}
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):  # A run can evict a cue at any time.
            stats[path] = path.stat()
    return stats


def _compress_row(row: NDArray[np.uint8]) -> bytes:
    return zlib.compress(row.tobytes(), 1)


class CueReader:
    """Reads rows of a cue on demand: `reader[8:24]`. `open_cue` verifies the file first."""

    def __init__(self, path: Path) -> None:
        self._file = h5py.File(path, locking=False)
        self._data = self._file["data"]
        self.frames: NDArray[np.int32] = self._file["frames"][:]
        self.attributes = {
            name: np.asarray(value).tolist() for name, value in self._file.attrs.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: int | slice) -> NDArray[np.uint8]:
        return self._data[rows]

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        return (self[row] for row in range(len(self)))

    def read_at_frame(self, frame: int) -> NDArray[np.uint8]:
        """Return the last row at or before the source frame index `frame`."""
        return self[max(int(np.searchsorted(self.frames, frame, side="right")) - 1, 0)]
