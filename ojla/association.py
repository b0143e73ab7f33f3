"""Assignment of a box or a miss to each track on one frame (sections 3.1, 3.2 and 5)."""

import math

import numpy as np
from numpy.typing import NDArray

from ojla.assignment import Indices, choose, marginals
from ojla.jit_decorators import jit_allocating, jit_nonallocating
from ojla.labelling import labelling_score
from ojla.state import ActorTable, State


@jit_nonallocating
def compute_iou(
    x1: float, y1: float, x2: float, y2: float, boxes: NDArray[np.float32], row: int
) -> float:
    """The overlap term of equation 5: the IoU of a box with ``boxes[row]``."""
    left, top, right, bottom = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    width = (x2 if x2 < right else right) - (x1 if x1 > left else left)
    height = (y2 if y2 < bottom else bottom) - (y1 if y1 > top else top)
    if width <= 0 or height <= 0:
        return 0.0
    area_sum = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)
    return width * height / (area_sum - width * height)


@jit_nonallocating
def find_actor_row(table: ActorTable, actor_id: int) -> int:
    """Return the index of the row of ``table`` for ``actor_id``, or -1."""
    for index in range(len(table)):
        if table[index, 0] == actor_id:
            return index
    return -1


@jit_nonallocating
def _get_affinity(affinities: ActorTable, track: np.record, detection: np.record) -> float:
    """Return the caller's affinity between a track and a detection, or 0."""
    if track.affinity_index == -1:
        return 0.0
    return affinities[track.affinity_index, 1 + detection.input_index]


@jit_nonallocating
def gate(
    config: np.record, track: np.record, boxes: NDArray[np.float32], row: int, affinity: float
) -> float:
    """Section 5: return IoU + ``affinity`` if ``boxes[row]`` is in the track's gate, else -1."""
    overlap = compute_iou(track.x1, track.y1, track.x2, track.y2, boxes, row) + affinity
    if overlap < config.gate_iou:
        return -1.0
    if overlap < config.steady_iou and 1 - overlap > config.slack * track.iou_residual:
        return -1.0
    dx = (boxes[row, 0] - track.x1 + boxes[row, 2] - track.x2) / 2
    dy = (boxes[row, 1] - track.y1 + boxes[row, 3] - track.y2) / 2
    return overlap if dx * dx + dy * dy <= config.gate_px * config.gate_px else -1.0


@jit_nonallocating
def similarity(state: State, track_index: int, row: int, overlap: float) -> float:
    """Equation 5: the weighted labelling score plus ``overlap``."""
    config, window_length = state.config[0], state.tracks[track_index].window_length
    window_scale = 1 / window_length if config.average_window and window_length else 1.0
    return config.label_weight * labelling_score(state, track_index, row, window_scale)[0] + overlap


@jit_nonallocating
def match_cost(similarity: float) -> float:
    """Equation 3: the cost of matching a box with this ``similarity``."""
    return 1 / similarity if similarity > 0 else math.inf


@jit_nonallocating
def _find_group_root(tracks: NDArray, index: int) -> int:
    while tracks[index].group != index:
        tracks[index].group = tracks[tracks[index].group].group
        index = tracks[index].group
    return index


@jit_nonallocating
def _group_tracks(state: State, affinities: ActorTable, start_row: int, stop_row: int) -> bool:
    """Gate all pairs, and merge tracks that gate a common box into groups by union-find.

    Sets each track's ``matched_row`` to its cheapest row, and temporarily stores in each row's
    ``actor_id`` the index of a track that gates it. Returns whether any groups were merged.
    """
    config, tracks, rows = state.config[0], state.tracks, state.rows
    has_conflict = False
    for track_index in range(state.counts[0].tracks):
        track, min_cost = tracks[track_index], config.miss_cost
        track.group, track.matched_row = track_index, -1
        track.affinity_index = find_actor_row(affinities, track.actor_id)
        for row in range(start_row, stop_row):
            affinity = _get_affinity(affinities, track, rows[row])
            overlap = gate(config, track, state.boxes, row, affinity)
            if overlap < 0:
                continue
            cost = match_cost(similarity(state, track_index, row, overlap))
            if cost < min_cost:
                track.matched_row, min_cost = row, cost
            if rows[row].actor_id != -1:
                tracks[_find_group_root(tracks, rows[row].actor_id)].group = track_index
                has_conflict = True
            rows[row].actor_id = track_index
    return has_conflict


@jit_nonallocating
def _compute_priority(state: State, track_index: int, frame: int) -> float:
    """Return (1 + the window sum of the track's label) / the frames since its last match."""
    track = state.tracks[track_index]
    window_sum = state.labels[track_index, track.label].window_sum
    return (1 + window_sum) / (frame - track.last_matched_frame)


@jit_allocating
def _match_group(
    state: State, affinities: ActorTable, members: Indices, track_count: int, box_count: int
) -> None:
    """Match one group by its marginals. ``members`` holds its track indices, then its rows."""
    config, tracks = state.config[0], state.tracks
    cost = np.empty((track_count, box_count + track_count), np.float64)
    frame, max_priority = state.rows[members[track_count]].frame, 0.0
    for i in range(track_count):
        priority = _compute_priority(state, members[i], frame)
        if priority > max_priority:
            max_priority = priority
    for i in range(track_count):
        track_index = members[i]
        priority = _compute_priority(state, track_index, frame)
        weight = (priority / max_priority) ** config.precedence / config.temperature
        for j in range(box_count + track_count):
            cost[i, j] = math.inf
        cost[i, box_count + i] = weight * config.miss_cost
        for j in range(box_count):
            row = members[track_count + j]
            affinity = _get_affinity(affinities, tracks[track_index], state.rows[row])
            overlap = gate(config, tracks[track_index], state.boxes, row, affinity)
            if overlap >= 0:
                cost[i, j] = weight * match_cost(similarity(state, track_index, row, overlap))
    track_columns = choose(marginals(cost, config.m_best))
    for i in range(track_count):
        j = track_columns[i]
        tracks[members[i]].matched_row = members[track_count + j] if 0 <= j < box_count else -1


@jit_allocating
def associate_boxes(state: State, affinities: ActorTable, start_row: int, stop_row: int) -> None:
    """Set each track's ``matched_row`` to a row in ``range(start_row, stop_row)``, or to -1.

    Groups are independent, so each has its own m best assignments. In a group of one track, the
    best marginal is the cheapest match.
    """
    tracks, rows, total_track_count = state.tracks, state.rows, state.counts[0].tracks
    if _group_tracks(state, affinities, start_row, stop_row):
        members = np.empty(total_track_count + stop_row - start_row, np.int64)
        for track_index in range(total_track_count):
            tracks[track_index].group = _find_group_root(tracks, track_index)
        for group in range(total_track_count):
            track_count = box_count = 0
            for track_index in range(group + 1):  # A group's root is its highest track index.
                if tracks[track_index].group == group:
                    members[track_count] = track_index
                    track_count += 1
            if track_count > 1:
                for row in range(start_row, stop_row):
                    if rows[row].actor_id != -1 and tracks[rows[row].actor_id].group == group:
                        members[track_count + box_count] = row
                        box_count += 1
                _match_group(state, affinities, members, track_count, box_count)
    for row in range(start_row, stop_row):
        rows[row].actor_id = -1
