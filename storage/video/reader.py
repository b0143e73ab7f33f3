"""Streaming access to videos as a player displays them: upright, with square pixels."""

import hashlib
import importlib.util
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import ConfigurationError
from tubeflow.storage.download_cache import open_local_copy
from tubeflow.storage.filesystem import Location, parse_location
from tubeflow.storage.video.decord_decoder import DECORD_MISSING_MESSAGE, read_decord_frames
from tubeflow.storage.video.frame_types import Frame, Numbering, Size, Source, VideoInfo
from tubeflow.storage.video.image_sequence import ImageSequence, list_images
from tubeflow.storage.video.pyav_decoder import VideoFile, open_video

#: Decoding this many frames takes about as long as seeking past them.
MIN_SEEK_FRAMES = 250


def validate_decoder(decoder: str) -> None:
    """Raise ConfigurationError if `decoder` is unknown or is not installed."""
    if decoder not in ("pyav", "decord"):
        raise ConfigurationError(f"Unknown decoder {decoder!r}. Choose pyav or decord.")
    if decoder == "decord" and not importlib.util.find_spec("decord"):
        raise ConfigurationError(DECORD_MISSING_MESSAGE)


def probe_video(path: Location | str) -> VideoInfo:
    """Read a video's header and first frame.

    Raises:
        VideoError: The video is missing, truncated or undecodable, or exceeds a limit.
    """
    with _open_source(path) as video:
        return video.info


def read_frames(
    path: Location | str, numbering: Numbering = Source.numbering, decoder: str = "pyav"
) -> Iterator[Frame]:
    """Yield a video's frames in order, with bounded memory.

    Args:
        path: A video file or URL, or a directory of numbered images.
        numbering: How frames are indexed, and the maximum number to yield.
        decoder: `pyav` or `decord`. It does not apply to a directory.

    Raises:
        ConfigurationError: `decoder` is unknown or is not installed.
        VideoError: As for `probe_video`, at any frame.
    """
    validate_decoder(decoder)
    with _open_source(path) as video:
        if decoder == "decord" and isinstance(video, VideoFile):
            frames = read_decord_frames(video)
        else:
            frames = video.read_frames()
        yield from _apply_numbering(frames, numbering, video.info.fps)


def read_spans(source: Source, spans: Iterable[tuple[int, int, float | None]]) -> Iterator[Frame]:
    """Yield each frame that is in any span, once and in order.

    Args:
        source: The video.
        spans: (start frame, exclusive stop frame, start time in seconds or None). With a start
            time, the reader seeks to a distant span instead of decoding up to it.

    Raises:
        VideoError: As for `read_frames`.
    """
    with _open_source(source.path) as video:
        frames = _apply_numbering(video.read_frames(), source.numbering, video.info.fps)
        position = 0
        for start, stop, start_s in sorted(spans, key=lambda span: span[0]):
            stop = min(stop, source.numbering.frame_count or stop)
            if (
                start - position > MIN_SEEK_FRAMES
                and start_s is not None
                and source.numbering.method == "decoded"
                and isinstance(video, VideoFile)
                and video.is_seekable
            ):
                frames, position = video.seek_frames(start, start_s), start
            for frame in itertools.islice(frames, max(stop - position, 0)):
                if frame.index >= start:
                    yield frame
            position = max(position, stop)


def read_images(
    source: Source, start_times: Mapping[int, float | None], size: Size | None = None
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Yield (frame index, RGB image of shape (H, W, 3)) for single frames, in order.

    Args:
        source: The video.
        start_times: Each requested frame's start time in seconds or None, by frame index.
        size: The size to scale to; by default, the video's.

    Raises:
        VideoError: As for `read_frames`.
    """
    spans = ((index, index + 1, start_s) for index, start_s in start_times.items())
    for frame in read_spans(source, spans):
        yield frame.index, frame.to_rgb(size)


def compute_fingerprint(path: Location | str) -> str:
    """Hash the content of a file, or of a directory's numbered images, to 32 hex digits."""
    with open_local_copy(parse_location(path)) as local_path:
        if local_path.is_dir():
            image_digests = "".join(map(compute_fingerprint, list_images(local_path)))
            return hashlib.sha256(image_digests.encode()).hexdigest()[:32]
        with local_path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def _open_source(location: Location | str) -> Iterator[VideoFile | ImageSequence]:
    with open_local_copy(parse_location(location)) as path:
        if path.is_dir():
            yield ImageSequence(path)
        else:
            with open_video(path) as video:
                yield video


def _apply_numbering(frames: Iterator[Frame], numbering: Numbering, fps: float) -> Iterator[Frame]:
    if numbering.method == "timestamps":
        frames = _resample_to_constant_rate(frames, fps)
    return itertools.islice(frames, numbering.frame_count)


def _resample_to_constant_rate(frames: Iterable[Frame], fps: float) -> Iterator[Frame]:
    index = 0
    for frame in frames:
        while index < round(frame.stop_s * fps):
            yield Frame(index, index / fps, (index + 1) / fps, frame.convert_image)
            index += 1
