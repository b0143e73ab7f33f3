"""Decoding with decord, restricted to the files on which it agrees with PyAV."""

from collections.abc import Iterable, Iterator
from functools import partial

import av
import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.video.frame_types import Frame
from tubeflow.storage.video.integrity import validate_packets
from tubeflow.storage.video.pyav_decoder import VideoFile
from tubeflow.storage.video.stream_properties import select_video_stream

MPEG4_VOP_START_CODE = bytes.fromhex("000001b6")
MPEG4_NOT_CODED_MAX_BYTES = 10
DECORD_MISSING_MESSAGE = (
    'decoder=decord, but decord is not installed. Run `pip install ".[decord]"` in the tubeflow '
    "directory, or set decoder=pyav."
)


def read_decord_frames(video: VideoFile) -> Iterator[Frame]:
    """Yield the frames of `video`, decoded by decord and scaled by PyAV.

    Raises:
        ConfigurationError: decord cannot be imported.
        VideoError: decord would return incorrect frames or timestamps for this file.
    """
    try:
        import torch  # noqa: F401, I001 (the process can crash if decord is loaded first)
        import decord
    except ImportError as error:
        raise ConfigurationError(DECORD_MISSING_MESSAGE) from error

    def build_error(reason: str) -> VideoError:
        return VideoError(
            f"{video.path.name}: decoder=decord does not support this file, because {reason}. "
            "Use decoder=pyav."
        )

    if video.format_name not in ("avi", "matroska", "mov"):
        raise build_error("the container is not MP4, MOV, Matroska or AVI")
    if not video.converter.is_upright:
        raise build_error("the video is rotated")
    if video.container.streams.best("video") is not video.stream:
        raise build_error("decord would select another video stream")
    start_times = _read_packet_times(video)
    if not len(start_times) or not np.all(
        np.abs(start_times * video.info.fps - np.arange(len(start_times))) < 0.25
    ):
        raise build_error("its timestamps are not evenly spaced from 0")
    stop_times = [*start_times[1:], start_times[-1] + 1 / video.info.fps]
    codec = video.stream.cctx
    try:
        reader = decord.VideoReader(str(video.path.absolute()), num_threads=1)
        if len(reader) != len(start_times):
            raise build_error(f"decord counts {len(reader)} frames of {len(start_times)}")
        for index, (start_s, stop_s) in enumerate(zip(start_times, stop_times, strict=True)):
            pixels = reader.next().asnumpy()
            if pixels.shape != (codec.height, codec.width, 3):
                raise build_error("decord misreads the frame size")
            image = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            yield Frame(
                index, float(start_s), float(stop_s), partial(video.converter.convert_image, image)
            )
    except (decord.DECORDError, RuntimeError) as error:
        raise build_error("decord cannot decode it") from error


def _read_packet_times(video: VideoFile) -> NDArray[np.float64]:
    """Return the sorted packet timestamps in seconds, with NaN for a packet that has none."""
    with av.open(video.container.name) as container:
        stream = select_video_stream(container)
        assert stream
        packets = container.demux(stream)
        packets = validate_packets(video.path, container, stream, packets, video.info.fps)
        # An edit list marks the packets that are not displayed.
        packets = (packet for packet in packets if packet.size and not packet.is_discard)
        if video.stream.cctx.name == "mpeg4":
            packets = _filter_coded_packets(packets)
        ticks = np.array([packet.pts for packet in packets], float)
    return np.sort(ticks) * float(video.stream.time_base or 0) - video.origin_s


def _filter_coded_packets(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """Drop MPEG-4's "not coded" packets, which are gaps unless they follow a packed B-frame."""
    follows_packed_frame = False
    for packet in packets:
        if follows_packed_frame or packet.size > MPEG4_NOT_CODED_MAX_BYTES:
            yield packet
        follows_packed_frame = bytes(packet).count(MPEG4_VOP_START_CODE) > 1
