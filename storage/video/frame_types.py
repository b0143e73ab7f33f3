"""The types and limits that all video readers share."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import VideoError
from tubeflow.storage.filesystem import Location, Url, read_stamp

#: (width, height) in pixels.
Size = tuple[int, int]

DEFAULT_FPS = 25.0
MAX_SIDE = 8192
MAX_HOURS = 24
MAX_FRAMES = 5_200_000


@dataclass(frozen=True)
class VideoInfo:
    """The upright size in square pixels. `frame_count` is the header's estimate, or 0.

    Attributes:
        unscaled_size: The upright size before the sample aspect ratio is applied, if known.
        mirrored_axis: For a display matrix with a reflection, the axis (0 is x, 1 is y) along
            which the frame differs from that of a tool that applies only the rotation angle.
    """

    width: int
    height: int
    fps: float
    frame_count: int
    unscaled_size: Size | None = field(default=None, compare=False)
    mirrored_axis: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Numbering:
    """A data set's convention for frame indices.

    Attributes:
        method: `decoded` counts frames in the decoder's output order. `timestamps` assigns
            round(time x fps), and repeats a frame across each gap.
        frame_count: Truncates the video to its annotated number of frames.
    """

    method: Literal["decoded", "timestamps"] = "decoded"
    frame_count: int | None = None


@dataclass(frozen=True)
class Source:
    """A video file, URL or image sequence. `video` is its name in the store."""

    video: str
    path: Location
    numbering: Numbering = Numbering()
    #: The file's stamp when it was fingerprinted, if it was.
    stamp: str | None = field(default=None, compare=False)

    def with_stamp(self, stamp: str) -> "Source":
        """Return a copy that denotes the version `stamp` of the file."""
        path = self.path.with_stamp(stamp) if isinstance(self.path, Url) else self.path
        return Source(self.video, path, self.numbering, stamp)

    def validate_unchanged(self) -> None:
        """Raise OSError if the file no longer has `stamp`."""
        if self.stamp and read_stamp(self.path) != self.stamp:
            raise OSError(errno.ESTALE, "The file was replaced during the run", str(self.path))


@dataclass(frozen=True)
class Frame:
    """A frame that is displayed during [start_s, stop_s). Its pixels are converted on demand."""

    index: int
    start_s: float
    stop_s: float
    convert_image: Callable[[Size | None], NDArray[np.uint8]] = field(repr=False)

    def to_rgb(self, size: Size | None = None) -> NDArray[np.uint8]:
        """Return the upright image, uint8 (H, W, 3), scaled to `size` if that is given."""
        return self.convert_image(size)


def validate_video_limits(
    path: Path, size: Size = (0, 0), frame_count: int = 0, duration_s: float = 0
) -> None:
    """Raise VideoError if a video exceeds MAX_SIDE, MAX_FRAMES or MAX_HOURS."""
    if max(size) > MAX_SIDE:
        raise VideoError(
            f"{path.name}: {size[0]}x{size[1]} exceeds the limit of {MAX_SIDE} pixels a side. "
            "Scale it down."
        )
    if frame_count > MAX_FRAMES or duration_s > 3600 * MAX_HOURS:
        raise VideoError(
            f"{path.name}: longer than the limit of {MAX_HOURS} hours or {MAX_FRAMES:,} frames. "
            "Split it."
        )
