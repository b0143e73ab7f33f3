"""Labels each person's track online, and reports the start, progress and end of each tube."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal

import numpy as np

import ojla
from tubeflow.storage.store.schemas import Detections
from tubeflow.tasks.inference.linking import disable_association
from tubeflow.tasks.inference.streaming import ScoredInterval

#: A longer action is split into consecutive tubes, which bounds memory and the time to a commit.
MAX_TUBE_S = 60.0


@dataclass(frozen=True, kw_only=True)
class TubeEvent:
    """A change of one tube. docs/streaming.md describes the fields."""

    event: Literal["start", "update", "end"]
    tube_id: int
    actor_id: int
    label: str
    score: float
    frame: int
    time_s: float
    box: tuple[float, ...]
    start_frame: int
    start_s: float
    # Only for "end".
    stop_frame: int | None = None
    stop_s: float | None = None
    discarded: bool | None = None
    #: The finished tube, unless it is discarded.
    tube: ojla.Tube | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, except `tube`, as JSON values."""
        return {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in vars(self).items()
            if value is not None and name != "tube"
        }


@dataclass
class _Actor:
    actor_id: int
    linker: ojla.Linker
    #: (frame, start_s, stop_s) of the recent detections.
    timestamps: deque[tuple[int, float, float]]
    #: The latest state of each open tube, by (label index, start frame).
    open_tubes: dict[tuple[int, int], TubeEvent] = field(default_factory=dict)

    def get_frame_times(self, frame: int) -> tuple[float, float]:
        """Return (start_s, stop_s) of a frame that has a detection."""
        return next(entry[1:] for entry in reversed(self.timestamps) if entry[0] == frame)


class TubeEventLinker:
    """Converts one stream's scored intervals to events, with one `ojla.Linker` for each person.

    Tube and actor ids count from 0, and are never reused.

    Args:
        labels: The name of each score.
        fps: The source's frame rate.
        options: The settings `link.*`. `longest_s` is limited to `MAX_TUBE_S`.
    """

    def __init__(self, labels: Sequence[str], fps: float, options: ojla.Options) -> None:
        self._labels, self._fps = labels, fps
        self._options = replace(
            disable_association(options), longest_s=min(options.longest_s, MAX_TUBE_S)
        )
        history_s = self._options.longest_s + options.window_s + 1
        self._history_length = round(history_s * (options.fixed_fps or fps)) + 2
        self._actors: dict[int, _Actor] = {}
        self._tube_ids = count()
        self._first_actor_id = self._actor_count = 0

    def link_interval(self, scored: ScoredInterval) -> list[TubeEvent]:
        """Return the interval's starts and ends, and an update of each other detected tube."""
        events: list[TubeEvent] = []
        for row in range(len(scored.detections)):
            events += self._link_row(scored.detections, row)
        reported_frames = {event.tube_id: event.frame for event in events}
        first_frame = scored.detections.frames.min(initial=scored.last_frame)
        for key, actor in list(self._actors.items()):
            absence_s = scored.last_time_s - actor.timestamps[-1][1]
            if scored.is_shot_over or absence_s > self._options.patience_s:
                del self._actors[key]
                actor.linker.cut()
                events += self._end_tubes(actor, set(), scored.last_frame, scored.last_time_s)
            events += (
                state
                for state in actor.open_tubes.values()
                if state.frame >= first_frame and state.frame != reported_frames.get(state.tube_id)
            )
        return sorted(events, key=lambda event: event.frame)

    def reset_actor_ids(self) -> None:
        """Treat the next intervals' actor ids as new people. Call this after a shot's end."""
        self._first_actor_id = self._actor_count

    def _link_row(self, detections: Detections, row: int) -> Iterator[TubeEvent]:
        """Yield the starts and ends that one detection causes."""
        assert detections.actor_ids is not None and detections.no_action is not None
        assert detections.start_s is not None and detections.stop_s is not None
        actor = self._get_actor(self._first_actor_id + int(detections.actor_ids[row]))
        frame, time_s = int(detections.frames[row]), float(detections.start_s[row])
        actor.timestamps.append((frame, time_s, float(detections.stop_s[row])))
        actor.linker.frame, rows = frame, slice(row, row + 1)
        live_tubes = actor.linker.update(
            detections.boxes[rows], detections.scores[rows], detections.no_action[rows]
        )
        scores = {(live.label, live.start_frame): live.score for live in live_tubes}
        yield from self._end_tubes(actor, set(scores), frame, time_s)
        box = _round_box(detections.boxes[row])
        for key, score in scores.items():
            state = actor.open_tubes.get(key)
            if state is None:
                label, start_frame = key
                yield (
                    state := TubeEvent(
                        event="start", tube_id=next(self._tube_ids), actor_id=actor.actor_id,
                        label=self._labels[label], score=score, frame=frame, time_s=time_s, box=box,
                        start_frame=start_frame, start_s=actor.get_frame_times(start_frame)[0],
                    )
                )  # fmt: skip
            actor.open_tubes[key] = replace(
                state, event="update", score=score, frame=frame, time_s=time_s, box=box
            )

    def _get_actor(self, actor_id: int) -> _Actor:
        if actor_id not in self._actors:
            linker = ojla.Linker(self._options, fps=self._fps)
            self._actors[actor_id] = _Actor(actor_id, linker, deque(maxlen=self._history_length))
            self._actor_count = max(self._actor_count, actor_id + 1)
        return self._actors[actor_id]

    def _end_tubes(
        self, actor: _Actor, live_keys: set[tuple[int, int]], frame: int, time_s: float
    ) -> Iterator[TubeEvent]:
        """Yield the end of each open tube that is not in `live_keys`."""
        ended_keys = [key for key in actor.open_tubes if key not in live_keys]
        if not ended_keys:
            return
        tubes = {(tube.label, tube.start_frame): tube for tube in actor.linker.take()}
        for key in ended_keys:
            event = replace(actor.open_tubes.pop(key), event="end", frame=frame, time_s=time_s)
            if tube := tubes.get(key):
                yield replace(
                    event, score=tube.score, box=_round_box(tube.boxes[-1]), discarded=False,
                    stop_frame=tube.stop_frame, tube=replace(tube, actor_id=actor.actor_id),
                    stop_s=actor.get_frame_times(tube.stop_frame - 1)[1],
                )  # fmt: skip
            else:
                yield replace(
                    event, stop_frame=event.start_frame, stop_s=event.start_s, discarded=True
                )


def _round_box(box: np.ndarray) -> tuple[float, ...]:
    return tuple(round(value, 1) for value in box.tolist())
