"""A file's main video stream, frame rate and length, where the header alone is misleading."""

import itertools
from collections import Counter
from collections.abc import Sequence

import av
import numpy as np
from av.container import Container, InputContainer
from av.format import Flags
from av.rational import AVRational
from av.stream import Disposition
from av.video.stream import VideoStream

from tubeflow.storage.video.frame_types import DEFAULT_FPS, MAX_FRAMES
from tubeflow.storage.video.timestamps import REORDER_DEPTH

#: The number of leading packets whose timestamps are compared with the header's frame rate.
RATE_PACKET_COUNT = 24
#: A frame rate this high is really the container's time base, as in a browser's recording.
_TIME_BASE_RATE = 1000
#: An interval this many times the usual one is a pause, which does not count in the frame rate.
PAUSE_RATIO = 4
_MAX_INDEX_SAMPLES = 2000
_SELECTION_PACKET_COUNT = 100
#: Formats whose declared duration includes the time before the first timestamp.
_END_TIME_FORMATS = ("matroska", "flv", "nut", "asf")
#: In a format that allows clock changes, a longer gap or declared duration is not trusted.
MAX_TRUSTED_GAP_S = 3600.0
_MIN_FRAME_BYTES = 188


def get_format_name(container: Container) -> str:
    """Return the demuxer's first name, such as `mov` or `matroska`."""
    return container.format.name.split(",")[0]


def allows_clock_changes(container: InputContainer) -> bool:
    """Return whether timestamps may jump in this format, as they do in a concatenated MPEG-TS."""
    return bool(container.format.flags & Flags.ts_discont.value)


def select_video_stream(container: InputContainer) -> VideoStream | None:
    """Return the default video stream, or else the first, ignoring cover images and thumbnails."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if len(streams) > 1:
        with av.open(container.name) as copy:
            packets = copy.demux([copy.streams[stream.index] for stream in streams])
            packets = itertools.islice(packets, _SELECTION_PACKET_COUNT)
            counts = Counter(p.stream.index for p in packets if p.size and p.stream is not None)
        max_count = max(counts.values(), default=0)
        min_count = min(max(max_count / 10, 2), max_count)
        streams = [stream for stream in streams if counts[stream.index] >= min_count]
    return max(streams, key=lambda s: bool(s.disposition & Disposition.default), default=None)


def estimate_frame_rate(stream: VideoStream, first_packets: Sequence[av.Packet]) -> float:
    """Return the declared frame rate, unless it is a placeholder or is lowered by pauses."""
    if stream.container.format.flags & Flags.no_timestamps.value:
        # An elementary stream's `average_rate` is the demuxer's default.
        return float(stream.cctx.framerate or stream.guessed_rate or DEFAULT_FPS)
    declared_fps = float(stream.average_rate or stream.guessed_rate or _TIME_BASE_RATE)
    entries = stream.index_entries
    if get_format_name(stream.container) == "mov" and len(entries) > 1:
        sample_count = min(len(entries) - 1, _MAX_INDEX_SAMPLES)
        indices = np.random.default_rng(0).choice(len(entries) - 1, sample_count, replace=False)
        intervals = [entries[i + 1].timestamp - entries[i].timestamp for i in indices.tolist()]
        tolerance = 1.05
    else:
        # Reordered frames leave gaps among the last timestamps.
        ticks = sorted(packet.pts for packet in first_packets if packet.pts is not None)
        intervals = np.diff(ticks[: RATE_PACKET_COUNT - REORDER_DEPTH]).tolist()
        tolerance = 1.5  # The first frames may not be representative.
    measured_fps = _compute_rate_without_pauses(intervals, stream.time_base or AVRational(0))
    if declared_fps >= _TIME_BASE_RATE:
        return measured_fps or DEFAULT_FPS
    is_too_low = tolerance * declared_fps < measured_fps < _TIME_BASE_RATE
    return measured_fps if is_too_low else declared_fps


def _compute_rate_without_pauses(intervals: Sequence[int], time_base: AVRational) -> float:
    """Return the frame rate of `intervals`, which are in units of `time_base`, or 0."""
    usual_interval = np.quantile(intervals, 0.75, method="lower") if intervals else 0
    regular_intervals = [ticks for ticks in intervals if ticks <= PAUSE_RATIO * usual_interval]
    elapsed_s = sum(regular_intervals) * time_base
    return float(len(regular_intervals) / elapsed_s) if elapsed_s > 0 else 0.0


def get_declared_duration(container: InputContainer) -> float:
    """Return the header's seconds from the first timestamp to the end, or 0."""
    duration, start_time = container.duration or 0, container.start_time or 0
    if get_format_name(container) in _END_TIME_FORMATS and 0 < start_time < duration:
        duration -= start_time
    return duration / av.time_base


def estimate_length(
    container: InputContainer, stream: VideoStream, fps: float
) -> tuple[int, float]:
    """Return the frame count and the seconds of a video, or zeros if they are unknown."""
    duration_s = get_declared_duration(container)
    file_size = container.size or 0
    # These formats' duration is the difference of two timestamps, perhaps of different clocks.
    if allows_clock_changes(container) and (
        duration_s > MAX_TRUSTED_GAP_S or duration_s * fps * _MIN_FRAME_BYTES > file_size
    ):
        with av.open(container.name) as copy:
            packets = itertools.islice(copy.demux(copy.streams[stream.index]), MAX_FRAMES + 1)
            frame_count = sum(packet.size > 0 for packet in packets)
        return frame_count, min(frame_count / fps, duration_s)
    return stream.frames or round(duration_s * fps), duration_s
