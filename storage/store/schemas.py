"""The schemas of the store's tables, and conversion between rows and objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.storage.filesystem import Location, parse_location
from tubeflow.storage.store.sparse_scores import SPARSE_COLUMN, SparseScores, encode_sparse_scores
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.video import DEFAULT_FPS, Numbering, Source

CORNERS = ("x1", "y1", "x2", "y2")
#: The tables that depend on the labels.
RESULT_TABLES = ("detections", "boxes", "tubes")
#: The tables that do not.
TRACK_TABLES = ("tracks", "embeddings")
#: For each of these tables, a video's row in `videos` has a column `TABLE_file`.
DATA_TABLES = (*TRACK_TABLES, *RESULT_TABLES)

_TEXT, _INT, _FLOAT, _SECONDS = pa.string(), pa.int32(), pa.float32(), pa.float64()
_BOX = dict.fromkeys(CORNERS, _FLOAT)
SCHEMAS = {
    "tracks": pa.schema({
        "video": _TEXT, "actor_id": _INT, "frame": _INT, **_BOX, "score": _FLOAT,
        "start_s": _SECONDS, "stop_s": _SECONDS, "shot": _INT,
    }),
    "embeddings": pa.schema({
        "video": _TEXT, "actor_id": _INT, "start_frame": _INT, "stop_frame": _INT,
        "start_s": _SECONDS, "stop_s": _SECONDS, "embedding": pa.list_(pa.float16()),
    }),
    "detections": pa.schema({
        "video": _TEXT, "frame": _INT, **_BOX, "scores": pa.list_(_FLOAT), "no_action": _FLOAT,
        "start_s": _SECONDS, "stop_s": _SECONDS, "shot": _INT, "actor_id": _INT,
    }),
    "boxes": pa.schema({"video": _TEXT, "tube_id": _INT, "frame": _INT, **_BOX, "score": _FLOAT}),
    "tubes": pa.schema({
        "video": _TEXT, "tube_id": _INT, "actor_id": _INT, "label": _TEXT, "score": pa.float64(),
        "start_frame": _INT, "stop_frame": _INT, "start_s": _SECONDS, "stop_s": _SECONDS,
    }),
    "videos": pa.schema({
        "video": _TEXT, "path": _TEXT, "status": _TEXT, "error": _TEXT, "frames": _INT,
        "fps": pa.float64(), "width": _INT, "height": _INT, "model": _TEXT,
        "labels": pa.list_(_TEXT), "numbering": _TEXT, "fingerprint": _TEXT, "stamp": _TEXT,
        "detections_key": _TEXT, "tubes_key": _TEXT, "failure_key": _TEXT,
        "detections_file": _TEXT, "boxes_file": _TEXT, "tubes_file": _TEXT,
        "tracks_key": _TEXT, "tracks_file": _TEXT, "embeddings_file": _TEXT,
        "model_digest": _TEXT, "warning": _TEXT, "lost_tables": _TEXT,
    }),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Detections:
    """The scored person boxes of one video, before linking: N boxes and C labels.

    Attributes:
        frames: Source frame indices, (N,).
        boxes: x1, y1, x2, y2 in source pixels, (N, 4).
        scores: The score of each label, (N, C).
        no_action: The score of the background class, (N,).
        start_s: The start time of each box's frame, (N,).
        stop_s: The end time of each box's frame, (N,).
        shot: Shot indices, (N,).
        actor_ids: Each box's actor in the table `tracks`, (N,).
        sparse_scores: If set, it holds the scores, and `scores` has no columns. Only for writing.
    """

    frames: NDArray[np.integer]
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    no_action: NDArray[np.float32] | None = None
    start_s: NDArray[np.float64] | None = None
    stop_s: NDArray[np.float64] | None = None
    shot: NDArray[np.integer] | None = None
    actor_ids: NDArray[np.integer] | None = None
    sparse_scores: SparseScores | None = None

    def __post_init__(self) -> None:
        # Cast to the table's types, so that new and stored detections give identical tubes.
        for name, (dtype, row_shape) in _DETECTION_ARRAYS.items():
            if getattr(self, name) is None:
                continue
            array: NDArray = np.asarray(getattr(self, name), dtype)
            shape = (len(self.frames), *(array.shape[-1:] if row_shape is None else row_shape))
            if array.shape != shape:
                raise ValueError(f"Detections.{name} has shape {array.shape}, not {shape}.")
            object.__setattr__(self, name, array)

    @classmethod
    def create_empty(cls, label_count: int) -> Self:
        """Return detections with no boxes."""
        return cls(np.empty(0, int), np.empty((0, 4), "f4"), np.empty((0, label_count), "f4"))

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def cut_frames(self) -> list[int]:
        """The first frame with a detection in each shot but the first."""
        if self.shot is None:
            return []
        order = np.argsort(self.frames, kind="stable")
        return self.frames[order][1:][np.diff(self.shot[order]) != 0].tolist()


_DETECTION_ARRAYS: dict[str, tuple[type, tuple[int, ...] | None]] = {
    "frames": (np.int32, ()),
    "boxes": (np.float32, (4,)),
    "scores": (np.float32, None),
    "no_action": (np.float32, ()),
    "start_s": (np.float64, ()),
    "stop_s": (np.float64, ()),
    "shot": (np.int32, ()),
    "actor_ids": (np.int32, ()),
}


@dataclass(frozen=True)
class VideoRecord:
    """A row of the table `videos`.

    Each field has the name of its column. `path`, `status`, `error`, `fingerprint`, `stamp` and
    `failure_key` describe the latest attempt. The other fields describe the video's rows in the
    result tables, which a failed attempt does not change.
    """

    video: str
    path: str = ""
    status: Literal["done", "failed"] = "done"
    error: str | None = None
    frames: int = 0
    fps: float = 0.0
    width: int = 0
    height: int = 0
    model: str = ""
    labels: tuple[str, ...] = ()
    numbering: Literal["decoded", "timestamps"] = "decoded"
    fingerprint: str = ""
    stamp: str = ""
    detections_key: str = ""
    tubes_key: str = ""
    failure_key: str = ""
    #: Empty if the video has no tracks stage.
    tracks_key: str = ""
    #: The version of the model that scored the rows. Empty if it is unknown.
    model_digest: str = ""
    #: A limit that the rows reached, such as the maximum number of people.
    warning: str | None = None
    # Set by the store.
    #: The comma-separated tables in which the video's rows were lost with a damaged file.
    lost_tables: str | None = field(default=None, compare=False)
    tracks_file: str | None = field(default=None, compare=False)
    embeddings_file: str | None = field(default=None, compare=False)
    detections_file: str | None = field(default=None, compare=False)
    boxes_file: str | None = field(default=None, compare=False)
    tubes_file: str | None = field(default=None, compare=False)

    @property
    def lost_table_names(self) -> list[str]:
        """The tables in `lost_tables`."""
        return self.lost_tables.split(",") if self.lost_tables else []

    @property
    def location(self) -> Location:
        """The path or URL in `path`."""
        return parse_location(self.path)

    @property
    def source(self) -> Source:
        """The video, with the frame numbering of its stored rows."""
        return Source(self.video, self.location, Numbering(self.numbering, self.frames or None))

    def mark_failed(self, error: object, failure_key: str = "") -> Self:
        """Return a copy with the status `failed`. `failure_key` marks a permanent failure."""
        return replace(
            self, status="failed", error=escape_invalid_utf8(error), failure_key=failure_key
        )


@dataclass(frozen=True)
class VideoResult:
    """The result of processing one video.

    With `tubes=None`, the stored detections and tubes remain. With `tracks=None` or
    `embeddings=None`, the stored ones remain if `record.tracks_key` is unchanged, and are
    removed otherwise.
    """

    record: VideoRecord
    detections: Detections | None = None
    tubes: Sequence[Tube] | None = None
    tracks: Tracks | None = None
    embeddings: Embeddings | None = None
    #: (tube_count, 2): each tube's start and stop time. By default, from `detections`.
    tube_times_s: NDArray[np.float64] | None = None


def escape_invalid_utf8(value: object) -> str:
    """Return `str(value)` with surrogates escaped: Parquet requires UTF-8, and paths do not."""
    return str(value).encode(errors="backslashreplace").decode()


def encode_records(records: Sequence[VideoRecord]) -> pa.Table:
    """Convert records to rows of `videos`."""
    return pa.Table.from_pylist([vars(record) for record in records], SCHEMAS["videos"])


def decode_records(rows: pa.Table) -> list[VideoRecord]:
    """Convert rows of `videos` to records. Each field is read from the column of its name."""
    # Most videos share their labels, so each distinct list is converted once.
    encoded = pc.binary_join(rows["labels"], "\0").combine_chunks().dictionary_encode()
    label_sets = [
        tuple(text.split("\0")) if text else () for text in encoded.dictionary.to_pylist()
    ]
    columns = [
        [label_sets[index] for index in encoded.indices.to_numpy()]
        if record_field.name == "labels"
        else rows[record_field.name].to_numpy().tolist()
        for record_field in fields(VideoRecord)
    ]
    return [VideoRecord(*values) for values in zip(*columns, strict=True)]


def encode_results(table_name: str, results: Sequence[VideoResult]) -> pa.Table:
    """Convert results to rows of one of DATA_TABLES, in the order given."""
    video_columns = {
        result.record.video: result_columns
        for result in results
        if (result_columns := _COLUMN_BUILDERS[table_name](result))
    }
    if not video_columns:
        return SCHEMAS[table_name].empty_table()
    row_counts = [len(next(iter(columns.values()))) for columns in video_columns.values()]
    video_indices = np.repeat(np.arange(len(video_columns)), row_counts)
    table_columns = {"video": pa.array(list(video_columns)).take(video_indices)}
    for name in SCHEMAS[table_name].names[1:]:
        chunks = [columns[name] for columns in video_columns.values()]
        if name in ("scores", "embedding"):
            list_lengths = np.repeat([chunk.shape[1] for chunk in chunks], row_counts)
            offsets, values = np.append(0, list_lengths.cumsum()), np.concatenate(chunks, axis=None)
            table_columns[name] = pa.ListArray.from_arrays(offsets, values)
        else:
            is_null = np.repeat([chunk is None for chunk in chunks], row_counts)
            values = np.concatenate([
                np.zeros(row_count) if chunk is None else chunk
                for chunk, row_count in zip(chunks, row_counts, strict=True)
            ])  # fmt: skip
            table_columns[name] = pa.array(values, mask=is_null if is_null.any() else None)
    rows = pa.table(table_columns, SCHEMAS[table_name])
    matrices = [columns.get(SPARSE_COLUMN) for columns in video_columns.values()]
    if not any(matrices):
        return rows
    sizes = [matrix or row_count for matrix, row_count in zip(matrices, row_counts, strict=True)]
    return rows.append_column(SPARSE_COLUMN, encode_sparse_scores(sizes))


def split_rows_by_video(rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yield each video's name and rows. The rows of a video must be adjacent."""
    runs = pc.run_end_encode(rows["video"].combine_chunks())
    stops = runs.run_ends.to_pylist()
    for video, start, stop in zip(runs.values.to_pylist(), [0, *stops], stops, strict=False):
        yield video, rows[start:stop]


def decode_tracks(rows: pa.Table) -> Tracks:
    """Convert one video's rows of `tracks` to arrays."""
    actor_ids, frames, scores, start_s, stop_s, shots = (
        rows[name].to_numpy().copy()
        for name in ("actor_id", "frame", "score", "start_s", "stop_s", "shot")
    )
    return Tracks(actor_ids, frames, _stack_corners(rows), scores, start_s, stop_s, shots)


def decode_embeddings(rows: pa.Table) -> Embeddings:
    """Convert rows of `embeddings` of one size to arrays. `vectors` is a read-only view."""
    actor_ids, start_frames, stop_frames, start_s, stop_s = (
        rows[name].to_numpy().copy()
        for name in ("actor_id", "start_frame", "stop_frame", "start_s", "stop_s")
    )
    values = pc.list_flatten(rows["embedding"]).to_numpy()
    vectors = values.reshape(len(rows), len(values) // max(len(rows), 1))
    return Embeddings(actor_ids, start_frames, stop_frames, start_s, stop_s, vectors)


def decode_detections(rows: pa.Table, label_count: int) -> Detections:
    """Convert one video's rows of `detections` to arrays."""
    scores = pc.list_flatten(rows["scores"]).to_numpy().reshape(len(rows), label_count)
    optional_arrays = [
        None if rows[name].null_count else rows[name].to_numpy().copy()
        for name in ("no_action", "start_s", "stop_s", "shot", "actor_id")
    ]
    frames = rows["frame"].to_numpy().copy()
    return Detections(frames, _stack_corners(rows), scores.copy(), *optional_arrays)


def decode_tubes(
    tubes: pa.Table, boxes: pa.Table, records: Sequence[VideoRecord]
) -> dict[str, list[Tube]]:
    """Convert the rows of `records` in `tubes` and `boxes` to tubes, by video name."""
    order = [("video", "ascending"), ("tube_id", "ascending")]
    boxes = boxes.sort_by(order)  # stable, so frames stay in order
    corners, scores = _stack_corners(boxes), boxes["score"].to_numpy().copy()
    labels = {record.video: record.labels for record in records}
    tubes_by_video: dict[str, list[Tube]] = {video: [] for video in labels}
    stop = 0
    for row in tubes.sort_by(order).to_pylist():
        start, stop = stop, stop + row["stop_frame"] - row["start_frame"]
        label = labels[row["video"]].index(row["label"])
        tubes_by_video[row["video"]].append(
            Tube(label, row["score"], row["start_frame"], corners[start:stop], scores[start:stop],
                 row["actor_id"])
        )  # fmt: skip
    return tubes_by_video


def compute_frame_times(
    frames: NDArray[np.integer], detections: Detections | None, fps: float
) -> NDArray:
    """Compute the start time of frames.

    Args:
        frames: Source frame indices, of any shape.
        detections: Their timestamps, if they have any, are interpolated.
        fps: The rate that extrapolates beyond those timestamps. 0 selects DEFAULT_FPS.

    Returns:
        Seconds, in the shape of `frames`.
    """
    fps = fps or DEFAULT_FPS
    if not detections or detections.start_s is None or detections.stop_s is None:
        return frames / fps
    boundaries = np.concatenate([detections.frames, detections.frames + 1])
    timed_frames, first_indices = np.unique(boundaries, return_index=True)
    times = np.concatenate([detections.start_s, detections.stop_s])[first_indices]
    extrapolated_frames = frames - np.clip(frames, timed_frames[0], timed_frames[-1])
    return np.maximum(np.interp(frames, timed_frames, times) + extrapolated_frames / fps, 0)


def _stack_corners(rows: pa.Table) -> NDArray[np.float32]:
    return np.stack([rows[name].to_numpy() for name in CORNERS], axis=1)


def _build_track_columns(result: VideoResult) -> dict[str, Any]:
    if not (tracks := result.tracks):
        return {}
    return {
        "actor_id": tracks.actor_ids,
        "frame": tracks.frames,
        **dict(zip(CORNERS, tracks.boxes.T, strict=True)),
        "score": tracks.scores,
        "start_s": tracks.start_s,
        "stop_s": tracks.stop_s,
        "shot": tracks.shots,
    }


def _build_embedding_columns(result: VideoResult) -> dict[str, Any]:
    if not (embeddings := result.embeddings):
        return {}
    return {
        "actor_id": embeddings.actor_ids,
        "start_frame": embeddings.start_frames,
        "stop_frame": embeddings.stop_frames,
        "start_s": embeddings.start_s,
        "stop_s": embeddings.stop_s,
        "embedding": np.asarray(embeddings.vectors, np.float16),
    }


def _build_detection_columns(result: VideoResult) -> dict[str, Any]:
    if not (detections := result.detections):
        return {}
    return {
        "frame": detections.frames,
        **dict(zip(CORNERS, detections.boxes.T, strict=True)),
        "scores": detections.scores,
        "no_action": detections.no_action,
        "start_s": detections.start_s,
        "stop_s": detections.stop_s,
        "shot": detections.shot,
        "actor_id": detections.actor_ids,
        SPARSE_COLUMN: detections.sparse_scores,
    }


def _build_box_columns(result: VideoResult) -> dict[str, Any]:
    if not (tubes := result.tubes):
        return {}
    return {
        "tube_id": np.repeat(np.arange(len(tubes)), [len(tube.boxes) for tube in tubes]),
        "frame": np.concatenate([np.arange(tube.start_frame, tube.stop_frame) for tube in tubes]),
        **dict(zip(CORNERS, np.concatenate([tube.boxes for tube in tubes]).T, strict=True)),
        "score": np.concatenate([tube.scores for tube in tubes]),
    }


def _build_tube_columns(result: VideoResult) -> dict[str, Any]:
    if not (tubes := result.tubes):
        return {}
    frames = np.array([(tube.start_frame, tube.stop_frame) for tube in tubes]).T
    if result.tube_times_s is None:
        start_s, stop_s = compute_frame_times(frames, result.detections, result.record.fps)
    else:
        start_s, stop_s = result.tube_times_s.T
    return {
        "tube_id": np.arange(len(tubes)),
        "actor_id": [tube.actor_id for tube in tubes],
        "label": [result.record.labels[tube.label] for tube in tubes],
        "score": [float(tube.score) for tube in tubes],
        "start_frame": frames[0],
        "stop_frame": frames[1],
        "start_s": start_s,
        "stop_s": stop_s,
    }


_COLUMN_BUILDERS = {
    "tracks": _build_track_columns,
    "embeddings": _build_embedding_columns,
    "detections": _build_detection_columns,
    "boxes": _build_box_columns,
    "tubes": _build_tube_columns,
}
