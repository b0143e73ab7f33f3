"""Linking of detections into tubes, frame by frame or for a whole video."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ojla.options import PRESETS, Options
from ojla.state import (
    EMPTY_ACTOR_TABLE,
    ActorTable,
    State,
    compact_rows,
    create_state,
    grow_tracks,
)
from ojla.tube import Tube
from ojla.validation import (
    describe_invalid_input,
    stack_actor_values,
    stack_predictions,
    validate_frames,
)


class LiveTube(NamedTuple):
    """The state of an unfinished tube on the current frame."""

    actor_id: int
    label: int
    start_frame: int
    detection: int
    """The index of the matched box in this frame's input; -1 on a miss, with a predicted box."""
    score: float
    """The label's mean score over the score window."""
    x1: float
    y1: float
    x2: float
    y2: float


class Linker:
    """Online joint labelling and association for one stream. Not thread-safe.

    Args:
        options: A key of `PRESETS`, or an `Options`.
        fps: The frame rate, which converts the options' seconds to frames.

    Raises:
        ValueError: If ``options`` is unknown or ``fps`` is out of range.
    """

    def __init__(self, options: Options | str = "default", *, fps: float = 25) -> None:
        # Importing Numba is slow, and the metrics do not need it.
        from ojla import kernel, live_tubes

        if not isinstance(options, Options) and not (
            isinstance(options, str) and options in PRESETS
        ):
            raise ValueError(f"options must be Options or one of {list(PRESETS)}, not {options!r}.")
        if not 0 < fps <= 1e6:
            raise ValueError(f"fps must be a positive number up to 1e6, not {fps}.")
        self.options = PRESETS[options] if isinstance(options, str) else options
        self.fps = float(fps)
        self.frame = 0
        """The number of the next frame."""
        self._kernel, self._convert_live_tubes = kernel, live_tubes.convert_live_tubes
        self._state: State | None = None
        self._row_count = 0
        self._finished_tubes: list[Tube] = []

    def update(
        self,
        boxes: ArrayLike,
        scores: ArrayLike,
        no_action: ArrayLike | None = None,
        *,
        predictions: Mapping[int, ArrayLike] | None = None,
        affinities: Mapping[int, ArrayLike] | None = None,
    ) -> list[LiveTube]:
        """Link the next frame. A frame with no boxes is a miss for every track.

        Args:
            boxes: Corners (N, 4) as x1, y1, x2, y2, in pixels.
            scores: Action scores (N, C), from 0 to 1.
            no_action: No-action scores (N,). The default is 1 - the maximum action score.
            predictions: Maps an actor ID to the box (4,) expected on this frame, which replaces
                the constant-velocity prediction. Unknown IDs are ignored.
            affinities: Maps an actor ID to one value per box (N,), which is added to the IoU
                before gating and matching. A negative sum vetoes the pair. Unknown IDs are ignored.

        Returns:
            One live tube for each active label of each track.

        Raises:
            ValueError: If a shape or value is invalid. The linker is then unchanged.
        """
        prediction_table = affinity_table = EMPTY_ACTOR_TABLE
        if predictions is not None:
            prediction_table = self._build_actor_table(predictions, stack_predictions(predictions))
        if affinities is not None:
            values = stack_actor_values("affinities", affinities, np.size(boxes) // 4)
            affinity_table = self._build_actor_table(affinities, values)
        live_count = self._add_detections(
            None, boxes, scores, no_action, self.frame, prediction_table, affinity_table
        )
        self.frame += 1
        if self._state is None:
            return []
        return self._convert_live_tubes(self._state.live_tubes, live_count, LiveTube)

    def update_frames(self, frames: ArrayLike, boxes: ArrayLike, scores: ArrayLike) -> None:
        """Link several frames at once, up to the last one that has a box.

        Args:
            frames: Each box's frame number (N,), in any order and not below `frame`.
            boxes: Corners (N, 4) as x1, y1, x2, y2, in pixels.
            scores: Action scores (N, C), from 0 to 1.

        Raises:
            ValueError: If a shape or value is invalid. The linker is then unchanged.
        """
        validate_frames(frames := np.asarray(frames))
        if (frames < self.frame).any():
            raise ValueError(f"frames must be at least {self.frame}, not {frames.min()}.")
        last_frame = int(frames.max()) if len(frames) else self.frame - 1
        self._add_detections(frames, boxes, scores, None, last_frame)
        self.frame = last_frame + 1

    def cut(self) -> None:
        """End every track. Call this at a shot boundary."""
        if self._state:
            self._link_frames(self._row_count, False, self.frame - 1, True)

    def take(self) -> list[Tube]:
        """Remove and return the finished tubes, sorted by start frame, actor ID and label."""
        self._collect_finished_tubes()
        tubes, self._finished_tubes = self._finished_tubes, []
        return sorted(tubes, key=lambda tube: (tube.start_frame, tube.actor_id, tube.label))

    def finish(self) -> list[Tube]:
        """End every track, and return all tubes that `take` has not returned."""
        self.cut()
        return self.take()

    def _build_actor_table(self, keys: Iterable[int], values: NDArray[np.float64]) -> ActorTable:
        """Prepend the actor ID to each row of ``values``, or -1 if the key has no track."""
        state = self._state
        if state is None:
            return EMPTY_ACTOR_TABLE
        actor_ids = set(state.tracks["actor_id"][: state.counts["tracks"][0]].tolist())
        table = np.empty((len(values), 1 + values.shape[1]))
        table[:, 0] = [key if key in actor_ids else -1 for key in keys]
        table[:, 1:] = values
        return table

    def _add_detections(
        self,
        frames: NDArray | None,
        boxes: ArrayLike,
        scores: ArrayLike,
        no_action: ArrayLike | None,
        last_frame: int,
        predictions: ActorTable = EMPTY_ACTOR_TABLE,
        affinities: ActorTable = EMPTY_ACTOR_TABLE,
    ) -> int:
        """Append detections, link up to ``last_frame`` and return the number of live tubes.

        If ``frames`` is None, all detections are on ``last_frame``.
        """
        boxes, scores = np.asarray(boxes), np.asarray(scores)
        box_count = boxes.size // 4 if frames is None else frames.size
        if not (box_count or boxes.size or scores.size):
            if self._state is None:
                return 0
            return self._link_frames(self._row_count, False, last_frame, False, predictions)
        has_valid_scores = scores.ndim == 2 and len(scores) == box_count and scores.size
        if boxes.shape != (box_count, 4) or not has_valid_scores:
            detail = "" if frames is None else f" for N = {box_count} frame numbers"
            raise ValueError(
                f"Expected boxes (N, 4) and scores (N, classes){detail}, "
                f"not {boxes.shape} and {scores.shape}."
            )
        if no_action is not None and np.shape(no_action) != (box_count,):
            raise ValueError(f"Expected no_action ({box_count},), not {np.shape(no_action)}.")
        is_first_input, state = self._state is None, self._reserve_rows(box_count, scores.shape[1])
        start_row, stop_row = self._row_count, self._row_count + box_count
        new_rows = slice(start_row, stop_row) if frames is None else _assign_rows(frames, start_row)
        state.rows["frame"][new_rows] = last_frame if frames is None else frames
        state.boxes[new_rows] = boxes
        state.scores[new_rows, :-1] = scores
        if no_action is not None:
            state.scores[new_rows, -1] = no_action
        live_count = self._link_frames(
            stop_row, no_action is not None, last_frame, False, predictions, affinities
        )
        if live_count == self._kernel.INVALID_INPUT:
            if is_first_input:  # Rejected input must not determine the class count.
                self._state = None
            frames = np.full(box_count, last_frame) if frames is None else frames
            raise ValueError(describe_invalid_input(frames, boxes, scores, no_action))
        self._row_count = stop_row
        return live_count

    def _reserve_rows(self, new_row_count: int, class_count: int) -> State:
        state = self._state
        if state is None:
            state = create_state(self.options, self.fps, class_count, new_row_count)
        elif class_count != state.scores.shape[1] - 1:
            raise ValueError(
                f"Frame {self.frame} has {class_count} scores per box, "
                f"but earlier frames had {state.scores.shape[1] - 1}."
            )
        elif self._row_count + new_row_count > len(state.rows):
            self._collect_finished_tubes()
            state = compact_rows(state, new_row_count)
            self._row_count = int(state.counts[0]["rows"])
        self._state = state
        return state

    def _link_frames(
        self,
        row_count: int,
        has_no_action: bool,
        last_frame: int,
        is_cut: bool,
        predictions: ActorTable = EMPTY_ACTOR_TABLE,
        affinities: ActorTable = EMPTY_ACTOR_TABLE,
    ) -> int:
        """Call `kernel.link_frames`, and retry with more capacity until it completes."""
        kernel, state = self._kernel, self._state
        assert state
        while True:
            result = kernel.compile_link_frames()(
                state, row_count, has_no_action, last_frame, is_cut, predictions, affinities
            )
            if result != kernel.CAPACITY_EXCEEDED:
                return result
            self._collect_finished_tubes()
            if (required_tracks := int(state.counts[0]["required_tracks"])) > len(state.tracks):
                self._state = state = grow_tracks(state, 2 * required_tracks)

    def _collect_finished_tubes(self) -> None:
        """Convert the state's finished tubes to `Tube` objects, and clear them from the state."""
        state = self._state
        if state is None or not (tube_count := state.counts["finished_tubes"][0]):
            return
        records = state.finished_tubes[:tube_count]
        frame_count = (records["stop_frame"] - records["start_frame"]).sum()
        boxes, scores = np.empty((frame_count, 4), np.float32), np.empty(frame_count, np.float32)
        self._kernel.write_finished_tubes(state, boxes, scores)
        min_tube_frames = int(state.config[0]["min_tube_frames"])
        for actor_id, label, offset, start_frame, stop_frame, _, score in records.tolist():
            if stop_frame - start_frame >= min_tube_frames:
                rows = slice(offset, offset + stop_frame - start_frame)
                tube = Tube(label, score, start_frame, boxes[rows], scores[rows], actor_id)
                self._finished_tubes.append(tube)
        state.counts[0]["finished_tubes"] = 0


def _assign_rows(frames: NDArray, start_row: int) -> NDArray | slice:
    """Validate ``frames``, and return the rows from ``start_row`` that store them stably sorted."""
    validate_frames(frames)
    if (frames[1:] >= frames[:-1]).all():
        return slice(start_row, start_row + len(frames))
    rows = np.empty(len(frames), np.intp)
    rows[np.argsort(frames, kind="stable")] = np.arange(start_row, start_row + len(frames))
    return rows


def link(
    frames: ArrayLike,
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    no_action: ArrayLike | None = None,
    fps: float = 25,
    cuts: Iterable[int] = (),
    options: Options | str = "default",
) -> list[Tube]:
    """Link a video's detections into tubes, with the same result as a `Linker`.

    Args:
        frames: Each box's frame number (N,), from 0, in any order.
        boxes: Corners (N, 4) as x1, y1, x2, y2, in pixels.
        scores: Action scores (N, C), from 0 to 1.
        no_action: No-action scores (N,). The default is 1 - the maximum action score.
        fps: The frame rate, which converts the options' seconds to frames.
        cuts: The first frame of each new shot. No tube crosses one.
        options: A key of `PRESETS`, or an `Options`.

    Returns:
        The tubes, sorted by start frame, actor ID and label.

    Raises:
        ValueError: If a shape or value is invalid. The message names the row.
    """
    linker, frames = Linker(options, fps=fps), np.asarray(frames)
    linker._add_detections(frames, boxes, scores, no_action, -1)
    for frame in (*sorted(map(int, cuts)), 2**31):
        linker.frame = frame
        linker.cut()
    return linker.take()
