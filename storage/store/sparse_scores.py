"""Scores that are mostly zero, which stay sparse in memory until a row group is written.

A table of `detections` may carry the extra column SPARSE_COLUMN. Where it is not null, it replaces
`scores`. Files never have it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

SPARSE_COLUMN = "sparse_scores"
#: The number of scores that are dense at a time.
SCORE_BATCH_SIZE = 1 << 22

_SPARSE_TYPE = pa.struct({
    "label_count": pa.int32(), "label_indices": pa.list_(pa.int32()),
    "values": pa.list_(pa.float32()),
})  # fmt: skip


@dataclass(frozen=True, eq=False)
class SparseScores:
    """A matrix (N, label_count) as its non-zero entries, sorted by `row_indices`."""

    row_count: int
    label_count: int
    row_indices: NDArray[np.integer]
    label_indices: NDArray[np.integer]
    values: NDArray[np.float32]

    def densify_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """Return the rows from `start` to the exclusive `stop`, of shape (count, label_count)."""
        entries = slice(*np.searchsorted(self.row_indices, [start, stop]))
        dense = np.zeros((stop - start, self.label_count), np.float32)
        dense[self.row_indices[entries] - start, self.label_indices[entries]] = self.values[entries]
        return dense


def split_frame_batches(frames: NDArray, label_count: int) -> Iterator[tuple[int, int]]:
    """Split sorted `frames` into row ranges of whole frames and about SCORE_BATCH_SIZE scores."""
    starts = np.searchsorted(frames, frames[:: max(SCORE_BATCH_SIZE // label_count, 1)])
    return pairwise([*np.unique(starts).tolist(), len(frames)])


def encode_sparse_scores(matrices: Sequence[SparseScores | int]) -> pa.ChunkedArray:
    """Return SPARSE_COLUMN for several videos. An integer is the row count of a dense video."""
    chunks = []
    for matrix in matrices:
        if isinstance(matrix, int):
            chunks.append(pa.nulls(matrix, _SPARSE_TYPE))
            continue
        offsets = np.searchsorted(matrix.row_indices, np.arange(matrix.row_count + 1))
        columns = [
            np.full(matrix.row_count, matrix.label_count, np.int32),
            pa.ListArray.from_arrays(offsets, matrix.label_indices.astype(np.int32)),
            pa.ListArray.from_arrays(offsets, matrix.values),
        ]
        chunks.append(pa.StructArray.from_arrays(columns, type=_SPARSE_TYPE))
    return pa.chunked_array(chunks)


def count_dense_bytes(rows: pa.Table) -> int:
    """Return the size that `rows` have in memory when they are read from a file."""
    if SPARSE_COLUMN not in rows.column_names:
        return rows.nbytes
    return rows.nbytes + 4 * pc.sum(_get_field(rows, "label_count"), min_count=0).as_py()


def densify_batches(rows: pa.Table) -> Iterator[pa.Table]:
    """Yield `rows` without SPARSE_COLUMN, in batches of about SCORE_BATCH_SIZE scores."""
    if SPARSE_COLUMN not in rows.column_names:
        yield rows
        return
    batch_size = max(SCORE_BATCH_SIZE // (pc.max(_get_field(rows, "label_count")).as_py() or 1), 1)
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        offsets = np.append(0, _get_field(batch, "label_count").fill_null(0).to_numpy().cumsum())
        label_indices, values = _get_field(batch, "label_indices"), _get_field(batch, "values")
        row_offsets = offsets[pc.list_parent_indices(label_indices).to_numpy()]
        dense = np.zeros(offsets[-1], np.float32)
        dense[row_offsets + label_indices.flatten().to_numpy()] = values.flatten().to_numpy()
        scores = pc.if_else(
            batch[SPARSE_COLUMN].is_valid(),
            pa.ListArray.from_arrays(offsets, dense),
            batch["scores"],
        )
        batch = batch.set_column(batch.column_names.index("scores"), "scores", scores)
        yield batch.drop_columns(SPARSE_COLUMN)


def _get_field(rows: pa.Table, name: str) -> pa.Array:
    return pc.struct_field(rows[SPARSE_COLUMN], name).combine_chunks()
