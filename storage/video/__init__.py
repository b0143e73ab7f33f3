"""Video decoding and encoding."""

from tubeflow.storage.video.frame_types import (
    DEFAULT_FPS,
    MAX_FRAMES,
    Frame,
    Numbering,
    Size,
    Source,
    VideoInfo,
)
from tubeflow.storage.video.live_stream import LiveStream
from tubeflow.storage.video.mp4_writer import open_mp4_writer
from tubeflow.storage.video.reader import (
    compute_fingerprint,
    probe_video,
    read_frames,
    read_images,
    read_spans,
    validate_decoder,
)

__all__ = [
    "DEFAULT_FPS", "MAX_FRAMES", "Frame", "LiveStream", "Numbering", "Size", "Source", "VideoInfo",
    "compute_fingerprint", "open_mp4_writer", "probe_video", "read_frames", "read_images",
    "read_spans", "validate_decoder",
]  # fmt: skip
