"""A track's labels over time: the score window, label changes and trimming (section 3.3)."""

import math

from ojla.jit_decorators import jit_nonallocating
from ojla.state import State


@jit_nonallocating
def labelling_score(
    state: State, track_index: int, row: int, window_scale: float
) -> tuple[float, int]:
    """Equation 6: maximize window sum + box score - Potts penalty; return the score and label.

    ``window_scale`` multiplies the window sum and the penalty.
    """
    labels, scores, current_label = state.labels, state.scores, state.tracks[track_index].label
    best_score, best_label = -math.inf, 0
    for label in range(scores.shape[1]):
        score = window_scale * labels[track_index, label].window_sum + scores[row, label]
        if score > best_score:
            best_score, best_label = score, label
    if current_label == -1:
        return best_score, best_label
    best_score -= window_scale * state.config[0].potts
    window_sum = labels[track_index, current_label].window_sum
    score = window_scale * window_sum + scores[row, current_label]
    return (best_score, best_label) if best_score > score else (score, current_label)


@jit_nonallocating
def _get_label_score(
    state: State, track_index: int, row: int, label: int, other_label: int
) -> float:
    """Return the score of ``label``; for no-action, at least ``other_label``'s ``min_score``."""
    score, min_score = state.scores[row, label], state.labels[track_index, other_label].min_score
    return min_score if label == state.scores.shape[1] - 1 and min_score > score else score


@jit_nonallocating
def _find_change_point(
    state: State, track_index: int, old_label: int, new_label: int, start_row: int, is_ending: bool
) -> int:
    """Return the window's row after ``start_row`` at which a label change maximizes the score.

    Two choices avoid the Potts penalty: relabelling from the track's first frame, and, if
    ``is_ending``, no change, for which the result is -1.
    """
    config, track = state.config[0], state.tracks[track_index]
    if not config.backdate:
        return -1 if is_ending else track.newest_row
    row, change_row = track.oldest_row, track.newest_row
    cumulative_loss, min_loss = 0.0, math.inf
    while row != -1:
        is_first_frame = state.rows[row].frame == track.first_frame
        loss = cumulative_loss - config.potts if is_first_frame else cumulative_loss
        if loss < min_loss and (row > start_row or (is_first_frame and row == start_row)):
            change_row, min_loss = row, loss
        new_score = _get_label_score(state, track_index, row, new_label, old_label)
        old_score = _get_label_score(state, track_index, row, old_label, new_label)
        cumulative_loss += new_score - old_score
        row = state.rows[row].next_row
    return -1 if is_ending and cumulative_loss - config.potts <= min_loss else change_row


@jit_nonallocating
def _toggle_label(state: State, track_index: int, label: int, row: int) -> None:
    """Start a tube at ``row``, or finish the live one before it. Row -1 is the track's end."""
    counts, entry = state.counts[0], state.labels[track_index, label]
    if entry.is_active and label < state.scores.shape[1] - 1:
        track, tube = state.tracks[track_index], state.finished_tubes[counts.finished_tubes]
        tube.actor_id, tube.label, tube.first_row = track.actor_id, label, entry.start_row
        tube.start_frame = state.rows[entry.start_row].frame
        tube.stop_frame = track.last_matched_frame + 1 if row == -1 else state.rows[row].frame
        # Without no-action scores, weak boxes start tracks, so a short track is weak evidence too.
        max_length = counts.shot_length
        if state.rows[track.newest_row].has_no_action:
            max_length = track.last_matched_frame + 1 - track.first_frame
        evidence_frames = state.config[0].evidence_frames
        tube.evidence_frames = max_length if max_length < evidence_frames else evidence_frames
        counts.finished_tubes += tube.stop_frame > tube.start_frame
    entry.is_active, entry.start_row = not entry.is_active, row


@jit_nonallocating
def relabel(state: State, track_index: int, row: int) -> None:
    """Append ``row`` to a track's score window, and finish and start tubes at label changes."""
    config, track = state.config[0], state.tracks[track_index]
    labels, scores, no_action = state.labels, state.scores, state.scores.shape[1] - 1
    old_label, new_label = track.label, labelling_score(state, track_index, row, 1.0)[1]
    for label in range(no_action + 1):
        labels[track_index, label].window_sum += scores[row, label]
    if old_label != -1:
        state.rows[track.newest_row].next_row = row
    if not track.window_length:
        track.oldest_row = row
    track.newest_row, track.label = row, new_label
    track.window_length += 1

    if config.multi_label:
        potts = 0.0 if old_label == -1 else config.potts * state.rows[row].threshold_scale
        for label in range(no_action):
            entry, threshold = labels[track_index, label], labels[track_index, no_action].window_sum
            if config.label_threshold * scores[row, label] > entry.min_score:
                entry.min_score = config.label_threshold * scores[row, label]
            if entry.min_score * track.window_length > threshold:
                threshold = entry.min_score * track.window_length
            is_active = entry.window_sum > (threshold if entry.is_active else threshold + potts)
            if is_active != entry.is_active:
                from_label, to_label = (label, no_action) if entry.is_active else (no_action, label)
                change_row = _find_change_point(
                    state, track_index, from_label, to_label, entry.start_row, False
                )
                _toggle_label(state, track_index, label, change_row)
    elif old_label == -1:
        _toggle_label(state, track_index, new_label, row)
    elif new_label != old_label:
        start_row = labels[track_index, old_label].start_row
        change_row = _find_change_point(state, track_index, old_label, new_label, start_row, False)
        _toggle_label(state, track_index, old_label, change_row)
        _toggle_label(state, track_index, new_label, change_row)

    max_start_frame = track.last_matched_frame - config.max_tube_frames
    if track.first_frame <= max_start_frame:
        for label in range(no_action):
            entry = labels[track_index, label]
            if entry.is_active and state.rows[entry.start_row].frame <= max_start_frame:
                # Split the tube: finish it, then start another at the same row.
                _toggle_label(state, track_index, label, row)
                _toggle_label(state, track_index, label, row)


@jit_nonallocating
def slide_window(state: State, track_index: int) -> None:
    """Remove the oldest row of a track's score window if the window is full."""
    track = state.tracks[track_index]
    if track.window_length > state.config[0].window_frames:
        for label in range(state.scores.shape[1]):
            state.labels[track_index, label].window_sum -= state.scores[track.oldest_row, label]
        track.window_length -= 1
        if track.window_length:
            track.oldest_row = state.rows[track.oldest_row].next_row


@jit_nonallocating
def finish_tubes(state: State, track_index: int) -> None:
    """Finish the live tubes of an ending track, trimming trailing no-action frames."""
    no_action = state.scores.shape[1] - 1
    for label in range(no_action):
        entry = state.labels[track_index, label]
        if entry.is_active:
            row = _find_change_point(state, track_index, label, no_action, entry.start_row, True)
            _toggle_label(state, track_index, label, row)
