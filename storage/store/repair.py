"""Detection of missing and corrupt table files, and the repair that makes their videos stale."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import pyarrow.compute as pc

from tubeflow.storage.store.parquet_files import FIRST_FILE_NAME, VIDEOS_BACKUP, TableFiles
from tubeflow.storage.store.schemas import (
    DATA_TABLES,
    SCHEMAS,
    VideoRecord,
    decode_records,
    encode_records,
)
from tubeflow.storage.store.transactions import DamagedFileError, ReplacedFileError, compute_digest

logger = logging.getLogger(__name__)

#: The directory that receives a copy of each corrupt file before it is replaced.
DAMAGED_DIRECTORY = "damaged"
#: For each table, the cache keys without which a run recomputes a video's rows in it.
_RECOMPUTING_KEYS = {
    "tracks": ("tracks_key", "detections_key"),
    "embeddings": ("tracks_key", "detections_key"),
    "detections": ("detections_key",),
    "boxes": ("tubes_key",),
    "tubes": ("tubes_key",),
    "videos": ("tracks_key", "detections_key", "tubes_key"),
}


def find_damaged_files(tables: TableFiles, stamps: dict[str, str]) -> list[str]:
    """Return the paths of the manifest's files that are missing or corrupt.

    Args:
        tables: The store's tables.
        stamps: The result of `FileSet.list_stamps`. A file with an unchanged stamp is not read.
    """
    damaged_paths = []
    for path, entry in tables.files.entries.items():
        try:
            if not entry.digest:
                tables.read_file(path)
            elif stamps.get(path) != entry.stamp:
                tables.files.open_file(path)
        except DamagedFileError:
            damaged_paths.append(path)
        except ReplacedFileError:
            continue
    return sorted(damaged_paths)


def repair_tables(tables: TableFiles) -> None:
    """Make the tables agree with each other again, in one transaction, and create missing ones.

    A damaged file is replaced by an empty one. Its videos then name the table in `lost_tables`,
    and lack the cache keys of those rows. The caller must hold the lock.
    """
    files = tables.files
    stamps = files.list_stamps()
    # A file that was never committed would duplicate rows for a reader of the directory.
    damaged_paths = {*find_damaged_files(tables, stamps), *(stamps.keys() - files.entries.keys())}
    intact_entries = {
        path: replace(
            entry, stamp=stamps[path], digest=entry.digest or compute_digest(files.open_file(path))
        )
        for path, entry in files.entries.items()
        if path not in damaged_paths and (stamps[path] != entry.stamp or not entry.digest)
    }
    is_unchecked = any(not entry.digest for entry in files.entries.values())
    if damaged_paths or is_unchecked or not all(map(tables.list_files, files.directories)):
        for path in sorted(damaged_paths):
            logger.warning("%s is missing or corrupt.", files.backend.root / path)
            if (file := files.backend.open_file(path)) and file.size():
                copy_name = f"{posixpath.dirname(path)}-{compute_digest(file)}.parquet"
                file.seek(0)
                files.backend.write_file(f"{DAMAGED_DIRECTORY}/{copy_name}", file.read_buffer())
        versions = {path: entry.version for path, entry in files.entries.items()}
        with files.open_transaction():
            _stage_consistent_tables(tables, damaged_paths)
        intact_entries = {
            path: entry
            for path, entry in intact_entries.items()
            if files.entries[path].version == versions[path]
        }
    files.update_entries(intact_entries)


def mark_rows_lost(record: VideoRecord, table_name: str) -> VideoRecord:
    """Return the record as it is once its rows in a table are lost."""
    lost_tables = ",".join(sorted({*record.lost_table_names, table_name}))
    keys: dict = dict.fromkeys(_RECOMPUTING_KEYS[table_name], "")
    return replace(record, lost_tables=lost_tables, **keys)


def _stage_consistent_tables(tables: TableFiles, damaged_paths: Collection[str]) -> None:
    def list_file_names(*directories: str) -> list[str]:
        paths = map(posixpath.split, [*tables.files.entries, *damaged_paths])
        return sorted({FIRST_FILE_NAME, *(name for parent, name in paths if parent in directories)})

    stored_records: dict[str, list[VideoRecord]] = {}
    records, record_files = {}, {}
    for file_name in list_file_names("videos", VIDEOS_BACKUP):
        stored_records[file_name] = []
        with suppress(DamagedFileError):
            stored_records[file_name] = decode_records(tables.read_rows("videos", file_name))
        for record in stored_records[file_name]:
            records[record.video], record_files[record.video] = record, file_name

    for table_name in DATA_TABLES:
        _stage_data_table(tables, table_name, list_file_names(table_name), damaged_paths, records)

    records_by_file = defaultdict(list)
    for video, record in records.items():
        records_by_file[record_files.get(video, FIRST_FILE_NAME)].append(record)
    for file_name, old_records in stored_records.items():
        rows = encode_records(records_by_file[file_name])
        paths = f"videos/{file_name}", f"{VIDEOS_BACKUP}/{file_name}"
        entries = [tables.files.entries.get(path) for path in paths if path not in damaged_paths]
        has_two_copies = sum(bool(entry and entry.digest) for entry in entries) == 2
        if not has_two_copies or rows != encode_records(old_records):
            tables.stage_rows("videos", file_name, rows)


def _stage_data_table(
    tables: TableFiles,
    table_name: str,
    file_names: list[str],
    damaged_paths: Collection[str],
    records: dict[str, VideoRecord],
) -> None:
    """Stage the files of one table that contradict `records`, and update `records`."""
    column = f"{table_name}_file"
    expected_videos = defaultdict(set)
    for record in records.values():
        if file_name := getattr(record, column):
            expected_videos[file_name].add(record.video)
    for file_name in sorted({*file_names, *expected_videos}):
        path = f"{table_name}/{file_name}"
        if path in damaged_paths or path not in tables.files.entries:
            videos = set()
            tables.stage_rows(table_name, file_name, SCHEMAS[table_name].empty_table())
        else:
            videos = set(tables.read_file(path, columns=["video"])["video"].unique().to_pylist())
        for video in expected_videos[file_name] - videos:
            records[video] = mark_rows_lost(records[video], table_name)
        duplicated_videos = []
        for video in videos - expected_videos[file_name]:
            record = records.get(video) or mark_rows_lost(VideoRecord(video), "videos")
            if "videos" in record.lost_table_names and not getattr(record, column):
                file_column: dict = {column: file_name}
                records[video] = replace(record, **file_column)
            else:
                duplicated_videos.append(video)
        if duplicated_videos:
            rows = tables.read_file(path).filter(~pc.field("video").isin(duplicated_videos))
            tables.stage_rows(table_name, file_name, rows)
