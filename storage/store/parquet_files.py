"""The Parquet files of the store's tables.

A table is a directory of files of bounded size. A new video is appended to the last file, and a
recomputed video is replaced within its file. The cost of a change is therefore independent of the
store's size, and replacing one file replaces a video's rows in a table.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tubeflow.storage.store.backends import Backend
from tubeflow.storage.store.schemas import SCHEMAS, split_rows_by_video
from tubeflow.storage.store.sparse_scores import count_dense_bytes, densify_batches
from tubeflow.storage.store.transactions import DamagedFileError, FileSet

#: No video is added to a file whose rows occupy this much memory.
MAX_FILE_BYTES = 16 << 20
ROW_GROUP_SIZE = 1 << 16
EMBEDDING_ROW_GROUP_SIZE = 1 << 13
FIRST_FILE_NAME = "part-000000.parquet"
#: A copy of each file of `videos`, the one table that cannot be recomputed from the others.
VIDEOS_BACKUP = "videos-backup"
_DICTIONARY_COLUMNS = ["video", "label", "status", "model", "labels.list.element", "numbering"]


class TableFiles:
    """The tables of one backend. Only the holder of the store's lock may change them."""

    def __init__(self, backend: Backend) -> None:
        self.files = FileSet(backend, [*SCHEMAS, VIDEOS_BACKUP])

    def list_files(self, table_name: str) -> list[str]:
        """Return a table's file names, oldest first."""
        return list(map(posixpath.basename, self.files.list_paths(table_name)))

    def read_rows(
        self, table_name: str, file_name: str, video_names: list[str] | None = None
    ) -> pa.Table:
        """Read a file's rows: all of them, or those of `video_names`.

        Raises:
            StoreError: The file is missing or corrupt.
        """
        if table_name != "videos":
            return self.read_file(f"{table_name}/{file_name}", video_names)
        try:
            rows = self.read_file(f"videos/{file_name}", video_names)
        except DamagedFileError:
            if file_name not in self.list_files(VIDEOS_BACKUP):
                raise
            rows = self.read_file(f"{VIDEOS_BACKUP}/{file_name}", video_names)
        for name in ("tracks_key", "model_digest"):  # Format 1 lacks these columns.
            index = rows.schema.get_field_index(name)
            rows = rows.set_column(index, name, rows[name].fill_null(""))
        return rows

    def read_file(
        self, path: str, video_names: list[str] | None = None, columns: list[str] | None = None
    ) -> pa.Table:
        """Read rows and columns of the file DIRECTORY/NAME, or raise StoreError."""
        directory = posixpath.dirname(path)
        schema = SCHEMAS["videos" if directory == VIDEOS_BACKUP else directory]
        filters = [("video", "in", video_names)] if video_names else None
        with self._open_file(path) as file:
            return pq.read_table(file, schema=schema, columns=columns, filters=filters)

    def read_embedding_groups(self, file_name: str) -> Iterator[pa.Table]:
        """Yield the row groups of a file of `embeddings`, or raise StoreError."""
        path, schema = f"embeddings/{file_name}", SCHEMAS["embeddings"]
        with self._open_file(path) as file:
            parquet_file = pq.ParquetFile(file)
            for index in range(parquet_file.num_row_groups):
                if self.files.entries[path].is_contiguous:
                    rows = parquet_file.read_row_group(index, schema.names[:-1], use_threads=False)
                    vectors = _read_contiguous_vectors(file, parquet_file.metadata.row_group(index))
                    yield rows.append_column("embedding", vectors)
                else:
                    yield parquet_file.read_row_group(index)

    def add_missing_columns(self) -> None:
        """Rewrite each file that lacks a column of its table, in one transaction per file."""
        for table_name, schema in SCHEMAS.items():
            for file_name in self.list_files(table_name):
                with self._open_file(f"{table_name}/{file_name}") as file:
                    if pq.read_schema(file).names == schema.names:
                        continue
                with self.files.open_transaction():
                    self.stage_rows(table_name, file_name, self.read_rows(table_name, file_name))

    def replace_rows(
        self, table_name: str, current_files: Mapping[str, str | None], rows: pa.Table
    ) -> dict[str, str | None]:
        """Stage the replacement of some videos' rows, within a transaction.

        Args:
            table_name: A key of SCHEMAS.
            current_files: Each video to replace, with its file name, or None if it has no rows.
            rows: The new rows. Those of one video must be adjacent.

        Returns:
            `current_files` as it is after the transaction.
        """
        new_files: dict[str, str | None] = dict.fromkeys(current_files)
        added_rows, removed_videos = defaultdict(list), defaultdict(list)
        for video, file_name in current_files.items():
            if file_name:
                removed_videos[file_name].append(video)

        existing_files = self.list_files(table_name)
        last_file, last_file_bytes = existing_files[-1], 0.0
        row_bytes = count_dense_bytes(rows) / max(len(rows), 1)
        if rows and not all(current_files.values()):
            with self._open_file(f"{table_name}/{last_file}") as file:
                last_file_bytes = pq.read_metadata(file).num_rows * row_bytes
        for video, video_rows in split_rows_by_video(rows):
            if not current_files[video]:
                if last_file_bytes >= MAX_FILE_BYTES:
                    last_file, last_file_bytes = f"part-{int(last_file[5:11]) + 1:06}.parquet", 0
                last_file_bytes += len(video_rows) * row_bytes
            new_files[video] = file_name = current_files[video] or last_file
            added_rows[file_name].append(video_rows)

        for file_name in sorted({*added_rows, *removed_videos}):
            has_rows = file_name in existing_files or removed_videos[file_name]
            old_rows = rows[:0]
            if has_rows and table_name == "detections" and removed_videos[file_name]:
                old_rows = self._read_other_detections(file_name, removed_videos[file_name])
            elif has_rows:
                old_rows = self.read_rows(table_name, file_name)
            if removed_videos[file_name]:
                old_rows = old_rows.filter(~pc.field("video").isin(removed_videos[file_name]))
            new_rows = pa.concat_tables(
                [old_rows, *added_rows[file_name]], promote_options="default"
            )
            self.stage_rows(table_name, file_name, new_rows)
        return new_files

    def stage_rows(self, table_name: str, file_name: str, rows: pa.Table) -> None:
        """Stage the replacement of a whole file, within a transaction."""
        rows = rows.combine_chunks()
        # Sorted by name, so that a reader of one video can skip most row groups.
        if pc.any(pc.greater(rows["video"][:-1], rows["video"][1:])).as_py():
            rows = rows.sort_by("video")
        if table_name == "embeddings":
            content, is_contiguous = _encode_embeddings(rows)
        else:
            # Dictionary encoding is slower to write, and faster when the whole table is read.
            use_dictionary = table_name == "tubes" or _DICTIONARY_COLUMNS
            sink = pa.BufferOutputStream()
            with pq.ParquetWriter(
                sink, SCHEMAS[table_name], use_dictionary=use_dictionary
            ) as writer:
                for batch in densify_batches(rows):
                    writer.write_table(batch, ROW_GROUP_SIZE)
            content, is_contiguous = sink.getvalue(), False
        for directory in (VIDEOS_BACKUP, "videos") if table_name == "videos" else (table_name,):
            self.files.stage_file(f"{directory}/{file_name}", content, is_contiguous=is_contiguous)

    def _read_other_detections(self, file_name: str, video_names: list[str]) -> pa.Table:
        """Read the rows of the other videos. With many labels, the skipped rows can be large."""
        names = self.read_file(f"detections/{file_name}", columns=["video"])["video"].unique()
        if other_names := sorted(set(names.to_pylist()) - set(video_names)):
            return self.read_rows("detections", file_name, other_names)
        return SCHEMAS["detections"].empty_table()

    @contextmanager
    def _open_file(self, path: str) -> Iterator[pa.NativeFile]:
        file = self.files.open_file(path)
        try:
            yield file
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            if getattr(error, "errno", None):  # Arrow's OSError for invalid content has none.
                raise
            raise self.files.build_damage_error(path) from error


def _encode_embeddings(rows: pa.Table) -> tuple[pa.Buffer, bool]:
    """Return a Parquet file, and whether `_read_contiguous_vectors` reads it correctly.

    Each row group has one embedding size and one uncompressed page, which ends with its values.
    """
    sizes = pc.list_value_length(rows["embedding"]).to_numpy()
    boundaries = [0, *np.flatnonzero(np.diff(sizes)) + 1, len(rows)]
    groups = [
        rows[start : min(start + EMBEDDING_ROW_GROUP_SIZE, run_stop)]
        for run_start, run_stop in pairwise(boundaries)
        for start in range(run_start, run_stop, EMBEDDING_ROW_GROUP_SIZE)
    ]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, rows.schema, compression="none", use_dictionary=["video"], data_page_size=1 << 30,
        write_statistics=rows.column_names[:-1],
    ) as writer:  # fmt: skip
        for group in groups:
            writer.write_table(group)
    file = pa.BufferReader(content := sink.getvalue())
    metadata = pq.read_metadata(file)
    return content, all(
        np.array_equal(
            _read_contiguous_vectors(file, metadata.row_group(index)).flatten().view(pa.uint16()),
            group["embedding"].chunk(0).flatten().view(pa.uint16()),
        )
        for index, group in enumerate(groups)
    )


def _read_contiguous_vectors(file: pa.NativeFile, row_group: pq.RowGroupMetaData) -> pa.ListArray:
    """Read the last column without decoding its list levels, which takes 85% of the time."""
    column = row_group.column(row_group.num_columns - 1)
    size, stop = 2 * column.num_values, column.data_page_offset + column.total_compressed_size
    buffer = pa.py_buffer(file.read_at(size, stop - size))
    values = pa.Array.from_buffers(pa.float16(), column.num_values, [None, buffer])
    offsets = np.arange(row_group.num_rows + 1) * (column.num_values // row_group.num_rows)
    return pa.ListArray.from_arrays(offsets, values)
