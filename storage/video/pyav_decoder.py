"""Decoding with PyAV."""

import errno
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer

from tubeflow.errors import VideoError
from tubeflow.storage.video import integrity, stream_properties
from tubeflow.storage.video.frame_types import Frame, validate_video_limits
from tubeflow.storage.video.image_conversion import ImageConverter
from tubeflow.storage.video.timestamps import (
    DecodedImage,
    Timeline,
    assign_start_times,
    sort_timestamps,
)

#: Where a transport stream's packet counter also jumps, a longer gap is a clock change.
_MAX_GAP_AT_SPLICE_S = 10.0
#: The most packets by which the demuxer's corruption flag precedes the frame after a splice.
_SPLICE_PACKET_COUNT = 16
#: FFmpeg also returns these for invalid data: EAGAIN if a transport stream loses synchronization.
_CONTENT_ERRNOS = errno.EAGAIN, errno.ENOTSUP, errno.EPERM


@contextmanager
def open_video(path: Path) -> Iterator["VideoFile"]:
    """Open a video file, and convert FFmpeg's errors in the block to VideoError."""
    if not path.is_file():
        raise VideoError(f"{path.name}: there is no such file in {path.parent}")
    if not path.stat().st_size:
        raise VideoError(f"{path.name}: the file is empty")
    try:
        with (
            av.open(str(path.absolute())) as container,
            closing(VideoFile(path, container)) as video,
        ):
            yield video
    except av.FFmpegError as error:
        # A later run retries a transient error.
        if isinstance(error, MemoryError | OSError) and error.errno not in _CONTENT_ERRNOS:
            raise
        raise VideoError(
            f"{path.name}: cannot be decoded; it is corrupt, truncated or not a video "
            f"({error.strerror})"
        ) from error


class VideoFile:
    """An open video. Its first frame is decoded at once, to read the display matrix."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        self.path, self.container = path, container
        self.format_name = stream_properties.get_format_name(container)
        stream = stream_properties.select_video_stream(container)
        if not stream or self.format_name == "tty":  # FFmpeg opens text files as video
            raise VideoError(f"{path.name}: the file has no video stream")
        if not stream.cctx:
            raise VideoError(f"{path.name}: FFmpeg has no decoder for its video")
        self.stream = stream
        self.origin_s = (container.start_time or 0) / av.time_base
        validate_video_limits(path, (stream.cctx.width, stream.cctx.height))
        integrity.validate_file_size(path, container, stream)

        packets = container.demux(stream)
        first_packets = list(itertools.islice(packets, stream_properties.RATE_PACKET_COUNT))
        fps = stream_properties.estimate_frame_rate(stream, first_packets)
        frame_count, duration_s = stream_properties.estimate_length(container, stream, fps)
        validate_video_limits(path, frame_count=frame_count, duration_s=duration_s)
        self._decoder = self._decode_images(
            integrity.validate_packets(
                path, container, stream, itertools.chain(iter(first_packets), packets), fps
            )
        )
        if not (first := next(self._decoder, None)):
            raise VideoError(f"{path.name}: the video has no frames")
        self._images = itertools.chain(iter([first]), self._decoder)
        self.converter = ImageConverter(first.image, stream.sample_aspect_ratio)
        self.info = self.converter.build_video_info(fps, frame_count)
        validate_video_limits(path, self.converter.size)

    def close(self) -> None:
        """Release the decoder's frames without waiting for garbage collection."""
        self._decoder.close()

    @property
    def is_seekable(self) -> bool:
        """Whether seeking by time finds exact frames."""
        return self.format_name in ("mov", "matroska")

    def read_frames(self) -> Iterator[Frame]:
        """Yield every frame, in the decoder's output order."""
        images = sort_timestamps(self._images) if self.format_name == "avi" else self._images
        return self._build_frames(images, 0)

    def seek_frames(self, index: int, start_s: float) -> Iterator[Frame]:
        """Seek to the frame that starts at `start_s`, and yield frames numbered from `index`."""
        time_s, tolerance_s = self.origin_s + start_s, 0.25 / self.info.fps
        # In an open GOP, the frames that precede a key frame depend on the previous key frame.
        for margin_s in (0, 1, 16):
            offset = (time_s - min(margin_s, start_s)) / (self.stream.time_base or 1)
            self.container.seek(int(offset), stream=self.stream)
            images = itertools.dropwhile(
                lambda decoded: (decoded.time_s or 0) < time_s - tolerance_s,
                self._decode_images(self.container.demux(self.stream)),
            )
            first = next(images, None)
            if first and (first.time_s or 0) <= time_s + tolerance_s:
                yield from self._build_frames(itertools.chain(iter([first]), images), index)
                return
        # No frame has this timestamp, so it was repaired.
        with open_video(self.path) as video:
            yield from itertools.islice(video.read_frames(), index, None)

    def _decode_images(self, packets: Iterable[av.Packet]) -> Generator[DecodedImage]:
        is_broadcast = stream_properties.allows_clock_changes(self.container)
        usual_gap_s = stream_properties.MAX_TRUSTED_GAP_S if is_broadcast else math.inf
        has_output, is_last_corrupt, splice_end = False, False, 0
        for index, packet in enumerate(packets):
            if packet.is_corrupt and is_broadcast:
                splice_end = index + _SPLICE_PACKET_COUNT
            try:
                images = self.stream.decode(packet)
            except av.InvalidDataError:
                # A broadcast can start between key frames.
                if has_output or not is_broadcast:
                    raise
                continue
            has_output = has_output or bool(images)
            # The empty packet at the end flushes the frames that were held for reordering.
            is_last_corrupt = is_last_corrupt and not packet.size
            max_gap_s = _MAX_GAP_AT_SPLICE_S if index < splice_end else usual_gap_s
            for image in images:
                is_last_corrupt = is_last_corrupt or image.is_corrupt
                yield DecodedImage(image, image.time, max_gap_s)
        if is_last_corrupt and not integrity.may_end_within_frame(self.container):
            raise integrity.build_incomplete_error(self.path, "truncated within a frame")

    def _build_frames(self, images: Iterable[DecodedImage], first_index: int) -> Iterator[Frame]:
        """Yield frames numbered from `first_index`, each of which stops when the next starts."""
        interval_s = 1 / self.info.fps
        timed_images = assign_start_times(images, Timeline(self.origin_s, interval_s))
        frame: Frame | None = None
        for index, (image, start_s) in enumerate(timed_images, first_index):
            if frame:
                yield replace(frame, stop_s=start_s)
            validate_video_limits(self.path, frame_count=index, duration_s=start_s)
            declared_s = float((image.duration or 0) * (image.time_base or 0))
            is_pause = declared_s > stream_properties.PAUSE_RATIO * interval_s
            stop_s = start_s + (declared_s if is_pause else interval_s)
            frame = Frame(index, start_s, stop_s, partial(self.converter.convert_image, image))
        if frame:
            yield frame
