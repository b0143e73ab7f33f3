"""Sliding windows whose scores apply to everyone in the frame: the chained paper's section 5.3."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tubeflow.networks.classification.full_frame_clips import WINDOW_STRIDE, sample_windows
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.protocols import FullFrameClip
from tubeflow.tasks.inference.windows import WindowClip
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tubeflow.tasks.preprocessing.frame_stacks import stack_cues
from tubeflow.tasks.tracking.track_types import TrackedInterval, TrackSegment

# In training, "scattered" and "segments" sample a whole video. Detection limits them to this many
# frames, about 5 seconds, so that memory is bounded and scores vary over time.
_SPARSE_WINDOW_LENGTH = 128


class _Entry(NamedTuple):
    frame: SampledFrame
    cues: NDArray[np.uint8]
    segments: list[TrackSegment]


def extract_full_frame_clips(
    intervals: Iterable[TrackedInterval], options: NetworkOptions, crop_count: int
) -> Iterator[list[WindowClip]]:
    """Yield each window's clip, once for each person in it.

    Windows start every `WINDOW_STRIDE` frames. A shot's last one also covers its remaining frames.

    Args:
        intervals: Intervals with a key frame on every frame.
        options: The clips have `options.frames` frames, sampled by `options.sampling[0]`.
        crop_count: See `FullFrameClip`.
    """
    sampling = options.sampling[0]
    lengths = {"consecutive": options.frames, "alternate": 2 * options.frames}
    window_length = max(lengths.get(sampling, _SPARSE_WINDOW_LENGTH), options.frames, WINDOW_STRIDE)

    def build_clips(entries: list[_Entry]) -> list[WindowClip]:
        indices = sample_windows(min(len(entries), window_length), options.frames, sampling)[0]
        clip = FullFrameClip(np.stack([entries[index].cues for index in indices]), crop_count)
        clips: dict[int, WindowClip] = {}
        for frame, _, segments in entries:
            for segment in segments:
                if known := clips.get(segment.actor_id):
                    clips[segment.actor_id] = known._replace(last_frame=frame)
                elif segment.people:
                    person = segment.people[0]
                    clips[segment.actor_id] = WindowClip(
                        segment.actor_id, clip, frame, frame, person
                    )
        return list(clips.values())

    for _, shot in groupby(intervals, lambda tracked: tracked.interval.frames[0].shot):
        pending = []
        for interval, segments in shot:
            for index, frame in enumerate(interval.exclusive_frames):
                present = [x for x in segments if index in range(len(x.boxes))[x.reported_frames]]
                pending.append(_Entry(frame, stack_cues(frame, options), present))
                if len(pending) == window_length + WINDOW_STRIDE:
                    yield build_clips(pending[:window_length])
                    del pending[:WINDOW_STRIDE]
        yield build_clips(pending)
