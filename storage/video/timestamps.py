"""The repair of missing, unordered and discontinuous timestamps."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av

#: The number of following frames that are searched for a timestamp that is out of order.
REORDER_DEPTH = 8
_MAX_CLOCK_COUNT = 8


class DecodedImage(NamedTuple):
    """An image and its container timestamp. A gap over `max_gap_s` before it is a clock change."""

    image: av.VideoFrame
    time_s: float | None
    max_gap_s: float = math.inf


class Timeline:
    """Maps container timestamps to strictly increasing times from 0.

    Args:
        origin_s: The timestamp that maps to 0, or None for the first one.
        interval_s: The duration of a frame whose successor has no usable timestamp.
    """

    def __init__(self, origin_s: float | None, interval_s: float) -> None:
        self.interval_s = interval_s
        #: The origin of each recent clock, with the current one last.
        self._origins = deque([] if origin_s is None else [origin_s], _MAX_CLOCK_COUNT)
        self._is_clock_new = False
        self._previous_s: float | None = None

    def assign_time(self, time_s: float | None, max_gap_s: float = math.inf) -> float:
        """Return the start time of the next frame, whose timestamp is `time_s`."""
        previous_s = self._previous_s
        start_s = 0.0 if previous_s is None else previous_s + self.interval_s
        if time_s is None:
            pass
        elif previous_s is None and self._origins:
            start_s = max(time_s - self._origins[-1], 0.0)
        else:
            # After a run of wrong timestamps, an earlier clock fits again.
            origin_s = max(self._find_origins(time_s, max_gap_s), default=None)
            if self._is_clock_new and origin_s != self._origins[-1]:
                self._origins.pop()  # It fitted only one frame.
            self._is_clock_new = origin_s is None
            if origin_s is None:
                origin_s = time_s - start_s
            else:
                self._origins.remove(origin_s)
                start_s = time_s - origin_s
            self._origins.append(origin_s)
        self._previous_s = start_s
        return start_s

    def measure_gap(self, time_s: float | None) -> float:
        """Return the seconds from the previous frame to `time_s`, or 0 if it does not follow."""
        if time_s is None or self._previous_s is None:
            return 0.0
        origins = self._find_origins(time_s, math.inf)
        return min((time_s - origin_s - self._previous_s for origin_s in origins), default=0.0)

    def _find_origins(self, time_s: float, max_gap_s: float) -> Iterator[float]:
        for origin_s in self._origins:
            gap_s = time_s - origin_s - (self._previous_s or 0.0)
            min_gap_s = 0 if origin_s == self._origins[-1] else self.interval_s / 2
            if min_gap_s < gap_s <= max_gap_s:
                yield origin_s


def assign_start_times(
    images: Iterable[DecodedImage], timeline: Timeline
) -> Iterator[tuple[av.VideoFrame, float]]:
    """Pair each image with its start time, ignoring a timestamp that is ahead of later ones."""
    remaining = iter(images)
    following: deque[DecodedImage] = deque()
    while decoded := following.popleft() if following else next(remaining, None):
        image, time_s, max_gap_s = decoded
        if (gap_s := timeline.measure_gap(time_s)) > 1.5 * timeline.interval_s:
            following.extend(itertools.islice(remaining, REORDER_DEPTH - len(following)))
            if any(0 < timeline.measure_gap(later.time_s) <= gap_s for later in following):
                time_s = None
        yield image, timeline.assign_time(time_s, max_gap_s)


def sort_timestamps(images: Iterable[DecodedImage]) -> Iterator[DecodedImage]:
    """Sort timestamps within `REORDER_DEPTH` frames: AVI returns them in decoding order."""
    pending: deque[DecodedImage] = deque()
    timestamp_heap: list[float] = []

    def pop_image() -> DecodedImage:
        decoded = pending.popleft()
        if decoded.time_s is None:
            return decoded
        return decoded._replace(time_s=heapq.heappop(timestamp_heap))

    for decoded in images:
        pending.append(decoded)
        if decoded.time_s is not None:
            heapq.heappush(timestamp_heap, decoded.time_s)
        if len(pending) > REORDER_DEPTH:
            yield pop_image()
    while pending:
        yield pop_image()
