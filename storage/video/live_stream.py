"""Frames from an RTSP or HTTP stream or a camera, in real time and with bounded memory."""

import itertools
import logging
import math
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Self
from urllib.parse import urlsplit

import av
import certifi
from av.container import InputContainer
from av.format import Flags
from av.video.stream import VideoStream

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.video import stream_properties
from tubeflow.storage.video.frame_types import MAX_SIDE, Frame, VideoInfo
from tubeflow.storage.video.image_conversion import ImageConverter
from tubeflow.storage.video.timestamps import Timeline

logger = logging.getLogger(__name__)

MAX_BUFFERED_FRAMES = 64
#: While frames are being dropped, a backlog in the network is read at this multiple of real time.
_CATCH_UP_SPEED = 1.25
_MAX_RATE_MEASUREMENT_S = 2.0
#: A longer gap between timestamps is a clock change.
_MAX_GAP_S = 10.0
_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 0.1, 5.0
_DROP_WARNING_INTERVAL_S = 10.0
_CLOSE_TIMEOUT_S = 1.0
_CAMERA_FORMATS = {"darwin": "avfoundation", "win32": "dshow"}


@dataclass(frozen=True)
class _Endpoint:
    """The arguments of `av.open`. `name` omits all parts of a URL that can hold a secret."""

    name: str
    address: str = field(repr=False)
    format_name: str | None = None
    options: dict[str, str] = field(default_factory=dict)


def _parse_source(source: str) -> _Endpoint:
    if source.startswith(("camera:", "/dev/")):
        device = source.removeprefix("camera:")
        format_name = _CAMERA_FORMATS.get(sys.platform, "v4l2")
        if format_name == "v4l2" and device.isdigit():
            device = f"/dev/video{device}"
        return _Endpoint(source, "video=" * (format_name == "dshow") + device, format_name)
    try:
        url = urlsplit(source)
        is_valid = url.scheme in ("rtsp", "rtsps", "http", "https") and bool(url.hostname)
        is_valid = is_valid and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigurationError(
            "The source must be camera:DEVICE, or an rtsp, rtsps, http or https URL, unless it is "
            "an existing file. Percent-encode special characters in a password."
        )
    options = {"analyzeduration": "500000"}
    if url.scheme.startswith("rtsp"):
        options["rtsp_transport"] = "tcp"  # UDP loses packets while decoding pauses.
    if url.scheme.endswith("s"):
        ca_file = ssl.get_default_verify_paths().cafile or certifi.where()
        options |= {"tls_verify": "1", "ca_file": ca_file}
    return _Endpoint(f"{url.scheme}://{url.netloc.rpartition('@')[2]}", url.geturl(), None, options)


class _FrameBuffer:
    """A bounded queue between two threads, which drops a frame that has waited too long."""

    def __init__(self) -> None:
        self.capacity, self.max_wait_s = 1, 0.0
        self.dropped_count = 0
        self._entries: deque[tuple[float, Frame]] = deque()
        self._condition = threading.Condition()
        self._is_finished = False

    def put_frame(self, frame: Frame) -> None:
        """Append a frame. A full buffer blocks, so that a burst of frames is not dropped."""
        with self._condition:
            if len(self._entries) >= self.capacity and not self._condition.wait_for(
                lambda: len(self._entries) < self.capacity or self._is_finished,
                None if math.isinf(self.max_wait_s) else self._get_remaining_wait(),
            ):
                self._drop_oldest()
            self._entries.append((time.monotonic(), frame))
            self._condition.notify_all()

    @property
    def is_exhausted(self) -> bool:
        """Whether the input has finished, and its last frame has been popped."""
        return self._is_finished and not self._entries

    def pop_frame(self, timeout_s: float | None) -> Frame | None:
        """Wait for the oldest frame that is not stale. Return None at the end or the timeout."""
        with self._condition:
            self._condition.wait_for(lambda: self._entries or self._is_finished, timeout_s)
            while len(self._entries) > 1 and self._get_remaining_wait() < 0:
                self._drop_oldest()
            self._condition.notify_all()
            return self._entries.popleft()[1] if self._entries else None

    def finish_input(self) -> None:
        """Make `pop_frame` return None instead of waiting."""
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()

    def _get_remaining_wait(self) -> float:
        return self._entries[0][0] + self.max_wait_s - time.monotonic()

    def _drop_oldest(self) -> None:
        self._entries.popleft()
        self.dropped_count += 1


class LiveStream:
    """A context manager that decodes a live source in a thread, and reconnects when it drops.

    Args:
        source: An rtsp, rtsps, http or https URL, or `camera:DEVICE`.
        max_lag_s: A frame that has waited this long for the consumer is dropped. With
            infinity none is, and reading pauses while the buffer is full.
        timeout_s: A connection that is silent for this long has failed.
        reconnect_timeout_s: How long after the last frame to stop reconnecting.

    Attributes:
        name: The source without its credentials, path and query.
        info: The size and rate of the first connection. Later images are scaled to that size.
        reconnect_count: The number of connections after the first that have delivered a frame.

    Raises:
        ConfigurationError: `source` is not supported, or `max_lag_s` is not positive.
        VideoError: On entry, if the first connection delivers no frame.
    """

    info: VideoInfo

    def __init__(
        self,
        source: str,
        *,
        max_lag_s: float = 1.0,
        timeout_s: float = 10.0,
        reconnect_timeout_s: float = math.inf,
    ) -> None:
        if not max_lag_s > 0:
            raise ConfigurationError(f"The maximum lag must be above 0 seconds, not {max_lag_s}.")
        self._endpoint = _parse_source(source)
        self.name, self.reconnect_count = self._endpoint.name, 0
        self._max_lag_s, self._timeout_s = max_lag_s, timeout_s
        self._reconnect_timeout_s = reconnect_timeout_s
        self._buffer = _FrameBuffer()
        self._started, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_reader, name="live-stream", daemon=True)
        self._error: Exception | None = None
        self._is_finite = False
        #: Whether `read_frames` has reached the end, and not its `idle_timeout_s`.
        self.is_finished = False
        #: The last decoded frame, and when it arrived by `time.monotonic`.
        self._last_frame: Frame | None = None
        self._last_arrival_s = 0.0

    def __enter__(self) -> Self:
        self._thread.start()
        self._started.wait()
        if self._error and not self._last_frame:
            raise self._error
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def dropped_frame_count(self) -> int:
        """The number of decoded frames that the consumer was too slow to receive."""
        return self._buffer.dropped_count

    def close(self) -> None:
        """Disconnect, and end `read_frames`. Any thread can call this."""
        self._closed.set()
        self._buffer.finish_input()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def read_frames(self, idle_timeout_s: float | None = None) -> Iterator[Frame]:
        """Yield frames until `close`, or until the end of a source that declares its length.

        Indices and times increase from 0, and skip dropped frames and outages.

        Args:
            idle_timeout_s: Also return after waiting this long for a frame. Another call resumes.

        Raises:
            VideoError: `reconnect_timeout_s` has passed, or a source of declared length failed.
        """
        reported_count, warning_time_s = self.dropped_frame_count, -math.inf
        while (frame := self._buffer.pop_frame(idle_timeout_s)) and not self._closed.is_set():
            is_warning_due = time.monotonic() - warning_time_s > _DROP_WARNING_INTERVAL_S
            if self.dropped_frame_count > reported_count and is_warning_due:
                reported_count, warning_time_s = self.dropped_frame_count, time.monotonic()
                logger.warning(
                    "%s: processing is slower than the stream; dropped %d frames so far.",
                    self.name, reported_count,
                )  # fmt: skip
            yield frame
        self.is_finished = self._closed.is_set() or self._buffer.is_exhausted
        if self._error and self.is_finished:
            raise self._error

    def _run_reader(self) -> None:
        try:
            self._read_connections()
        except Exception as error:
            self._error = error  # raised in the consumer's thread
        finally:
            self._buffer.finish_input()
            self._started.set()

    def _read_connections(self) -> None:
        delay_s = _MIN_RETRY_DELAY_S
        while True:
            previous_arrival_s = self._last_arrival_s
            failure = self._read_connection()
            if self._closed.is_set() or (self._is_finite and self._last_frame and not failure):
                return
            failure = failure or ("the stream ended" if self._last_frame else "it has no frames")
            outage_s = time.monotonic() - self._last_arrival_s
            if not self._last_frame or self._is_finite or outage_s >= self._reconnect_timeout_s:
                raise VideoError(f"{self.name}: cannot read the stream ({failure}).")
            if self._last_arrival_s != previous_arrival_s:
                logger.warning("%s: disconnected (%s); reconnecting.", self.name, failure)
                delay_s = _MIN_RETRY_DELAY_S
            if self._closed.wait(delay_s):
                return
            delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    def _read_connection(self) -> str | None:
        """Read one connection to its end, and return the cause if that is an error."""
        endpoint = self._endpoint
        try:
            with av.open(
                endpoint.address, format=endpoint.format_name,
                container_options=dict(endpoint.options), timeout=self._timeout_s,
            ) as container:  # fmt: skip
                if not container.streams.video or not container.streams.video[0].cctx:
                    return "it has no decodable video"
                self._is_finite = _declares_length(container)
                self._buffer_frames(container, container.streams.video[0])
        except av.ExitError:
            return f"no data for {self._timeout_s:g} s"
        except av.FFmpegError as error:
            return error.strerror  # The exception itself holds the complete URL.
        return None

    def _buffer_frames(self, container: InputContainer, stream: VideoStream) -> None:
        has_no_timestamps = container.format.flags & Flags.no_timestamps.value
        uses_arrival_times = bool(has_no_timestamps) and not self._is_finite
        packets: Iterator[tuple[float, av.Packet]] = (
            (time.monotonic(), packet) for packet in container.demux(stream)
        )
        if self._last_frame:
            fps = self.info.fps
        else:
            fps, packets = _measure_frame_rate(stream, packets, uses_arrival_times)
        timeline, offset_s, index = Timeline(None, 1 / fps), None, 0
        for arrival_s, packet in packets:
            if self._closed.is_set():
                return
            try:
                images = stream.decode(packet)
            except av.InvalidDataError:  # A connection can start between key frames.
                continue
            for image in images:
                if offset_s is None:
                    index, offset_s = self._start_connection(image, stream, fps, arrival_s)
                time_s = arrival_s if uses_arrival_times else image.time
                start_s = offset_s + timeline.assign_time(time_s, _MAX_GAP_S)
                convert_image = partial(self._converter.convert_image, image)
                self._last_frame = Frame(index, start_s, start_s + 1 / fps, convert_image)
                self._last_arrival_s, index = arrival_s, index + 1
                self._started.set()
                self._buffer.put_frame(self._last_frame)

    def _start_connection(
        self, image: av.VideoFrame, stream: VideoStream, fps: float, arrival_s: float
    ) -> tuple[int, float]:
        """Return the index and the start time of a connection's first image."""
        if max(image.width, image.height) > MAX_SIDE:
            raise VideoError(f"{self.name}: frames exceed the limit of {MAX_SIDE} pixels a side.")
        if self._last_frame:
            self.reconnect_count += 1
            step_count = max(round((arrival_s - self._last_arrival_s) * fps), 1)
            logger.warning("%s: reconnected after %.1f s.", self.name, step_count / fps)
            return self._last_frame.index + step_count, self._last_frame.start_s + step_count / fps
        self._converter = ImageConverter(image, stream.sample_aspect_ratio)
        self.info = self._converter.build_video_info(fps, 0)
        read_fps = _CATCH_UP_SPEED * fps
        buffered_s = min(self._max_lag_s, MAX_BUFFERED_FRAMES / read_fps)
        self._buffer.max_wait_s = math.inf if math.isinf(self._max_lag_s) else buffered_s
        self._buffer.capacity = max(round(buffered_s * read_fps), 1)
        return 0, 0.0


def _declares_length(container: InputContainer) -> bool:
    if stream_properties.get_format_name(container) in ("hls", "dash", "rtsp"):
        return bool(container.duration)
    return bool(container.size)


def _measure_frame_rate(
    stream: VideoStream, packets: Iterator[tuple[float, av.Packet]], uses_arrival_times: bool
) -> tuple[float, Iterator[tuple[float, av.Packet]]]:
    """Return the rate of the first (arrival time, packet) pairs, and an iterator of all pairs."""
    entries = []
    for entry in itertools.islice(packets, stream_properties.RATE_PACKET_COUNT):
        entries.append(entry)
        if len(entries) > 3 and entry[0] - entries[0][0] > _MAX_RATE_MEASUREMENT_S:
            break
    fps = stream_properties.estimate_frame_rate(stream, [packet for _, packet in entries])
    # The first packets were buffered while FFmpeg probed the stream, so they arrive together.
    times_s = [arrival_s for arrival_s, _ in entries[len(entries) // 2 :]]
    if uses_arrival_times and len(times_s) > 1 and times_s[-1] > times_s[0]:
        fps = (len(times_s) - 1) / (times_s[-1] - times_s[0])
    return fps, itertools.chain(iter(entries), packets)
