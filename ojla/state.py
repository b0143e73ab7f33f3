"""The linker's state: arrays that Python allocates and compiled code updates."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ojla.options import Options


def create_record_dtype(**field_names_by_type: str) -> np.dtype:
    """Create an aligned record dtype from space-separated field names, keyed by type code."""
    fields = [(name, code) for code, names in field_names_by_type.items() for name in names.split()]
    return np.dtype((np.record, np.dtype(fields, align=True)))


CONFIG = create_record_dtype(
    i8="multi_label backdate average_window m_best window_frames track_timeout_frames "
    "min_tube_frames max_tube_frames evidence_frames smoothing_frames",
    f8="label_threshold no_action_weight doubt_weight doubt_scale potts gate_px gate_iou "
    "steady_iou slack velocity_frames label_weight miss_cost precedence temperature start_score "
    "start_iou",
)
"""The `Options`, with durations converted to frames."""

COUNTS = create_record_dtype(
    i8="linked_rows rows tracks actors finished_tubes live_tubes required_tracks "
    "shot_first_frame shot_length"
)
"""The used length of each array. ``required_tracks`` is the capacity that the next frame needs.
``shot_length`` counts the frames from the first to the last linked detection since the last cut."""

ROW = create_record_dtype(
    i8="frame actor_id next_row input_index has_no_action", f8="max_score threshold_scale"
)
"""One detection. ``actor_id`` is -1 if it is unmatched, ``next_row`` is the same actor's next
detection or -1, and ``input_index`` is its index in the input of its frame."""

TRACK = create_record_dtype(
    i8="actor_id label first_frame last_matched_frame oldest_row newest_row window_length "
    "matched_row group affinity_index",
    f8="x1 y1 x2 y2 velocity_x velocity_y iou_residual",
)
"""One actor. The score window has ``window_length`` rows, from ``oldest_row`` to ``newest_row``.
The box is the prediction for the current frame, and ``iou_residual`` is the moving average of
1 - IoU between predicted and matched boxes. ``group`` is the union-find parent."""

LABEL = create_record_dtype(i8="is_active start_row", f8="window_sum min_score")
"""One label of one track. ``start_row`` is where ``is_active`` last changed, and ``min_score`` is
``label_threshold`` times the label's maximum score so far."""

FINISHED_TUBE = create_record_dtype(
    i8="actor_id label first_row start_frame stop_frame evidence_frames", f8="score"
)
"""A tube that awaits collection. Its score is averaged over at least ``evidence_frames``."""

LIVE_TUBE = create_record_dtype(i8="actor_id label start_frame detection", f8="score x1 y1 x2 y2")
"""The fields of `LiveTube`, in order. `ojla.live_tubes` requires 8-byte fields, integers first."""

ActorTable = NDArray[np.float64]
"""Per-actor input for one frame. Each row is an actor ID followed by that actor's values."""

EMPTY_ACTOR_TABLE: ActorTable = np.empty((0, 1))

_INITIAL_TRACK_CAPACITY = 16
_MIN_ROW_CAPACITY = 4096


class State(NamedTuple):
    """With C classes, ``scores`` and ``labels`` have C + 1 columns; the last is no-action."""

    config: NDArray
    counts: NDArray
    rows: NDArray
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    tracks: NDArray
    labels: NDArray
    finished_tubes: NDArray
    live_tubes: NDArray


@lru_cache(maxsize=64)
def _create_config(options: Options, fps: float) -> NDArray:
    """Convert ``options`` to a `CONFIG` array of length 1, for the frame rate ``fps``."""
    fps, multi_label = options.fixed_fps or fps, options.labels == "several"
    values = vars(options) | {
        "multi_label": multi_label,
        "label_threshold": options.label_threshold if multi_label else 0,
        "doubt_weight": options.doubt_weight * (options.doubt_scale if multi_label else 1),
        "window_frames": round(options.window_s * fps),
        "track_timeout_frames": max(round(options.patience_s * fps), 1),
        "min_tube_frames": round(options.shortest_s * fps),
        "evidence_frames": round(options.evidence_s * fps),
        "max_tube_frames": max(round(options.longest_s * fps), 1),
        "smoothing_frames": round(options.smoothing_s * fps),
        "velocity_frames": options.velocity_s * fps,
        "potts": options.potts * fps / 25,
        "gate_px": math.inf if options.gate_px is None else options.gate_px,
        "start_iou": math.inf if options.start_iou is None else options.start_iou,
    }
    return np.array([tuple(values[name] for name in CONFIG.names or ())], CONFIG)


def create_state(options: Options, fps: float, class_count: int, row_capacity: int) -> State:
    """Create an empty state for ``row_capacity`` detections."""
    track_capacity = _INITIAL_TRACK_CAPACITY
    return State(
        _create_config(options, fps),
        np.zeros(1, COUNTS),
        np.empty(row_capacity, ROW),
        np.empty((row_capacity, 4), np.float32),
        np.empty((row_capacity, class_count + 1), np.float32),
        np.empty(track_capacity, TRACK),
        np.empty((track_capacity, class_count + 1), LABEL),
        np.empty(4 * track_capacity * class_count, FINISHED_TUBE),
        np.empty(track_capacity * class_count, LIVE_TUBE),
    )


def grow_tracks(state: State, track_capacity: int) -> State:
    """Return ``state`` with a larger track capacity. Finished tubes must be collected first."""
    class_count = state.labels.shape[1] - 1
    return state._replace(
        tracks=_grow_array(state.tracks, track_capacity),
        labels=_grow_array(state.labels, track_capacity),
        finished_tubes=np.empty(4 * track_capacity * class_count, FINISHED_TUBE),
        live_tubes=np.empty(track_capacity * class_count, LIVE_TUBE),
    )


def compact_rows(state: State, new_row_count: int) -> State:
    """Drop the rows that no score window or live tube uses, and reserve ``new_row_count`` more.

    All rows must be linked, and finished tubes collected, first.
    """
    counts = state.counts[0]
    rows = state.rows[: counts["rows"]]
    tracks, labels = state.tracks[: counts["tracks"]], state.labels[: counts["tracks"]]
    tube_start_rows = np.where(labels["is_active"], labels["start_row"], len(rows))[:, :-1].min(1)
    first_used_rows = np.append(np.minimum(tracks["oldest_row"], tube_start_rows), len(rows))
    track_indices = np.searchsorted(tracks["actor_id"], rows["actor_id"])  # IDs are ascending.
    has_track = np.append(tracks["actor_id"], -1)[track_indices] == rows["actor_id"]
    is_used = has_track & (np.arange(len(rows)) >= first_used_rows[track_indices])

    new_indices = np.append(np.cumsum(is_used) - 1, -1)
    references = rows["next_row"], tracks["oldest_row"], tracks["newest_row"], labels["start_row"]
    for row_indices in references:
        row_indices[...] = new_indices[row_indices]
    counts["rows"] = counts["linked_rows"] = is_used.sum()
    capacity = max(2 * (counts["rows"] + new_row_count), _MIN_ROW_CAPACITY)
    used_rows = np.flatnonzero(is_used)

    def copy_used_rows(array: NDArray) -> NDArray:
        result = np.empty((capacity, *array.shape[1:]), array.dtype)
        # The default mode, "raise", would copy through a temporary array.
        array.take(used_rows, axis=0, out=result[: len(used_rows)], mode="clip")
        return result

    return state._replace(
        rows=copy_used_rows(rows),
        boxes=copy_used_rows(state.boxes),
        scores=copy_used_rows(state.scores),
    )


def _grow_array(array: NDArray, length: int) -> NDArray:
    result = np.empty((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result
