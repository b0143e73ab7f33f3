"""The compiled entry points, `link_frames` and `write_finished_tubes`."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import typeof
from numpy.typing import NDArray

from ojla.association import associate_boxes, compute_iou, find_actor_row
from ojla.jit_decorators import jit_allocating, jit_entry_point, jit_nonallocating
from ojla.labelling import finish_tubes, relabel, slide_window
from ojla.options import Options
from ojla.state import EMPTY_ACTOR_TABLE, ActorTable, State, create_state
from ojla.validation import MAX_BOXES_PER_FRAME, MAX_SCORE

CAPACITY_EXCEEDED, INVALID_INPUT = -1, -2


@jit_nonallocating
def _initialize_rows(state: State, row_count: int, has_no_action: bool) -> bool:
    """Validate the new rows below ``row_count`` and weight their no-action scores.

    Returns whether all are valid; if not, ``counts`` is unchanged.
    """
    config, counts, rows = state.config[0], state.counts[0], state.rows
    boxes, scores, class_count = state.boxes, state.scores, state.scores.shape[1] - 1
    threshold_scale = 1.0 if has_no_action else config.doubt_scale
    frame_start_row, min_no_action = counts.rows, threshold_scale * config.label_threshold
    for row in range(counts.rows, row_count):
        if rows[row].frame != rows[frame_start_row].frame:
            frame_start_row = row
        is_valid, max_score = row - frame_start_row < MAX_BOXES_PER_FRAME, 0.0
        for label in range(class_count):
            score = scores[row, label]
            is_valid &= (score >= 0) & (score <= MAX_SCORE)
            max_score = score if score > max_score else max_score
        for axis in range(2):
            is_valid &= 0 <= boxes[row, axis + 2] - boxes[row, axis] < math.inf
        no_action = scores[row, class_count] if has_no_action else 1 - max_score
        if not is_valid or (has_no_action and not 0 <= no_action <= MAX_SCORE):
            return False
        no_action *= config.no_action_weight if has_no_action else config.doubt_weight
        scores[row, class_count] = no_action if no_action > min_no_action else min_no_action
        detection = rows[row]
        detection.actor_id, detection.next_row = -1, -1
        detection.input_index, detection.has_no_action = row - frame_start_row, has_no_action
        detection.max_score, detection.threshold_scale = max_score, threshold_scale
    counts.rows = row_count
    return True


@jit_nonallocating
def _is_ordered_before(state: State, row: int, other_row: int) -> bool:
    """Compare two rows of equal ``max_score`` by their boxes, then by their scores."""
    for values in (state.boxes, state.scores):
        for column in range(values.shape[1]):
            if values[row, column] != values[other_row, column]:
                return values[row, column] < values[other_row, column]
    return False


@jit_nonallocating
def _sort_rows(state: State, start_row: int, stop_row: int) -> None:
    """Sort a frame's rows by descending score, then by value, so that input order has no effect."""
    rows = state.rows
    for i in range(start_row, stop_row - 1):
        j, max_score = i, rows[i].max_score
        for row in range(i + 1, stop_row):
            score = rows[row].max_score
            if score >= max_score and (score > max_score or _is_ordered_before(state, row, j)):
                j, max_score = row, score
        if i != j:
            rows[i].max_score, rows[j].max_score = rows[j].max_score, rows[i].max_score
            rows[i].input_index, rows[j].input_index = rows[j].input_index, rows[i].input_index
            for values in (state.boxes, state.scores):
                for column in range(values.shape[1]):
                    values[i, column], values[j, column] = values[j, column], values[i, column]


@jit_nonallocating
def _extrapolate_box(track: np.record, boxes: NDArray[np.float32], frame: int) -> None:
    """Set the track's predicted box to its last box, moved to ``frame`` at constant velocity."""
    row, elapsed_frames = track.newest_row, frame - track.last_matched_frame
    dx, dy = track.velocity_x * elapsed_frames, track.velocity_y * elapsed_frames
    track.x1, track.y1 = boxes[row, 0] + dx, boxes[row, 1] + dy
    track.x2, track.y2 = boxes[row, 2] + dx, boxes[row, 3] + dy


@jit_nonallocating
def _predict_boxes(state: State, predictions: ActorTable, frame: int) -> None:
    """Set each track's box for ``frame``. ``predictions`` applies to tracks not matched on it."""
    for track_index in range(state.counts[0].tracks):
        track = state.tracks[track_index]
        index = find_actor_row(predictions, track.actor_id)
        if index == -1 or track.last_matched_frame == frame:
            _extrapolate_box(track, state.boxes, frame)
        else:
            track.x1, track.y1 = predictions[index, 1], predictions[index, 2]
            track.x2, track.y2 = predictions[index, 3], predictions[index, 4]


@jit_nonallocating
def _update_track(state: State, track_index: int, row: int) -> None:
    """Section 3.3: update a track with the matched detection ``row``."""
    config, track, boxes = state.config[0], state.tracks[track_index], state.boxes
    frame = state.rows[row].frame
    if frame > track.last_matched_frame:
        age = track.last_matched_frame - track.first_frame
        history_frames = age if age < config.velocity_frames else config.velocity_frames
        residual = 1 - compute_iou(track.x1, track.y1, track.x2, track.y2, boxes, row)
        track.iou_residual += (residual - track.iou_residual) / (history_frames + 1)
        if config.velocity_frames:
            # The correction is relative to the constant-velocity box, never to the caller's.
            _extrapolate_box(track, boxes, frame)
            divisor = 2 * (config.velocity_frames + frame - track.last_matched_frame)
            track.velocity_x += (boxes[row, 0] - track.x1 + boxes[row, 2] - track.x2) / divisor
            track.velocity_y += (boxes[row, 1] - track.y1 + boxes[row, 3] - track.y2) / divisor
    track.last_matched_frame, state.rows[row].actor_id = frame, track.actor_id
    relabel(state, track_index, row)
    slide_window(state, track_index)


@jit_nonallocating
def _is_duplicate(state: State, row: int, start_row: int, stop_row: int) -> bool:
    """Return whether IoU with a tracked box exceeds ``start_iou`` times their score ratio."""
    rows, boxes, start_iou = state.rows, state.boxes, state.config[0].start_iou
    x1, y1 = np.float64(boxes[row, 0]), np.float64(boxes[row, 1])
    x2, y2 = np.float64(boxes[row, 2]), np.float64(boxes[row, 3])
    for other_row in range(start_row, stop_row):
        if rows[other_row].actor_id != -1:
            iou = compute_iou(x1, y1, x2, y2, boxes, other_row)
            if iou * rows[other_row].max_score > start_iou * rows[row].max_score:
                return True
    return False


@jit_nonallocating
def _start_tracks(state: State, start_row: int, stop_row: int) -> None:
    """Section 3.3: start a track at each unmatched box that scores above ``start_score``."""
    counts = state.counts[0]
    for row in range(start_row, stop_row):
        detection = state.rows[row]
        threshold = detection.threshold_scale * state.config[0].start_score
        if detection.actor_id != -1 or detection.max_score <= threshold:
            continue
        if _is_duplicate(state, row, start_row, stop_row):
            continue
        track_index, track = counts.tracks, state.tracks[counts.tracks]
        track.actor_id, track.label, track.window_length = counts.actors, -1, 0
        track.first_frame = track.last_matched_frame = detection.frame
        track.velocity_x, track.velocity_y, track.iou_residual = 0.0, 0.0, 1.0
        for label in range(state.labels.shape[1]):
            entry = state.labels[track_index, label]
            entry.is_active, entry.start_row = False, -1
            entry.window_sum, entry.min_score = 0.0, 0.0
        counts.tracks += 1
        counts.actors += 1
        _update_track(state, track_index, row)


@jit_nonallocating
def _end_tracks(state: State, cutoff_frame: int) -> None:
    """Section 3.3: end the tracks that have no match after ``cutoff_frame``."""
    counts, remaining_count = state.counts[0], 0
    for track_index in range(counts.tracks):
        if state.tracks[track_index].last_matched_frame <= cutoff_frame:
            finish_tubes(state, track_index)
            continue
        if remaining_count != track_index:
            state.tracks[remaining_count] = state.tracks[track_index]
            for label in range(state.labels.shape[1]):
                state.labels[remaining_count, label] = state.labels[track_index, label]
        remaining_count += 1
    counts.tracks = remaining_count


@jit_nonallocating
def _write_live_tubes(state: State, predictions: ActorTable, frame: int) -> None:
    """Write one entry of ``live_tubes`` for each active label of each track."""
    counts = state.counts[0]
    counts.live_tubes = 0
    _predict_boxes(state, predictions, frame)
    for track_index in range(counts.tracks):
        track = state.tracks[track_index]
        is_matched = track.last_matched_frame == frame
        for label in range(state.labels.shape[1] - 1):
            entry = state.labels[track_index, label]
            if entry.is_active:
                tube = state.live_tubes[counts.live_tubes]
                tube.actor_id, tube.label = track.actor_id, label
                tube.start_frame = state.rows[entry.start_row].frame
                tube.detection = state.rows[track.newest_row].input_index if is_matched else -1
                tube.score = (
                    entry.window_sum / track.window_length
                    if track.window_length
                    else state.scores[track.newest_row, label]
                )
                tube.x1, tube.y1, tube.x2, tube.y2 = track.x1, track.y1, track.x2, track.y2
                counts.live_tubes += 1


@jit_entry_point
def link_frames(
    state: State,
    row_count: int,
    has_no_action: bool,
    last_frame: int,
    is_cut: bool,
    predictions: ActorTable,
    affinities: ActorTable,
) -> int:
    """Accept new rows, and link all pending frames up to and including ``last_frame``.

    Args:
        state: The linker's state, with the new rows' frames, boxes and scores filled in.
        row_count: The number of rows in use, including the new ones.
        has_no_action: Whether the last column of the new rows' scores is filled in.
        last_frame: The frame for which live tubes are written.
        is_cut: Whether all tracks end at ``last_frame``.
        predictions: Predicted boxes. Must be empty if several frames are pending.
        affinities: One affinity per box. Must be empty if several frames are pending.

    Returns:
        The number of live tubes; INVALID_INPUT, with no change of state; or CAPACITY_EXCEEDED,
        after which the caller collects finished tubes, grows the track arrays and calls again.
    """
    config, counts, rows = state.config[0], state.counts[0], state.rows
    if not _initialize_rows(state, row_count, has_no_action):
        return INVALID_INPUT
    while True:
        start_row = stop_row = counts.linked_rows
        while stop_row < row_count and rows[stop_row].frame == rows[start_row].frame <= last_frame:
            stop_row += 1
        counts.required_tracks = counts.tracks + stop_row - start_row
        max_new_tubes = 2 * counts.required_tracks * (state.scores.shape[1] - 1)
        free_tube_count = len(state.finished_tubes) - counts.finished_tubes
        if counts.required_tracks > len(state.tracks) or max_new_tubes > free_tube_count:
            return CAPACITY_EXCEEDED
        if start_row == stop_row:
            break
        frame = rows[start_row].frame
        _end_tracks(state, frame - 1 - config.track_timeout_frames)
        if not counts.shot_length:
            counts.shot_first_frame = frame
        counts.shot_length = frame + 1 - counts.shot_first_frame
        _sort_rows(state, start_row, stop_row)
        _predict_boxes(state, predictions, frame)
        associate_boxes(state, affinities, start_row, stop_row)
        for track_index in range(counts.tracks):
            if state.tracks[track_index].matched_row != -1:
                _update_track(state, track_index, state.tracks[track_index].matched_row)
        _start_tracks(state, start_row, stop_row)
        counts.linked_rows = stop_row
    _end_tracks(state, last_frame if is_cut else last_frame - config.track_timeout_frames)
    if is_cut:
        counts.shot_length = 0
    _write_live_tubes(state, predictions, last_frame)
    return counts.live_tubes


@cache
def compile_link_frames() -> Callable[..., int]:
    """Return the machine code of `link_frames`, without Numba's dispatch on argument types.

    Typing a `State` takes longer than linking a frame. The result checks no types: its arrays must
    be C-contiguous, with the dtypes of `create_state` and `ActorTable`.
    """
    state, table = create_state(Options(), 25, 1, 1), EMPTY_ACTOR_TABLE
    return link_frames.compile(tuple(map(typeof, (state, 0, False, 0, False, table, table))))


@jit_entry_point
def write_finished_tubes(
    state: State, boxes: NDArray[np.float32], scores: NDArray[np.float32]
) -> None:
    """Concatenate the finished tubes into ``boxes`` and ``scores``, interpolated and smoothed.

    Sets each tube's ``stop_frame`` and ``score``, and its ``first_row`` to its output offset.
    """
    rows, output_index, smoothing_frames = state.rows, 0, state.config[0].smoothing_frames
    for tube_index in range(state.counts[0].finished_tubes):
        tube = state.finished_tubes[tube_index]
        row, tube.first_row, score_sum = tube.first_row, output_index, 0.0
        while True:
            next_row, step_count = rows[row].next_row, 1
            if next_row == -1 or rows[next_row].frame >= tube.stop_frame:
                next_row = row
            else:
                step_count = rows[next_row].frame - rows[row].frame
            for step in range(step_count):
                fraction = step / step_count
                for column in range(4):
                    start, end = state.boxes[row, column], state.boxes[next_row, column]
                    boxes[output_index, column] = start + fraction * (end - start)
                start, end = state.scores[row, tube.label], state.scores[next_row, tube.label]
                scores[output_index] = start + fraction * (end - start)
                score_sum += scores[output_index]
                output_index += 1
            if next_row == row:
                break
            row = next_row
        tube.stop_frame, length = rows[row].frame + 1, output_index - tube.first_row
        tube.score = score_sum / (length if length > tube.evidence_frames else tube.evidence_frames)
        if smoothing_frames:
            _smooth_boxes(boxes, tube.first_row, length, smoothing_frames)


@jit_allocating
def _smooth_boxes(boxes: NDArray[np.float32], offset: int, length: int, max_radius: int) -> None:
    """Apply a centred moving average. Its radius shrinks at the ends, preserving linear motion."""
    prefix_sums = np.empty((length + 1, 4), np.float64)
    for column in range(4):
        prefix_sums[0, column] = 0.0
    for i in range(length):
        for column in range(4):
            prefix_sums[i + 1, column] = prefix_sums[i, column] + boxes[offset + i, column]
    for i in range(length):
        radius = i if i < length - 1 - i else length - 1 - i
        radius = radius if radius < max_radius else max_radius
        for column in range(4):
            window_sum = prefix_sums[i + radius + 1, column] - prefix_sums[i - radius, column]
            boxes[offset + i, column] = window_sum / (2 * radius + 1)
