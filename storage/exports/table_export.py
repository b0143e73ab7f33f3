"""Exports tubes as a CSV or Parquet table with one row per tube and frame."""

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.store import Store
from tubeflow.storage.store.queries import batch_records
from tubeflow.storage.store.schemas import CORNERS

_COLUMNS = ("video", "tube_id", "actor_id", "label", "tube_score", "frame", *CORNERS, "score")
_SORT_KEYS = [(column, "ascending") for column in ("video", "tube_id", "frame")]


def export_csv(store: Store, options: ExportOptions) -> list[Path]:
    """Write UTF-8 CSV with a byte order mark, without which Excel assumes another encoding."""
    tables = map(escape_formulas, _read_tables(store, options))
    return _write_tables(options.output_path, tables, pyarrow.csv.CSVWriter, codecs.BOM_UTF8)


def export_parquet(store: Store, options: ExportOptions) -> list[Path]:
    """Write one Parquet file."""
    return _write_tables(options.output_path, _read_tables(store, options), pq.ParquetWriter)


def _read_tables(store: Store, options: ExportOptions) -> Iterator[pa.Table]:
    """Yield the selected rows in batches of videos, to bound memory use."""
    for records in batch_records(options.records):
        tubes = store.read_table("tubes", records).filter(pc.field("score") >= options.min_score)
        if options.labels:
            tubes = tubes.filter(pc.field("label").isin(list(options.labels)))
        tubes = tubes.rename_columns({"score": "tube_score"})
        rows = store.read_table("boxes", records).join(
            tubes, ["video", "tube_id"], join_type="inner"
        )
        yield rows.select(_COLUMNS).sort_by(_SORT_KEYS)


def _write_tables(
    path: Path, tables: Iterator[pa.Table], open_writer: Callable[..., Any], prefix: bytes = b""
) -> list[Path]:
    table = next(tables)
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(prefix)
        with open_writer(file, table.schema) as writer:
            writer.write_table(table)
            for table in tables:
                writer.write_table(table)
    return [path]


def escape_formulas(table: pa.Table) -> pa.Table:
    """Prefix an apostrophe to the names that a spreadsheet would evaluate as formulas."""
    for name in {"video", "label"} & {*table.column_names}:
        escaped = pc.replace_substring_regex(table[name], r"^('*[=+\-@\t\r])", r"'\1")
        table = table.set_column(table.column_names.index(name), name, escaped)
    return table
