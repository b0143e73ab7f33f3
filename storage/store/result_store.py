"""The result store: Parquet tables that pandas can read at any time, cues and reports."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.errors import ConfigurationError, StoreError
from tubeflow.storage.atomic_write import TEMPORARY_PREFIX, translate_disk_full_error
from tubeflow.storage.download_cache import get_cache_directory, hash_text
from tubeflow.storage.filesystem import Location, Url, resolve_location
from tubeflow.storage.store.backends import Backend, LocalBackend
from tubeflow.storage.store.cue_files import remove_cues
from tubeflow.storage.store.parquet_files import VIDEOS_BACKUP, TableFiles
from tubeflow.storage.store.paths import (
    BACKBONES_DIRECTORY_NAME,
    SETTINGS_FILE_NAME,
    get_cues_directory,
    get_reports_directory,
    sanitize_file_name,
)
from tubeflow.storage.store.repair import find_damaged_files, mark_rows_lost, repair_tables
from tubeflow.storage.store.s3_backend import S3_PROTOCOLS, S3Backend
from tubeflow.storage.store.schemas import (
    DATA_TABLES,
    SCHEMAS,
    TRACK_TABLES,
    Detections,
    VideoRecord,
    VideoResult,
    decode_detections,
    decode_embeddings,
    decode_records,
    decode_tracks,
    decode_tubes,
    encode_records,
    encode_results,
    split_rows_by_video,
)
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.store.transactions import (
    MANIFEST_PATH,
    MAX_SNAPSHOT_ATTEMPTS,
    DamagedFileError,
    ReplacedFileError,
)

STORE_FORMAT = 2
#: For each table, the cache keys that identify a video's rows in it.
_ROW_KEYS = {
    "tracks": ("tracks_key",),
    "embeddings": ("tracks_key",),
    "detections": ("detections_key", "tracks_key"),
    "boxes": ("detections_key", "tubes_key"),
    "tubes": ("detections_key", "tubes_key"),
}


class Store:
    """A snapshot of a store as of one commit. `Store.open_for_writing` opens one for changes.

    Args:
        root: The store's directory, or its `s3://` prefix.
        prefetch: For a store on S3, the tables to download at once. Reading another table raises
            StoreError if a run has since replaced the requested rows.

    Attributes:
        root: The store's location.
        local_directory: The directory of cues, training caches and reports: `root`, or a
            directory in the user's cache for a store on S3.

    Raises:
        StoreError: `root` is not a store, has a newer format, or cannot be reached.
        ConfigurationError: `root` is a URL of another protocol.
    """

    def __init__(self, root: Location | str, prefetch: Collection[str] = ("videos",)) -> None:
        self._initialize(_create_backend(root))
        self._format, self.settings = _read_header(self._backend)
        files = self._tables.files
        files.take_snapshot(prefetch if isinstance(self.root, Url) else files.directories)

    def _initialize(self, backend: Backend) -> None:
        self._backend, self.root = backend, backend.root
        if isinstance(self.root, Url):
            self.local_directory = get_cache_directory("stores") / hash_text(self.root)
            self.local_directory.mkdir(exist_ok=True)
        else:
            self.local_directory = self.root
        self.cues_directory = get_cues_directory(self.local_directory)
        self.reports_directory = get_reports_directory(self.local_directory)
        self._is_locked = False
        self._tables = TableFiles(backend)
        self._record_files: dict[str, str | None] = {}
        self._report_directories: list[Path] = []

    @classmethod
    def open_existing(cls, root: Location | str) -> Self | None:
        """Open a store for reading, or return None if no run has created it."""
        is_created = _create_backend(root).read_document(SETTINGS_FILE_NAME) is not None
        return cls(root) if is_created else None

    @classmethod
    @contextmanager
    def open_for_writing(cls, root: Location | str) -> Iterator[Self]:
        """Lock the store at `root` for the block. Create, recover, repair and migrate it.

        Raises:
            StoreError: Another process holds the lock, or `root` cannot be used as a store.
            ConfigurationError: `root` is a URL of another protocol.
        """
        backend = _create_backend(root)
        _validate_store_directory(backend)
        with backend.acquire_lock():
            if backend.read_document(SETTINGS_FILE_NAME) is None:
                _write_settings(backend, {})
            store = cls.__new__(cls)
            store._initialize(backend)
            store._format, store.settings = _read_header(backend)
            store._is_locked = True
            try:
                store._prepare_tables()
                yield store
            except Exception:
                with suppress(StoreError):  # A run with failed videos has a report too.
                    store.upload_reports()
                raise
            else:
                store.upload_reports()
            finally:
                store._is_locked = False

    @cached_property
    def records(self) -> dict[str, VideoRecord]:
        """Every video's record, by name."""
        records, self._record_files = {}, {}
        file_names = {*self._tables.list_files("videos"), *self._tables.list_files(VIDEOS_BACKUP)}
        for file_name in sorted(file_names):
            for record in decode_records(self._tables.read_rows("videos", file_name)):
                records[record.video] = record
                self._record_files[record.video] = file_name
        return records

    def read_table(self, table_name: str, records: Iterable[VideoRecord] | None = None) -> pa.Table:
        """Read rows of a table.

        Args:
            table_name: A key of SCHEMAS.
            records: The videos to read; only their files are opened. None reads the whole table.

        Raises:
            StoreError: A file is missing or corrupt, or a video's rows were lost with one.
        """
        records = list(self.records.values() if records is None else records)
        if table_name == "videos":
            return encode_records(records)
        parts = [
            tables.read_rows(table_name, file_name, videos)
            for tables, file_name, videos in self._locate_rows(table_name, records)
        ]
        return pa.concat_tables(parts or [SCHEMAS[table_name].empty_table()])

    def read_detections(self, record: VideoRecord) -> Detections:
        """Read a video's boxes and scores before linking."""
        return decode_detections(self.read_table("detections", [record]), len(record.labels))

    def read_tracks(self, records: Iterable[VideoRecord]) -> dict[str, Tracks]:
        """Read the tracks of some videos, by name. A video without rows has empty arrays."""
        return self._decode_by_video("tracks", records, decode_tracks)

    def read_embeddings(self, records: Iterable[VideoRecord]) -> dict[str, Embeddings]:
        """Read the embeddings of some videos, by name. Without rows, `vectors` is (0, 0)."""
        return self._decode_by_video("embeddings", records, decode_embeddings)

    def scan_embeddings(
        self, records: Iterable[VideoRecord]
    ) -> Iterator[tuple[NDArray[np.object_], Embeddings]]:
        """Yield the embeddings of any number of videos, in blocks of bounded size.

        Args:
            records: The videos to read.

        Yields:
            Each row's video name, and the rows, which have one embedding size. A block can hold
            several videos, and a video can span consecutive blocks.

        Raises:
            StoreError: A file is missing or corrupt.
        """
        for tables, file_name, videos in self._locate_rows("embeddings", records):
            for rows in tables.read_embedding_groups(file_name):
                is_selected = pc.is_in(rows["video"], pa.array(videos))
                sizes = pc.list_value_length(rows["embedding"])
                for size in sizes.filter(is_selected).unique():
                    mask = pc.and_(is_selected, pc.equal(sizes, size))
                    block = rows if pc.all(mask).as_py() else rows.filter(mask)
                    yield block["video"].to_numpy(), decode_embeddings(block)

    def read_tubes(self, records: Iterable[VideoRecord]) -> dict[str, list[Tube]]:
        """Read the tubes of some videos.

        Returns:
            By video name, the tubes in order of `tube_id`. `Tube.label` indexes `record.labels`.

        Raises:
            StoreError: As for `read_table`, or `tubes` and `boxes` disagree.
        """
        records = list(records)
        tubes, boxes = self.read_table("tubes", records), self.read_table("boxes", records)
        expected_box_count = pc.sum(pc.subtract(tubes["stop_frame"], tubes["start_frame"])).as_py()
        if len(boxes) != (expected_box_count or 0):
            raise StoreError(
                f"A run is writing to {self.root}, or was interrupted. Wait for it, or repeat it."
            )
        return decode_tubes(tubes, boxes, records)

    def find_damage(self) -> tuple[list[str], list[VideoRecord]]:
        """Check the table files, without reading those whose size and times are unchanged.

        Returns:
            The relative paths of the files that are missing or corrupt, and the records that
            have lost rows, in those files or earlier, with their `lost_tables`.
        """
        files = self._tables.files
        paths = set(find_damaged_files(self._tables, files.list_stamps()))
        try:
            records = list(self.records.values())
        except DamagedFileError:
            records = []
        for table_name in DATA_TABLES:
            for index, record in enumerate(records):
                if file_name := getattr(record, f"{table_name}_file"):
                    path = f"{table_name}/{file_name}"
                    if path in paths or path not in files.entries:
                        paths.add(path)
                        records[index] = mark_rows_lost(record, table_name)
        return sorted(paths), [record for record in records if record.lost_tables]

    def list_lost_records(self) -> list[VideoRecord]:
        """Return the records that have `lost_tables`."""
        return [record for record in self.records.values() if record.lost_tables]

    def validate_no_lost_rows(self) -> None:
        """Raise a StoreError that names the videos with `lost_tables`, if there are any."""
        if records := self.list_lost_records():
            lines = [f"{record.video}: {describe_lost_rows(record)}" for record in records[:10]]
            raise StoreError(
                f"{self.root} lacks rows of {len(records):,} videos, which the column "
                "`lost_tables` of `videos` marks.\n" + "\n".join(lines)
            )

    def measure_disk_usage(self) -> dict[str, int]:
        """Return the size in bytes of each subdirectory, without hidden files."""
        usage = dict.fromkeys([*SCHEMAS, self.cues_directory.name, self.reports_directory.name], 0)
        if isinstance(self.root, Url):
            stamps = self.root.list_objects()
            sizes = [(key.split("/"), int(stamp.split(":")[0])) for key, stamp in stamps.items()]
        else:
            sizes = []
            for path in self.root.glob("[!.]*/**/[!.]*"):
                with suppress(FileNotFoundError):  # A run can evict a cue at any time.
                    if path.is_file():
                        sizes.append(([*path.relative_to(self.root).parts], path.stat().st_size))
        for parts, size in sorted(sizes):
            if len(parts) > 1 and not any(part.startswith(".") for part in parts):
                usage[parts[0]] = usage.get(parts[0], 0) + size
        return usage

    def get_free_bytes(self) -> int:
        """Return the free space of the file system of `local_directory`."""
        return shutil.disk_usage(self.local_directory).free

    def create_report_directory(self, name: str) -> Path:
        """Create and return the subdirectory of `reports` for `name`, which is sanitized."""
        directory = self.reports_directory / sanitize_file_name(name)
        with translate_disk_full_error(self.local_directory):
            directory.mkdir(parents=True, exist_ok=True)
        self._report_directories.append(directory)
        return directory

    def upload_reports(self) -> None:
        """For a store on S3, upload the directories from `create_report_directory`."""
        while isinstance(self.root, Url) and self._report_directories:
            for path in self._report_directories.pop().glob("[!.]*"):
                key = path.relative_to(self.local_directory).as_posix()
                self._backend.write_file(key, pa.py_buffer(path.read_bytes()))

    def update_settings(self, **settings: Any) -> None:
        """Merge JSON values into `settings`, and write `store.json`."""
        self._require_lock()
        self._format, self.settings = (
            STORE_FORMAT,
            _write_settings(self._backend, self.settings | settings),
        )

    def commit_results(self, results: Iterable[VideoResult]) -> None:
        """Write `results` in one transaction. Of several for one video, the last is used.

        Raises:
            StoreError: The store is open for reading, a file is corrupt, or a request failed.
            DiskFullError: The file system has no space left.
        """
        self._require_lock()
        results_by_video = {result.record.video: result for result in results}
        results = [results_by_video[video] for video in sorted(results_by_video)]
        linked = [result for result in results if result.tubes is not None]
        detected = [result for result in linked if not self._has_current_detections(result.record)]
        subsets = {
            name: [
                result
                for result in results
                if getattr(result, name) is not None or self._has_stale_tracks(result)
            ]
            for name in TRACK_TABLES
        } | {"detections": detected, "boxes": linked, "tubes": linked}
        changes = {
            name: ([result.record.video for result in subset], encode_results(name, subset))
            for name, subset in subsets.items()
        }
        self._apply_changes(changes, [result.record for result in results])

    def remove_videos(self, video_names: Iterable[str]) -> None:
        """Delete the videos' rows, and those of their cues that no other video shares."""
        self._require_lock()
        fingerprints = {video: self.records[video].fingerprint for video in video_names}
        changes = {name: ([*fingerprints], SCHEMAS[name].empty_table()) for name in DATA_TABLES}
        self._apply_changes(changes, [])
        used_fingerprints = {record.fingerprint for record in self.records.values()}
        remove_cues(self.cues_directory, set(fingerprints.values()) - used_fingerprints)

    def _prepare_tables(self) -> None:
        is_migrating = self._format < STORE_FORMAT
        if is_migrating:  # From here on, a writer of format 1 would invalidate the manifest.
            _write_settings(self._backend, self.settings, migrating_from=self._format)
        self._tables.files.begin_writing()
        backbones_directory = self.local_directory / BACKBONES_DIRECTORY_NAME
        for directory in (self.local_directory, self.cues_directory, backbones_directory):
            for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
                path.unlink(missing_ok=True)
        repair_tables(self._tables)
        if is_migrating:
            self._tables.add_missing_columns()
            self.update_settings()

    def _locate_rows(
        self, table_name: str, records: Iterable[VideoRecord]
    ) -> Iterator[tuple[TableFiles, str, list[str]]]:
        """Yield (snapshot, file name, video names) for each file that has rows of `records`."""
        records_by_file = defaultdict(list)
        for record in records:
            if {table_name, "videos"} & {*record.lost_table_names}:
                raise StoreError(f"{self.root}: {record.video}: {describe_lost_rows(record)}")
            if file_name := getattr(record, f"{table_name}_file"):
                records_by_file[file_name].append(record)
        for file_name, file_records in sorted(records_by_file.items()):
            store = self
            for _ in range(MAX_SNAPSHOT_ATTEMPTS):
                try:
                    store._tables.files.open_file(f"{table_name}/{file_name}")
                    break
                except ReplacedFileError:
                    # Most commits only add other videos to a file.
                    store = type(self)(self.root)
                    if not all(store._has_same_rows(table_name, r) for r in file_records):
                        raise
            yield store._tables, file_name, [record.video for record in file_records]

    def _has_same_rows(self, table_name: str, record: VideoRecord) -> bool:
        stored, keys = self.records.get(record.video), _ROW_KEYS[table_name]
        return bool(getattr(record, keys[0])) and all(
            getattr(record, name) == getattr(stored, name, None)
            for name in (*keys, f"{table_name}_file")
        )

    def _decode_by_video[Arrays](
        self, table_name: str, records: Iterable[VideoRecord], decode: Callable[[pa.Table], Arrays]
    ) -> dict[str, Arrays]:
        records = list(records)
        rows = self.read_table(table_name, records)
        video_rows = dict(split_rows_by_video(rows))
        return {record.video: decode(video_rows.get(record.video, rows[:0])) for record in records}

    def _has_new_tracks_key(self, record: VideoRecord) -> bool:
        return self.records.get(record.video, record).tracks_key != record.tracks_key

    def _has_stale_tracks(self, result: VideoResult) -> bool:
        lost_tables = self.records.get(result.record.video, result.record).lost_table_names
        is_lost = not {*TRACK_TABLES, "videos"}.isdisjoint(lost_tables)
        return (is_lost and result.tubes is not None) or self._has_new_tracks_key(result.record)

    def _has_current_detections(self, record: VideoRecord) -> bool:
        if self._has_new_tracks_key(record):
            return False
        stored, key = self.records.get(record.video), record.detections_key
        return bool(key and stored and stored.detections_file and stored.detections_key == key)

    def _apply_changes(
        self, changes: Mapping[str, tuple[list[str], pa.Table]], records: list[VideoRecord]
    ) -> None:
        """Apply {table name: (video names, new rows)}. Videos not in `records` are removed."""
        stored_records = self.records
        removed_videos = set(changes["tubes"][0]) - {record.video for record in records}
        videos = [*removed_videos, *(record.video for record in records)]
        file_columns: dict[str, dict[str, Any]] = {video: {} for video in videos}
        lost_tables = {
            video: stored_records[video].lost_table_names
            for video in videos
            if video in stored_records and stored_records[video].lost_tables
        }
        for table_name, (changed_videos, _) in changes.items():
            restored_tables = {table_name, "videos"} if table_name == "detections" else {table_name}
            for video in lost_tables.keys() & changed_videos:
                lost_tables[video] = sorted({*lost_tables[video]} - restored_tables)
        for video, columns in file_columns.items():
            columns["lost_tables"] = ",".join(lost_tables.get(video, ())) or None
        # A record is added after its rows and removed before them, so it never lacks its rows.
        with self._tables.files.open_transaction(reverse=bool(removed_videos)):
            for table_name, (changed_videos, rows) in changes.items():
                column = f"{table_name}_file"
                files = {
                    video: getattr(stored_records.get(video), column, None) for video in videos
                }
                changed_files = {video: files[video] for video in changed_videos}
                files |= self._tables.replace_rows(table_name, changed_files, rows)
                for video, file_name in files.items():
                    file_columns[video][column] = file_name
            records = [
                replace(record, labels=tuple(record.labels), **file_columns[record.video])
                for record in records
            ]
            files = {video: self._record_files.get(video) for video in videos}
            del self.records  # after an error below, the next access reads them again
            self._record_files |= self._tables.replace_rows(
                "videos", files, encode_records(records)
            )
        stored_records |= {record.video: record for record in records}
        for video in removed_videos:
            del stored_records[video]
        self.records = stored_records

    def _require_lock(self) -> None:
        if not self._is_locked:
            raise StoreError(
                f"The store {self.root} is open for reading. Use Store.open_for_writing()."
            )
        if self._tables.files.recover_transaction():
            vars(self).pop("records", None)


def describe_lost_rows(record: VideoRecord) -> str:
    """Return the error message for a record with `lost_tables`."""
    return (
        f"its rows in {', '.join(record.lost_table_names)} were lost with a damaged file. Make "
        "its source available and run `tubeflow detect` or `tubeflow link` on it, or remove it "
        "with `tubeflow reprocess --prune`."
    )


def _create_backend(root: Location | str) -> Backend:
    location = resolve_location(root)
    if not isinstance(location, Url):
        return LocalBackend(location)
    if location.protocol not in S3_PROTOCOLS or not location.parts[1]:
        raise ConfigurationError(
            f"Unsupported URL {location} for --store. Use a local directory or s3://BUCKET/PREFIX."
        )
    return S3Backend(location)


def _validate_store_directory(backend: Backend) -> None:
    root = backend.root
    if backend.read_document(SETTINGS_FILE_NAME) is not None:
        _read_header(backend)
    elif any((root / name).exists() for name in ("cues", MANIFEST_PATH, *SCHEMAS)) or (
        isinstance(root, Path) and root.is_file()
    ):
        raise StoreError(
            f"{root} contains other files and is not a store. Choose a new --store directory."
        )


def _read_header(backend: Backend) -> tuple[int, dict[str, Any]]:
    """Return the oldest format that a table file can have, and the settings."""
    root = backend.root
    if (content := backend.read_document(SETTINGS_FILE_NAME)) is None:
        raise StoreError(
            f"There is no store at {root}. Select one with --store, or run `tubeflow detect`."
        )
    try:
        header = json.loads(content)
        if header["format"] <= STORE_FORMAT:
            return header.get("migrating_from", header["format"]), header["settings"]
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(
            f"{root / SETTINGS_FILE_NAME} is corrupt or was not written by tubeflow. Restore it, "
            "or choose another --store."
        ) from error
    raise StoreError(
        f"The store {root} has format {header['format']}, and this tubeflow reads up to "
        f"{STORE_FORMAT}. Upgrade tubeflow."
    )


def _write_settings(backend: Backend, settings: dict[str, Any], **header: int) -> dict[str, Any]:
    """Write `store.json`, and return the settings as they are read from it."""
    text = json.dumps({"format": STORE_FORMAT, **header, "settings": settings}, indent=2)
    backend.replace_document(SETTINGS_FILE_NAME, text)
    return json.loads(text)["settings"]
