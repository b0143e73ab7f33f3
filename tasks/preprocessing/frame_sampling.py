"""A video's frames at the model's size and frame rate, and their key-frame intervals."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tubeflow.storage.video import Frame, VideoInfo

#: The default shorter side of a sampled frame, in pixels.
SHORT_SIDE = 240
#: The default rate that sampled frames stay near.
SAMPLING_FPS = 27.5
_MAX_ASPECT_RATIO = 3


@dataclass(frozen=True)
class SamplingGrid:
    """The size of a video's sampled frames, and the number of source frames per sampled frame."""

    width: int
    height: int
    step: int

    @classmethod
    def from_video_info(
        cls, info: VideoInfo, short_side: int = SHORT_SIDE, fps: float = SAMPLING_FPS
    ) -> Self:
        """Scale the shorter side to `short_side`, unless the longer would exceed 3 times that."""
        shorter, longer = sorted((info.width, info.height))
        scale = short_side / max(shorter, longer / _MAX_ASPECT_RATIO)
        width, height = (max(1, round(side * scale)) for side in (info.width, info.height))
        return cls(width, height, max(1, round(info.fps / fps)))

    def compute_source_scale(self, info: VideoInfo) -> NDArray[np.float32]:
        """Return the factors (4,) that convert a box from sampled to source pixels."""
        return np.array([info.width / self.width, info.height / self.height] * 2, np.float32)


@dataclass
class SampledFrame:
    """One frame on the sampling grid. Later stages fill in the fields after the first three."""

    rgb: NDArray[np.uint8]
    #: (index, start_s, stop_s) of each source frame that this frame represents.
    source_timestamps: list[tuple[int, float, float]]
    #: The decoded frame, kept until the detector has run if it may need a higher resolution.
    source: Frame | None = None
    #: The quantized flow (H, W, 2) to the next sampled frame.
    flow: NDArray[np.uint8] = field(init=False)
    parts: NDArray[np.uint8] = field(init=False)
    #: The flow fields of the preceding and following frames of the same shot.
    nearby_flows: list[NDArray[np.uint8]] = field(init=False)
    shot: int = 0

    @property
    def index(self) -> int:
        """The index of the source frame that `rgb` was scaled from."""
        return self.source_timestamps[0][0]

    @property
    def start_s(self) -> float:
        """When that source frame is displayed."""
        return self.source_timestamps[0][1]

    def compute_motion(self) -> NDArray[np.int8]:
        """Return `nearby_flows`, averaged in pairs, minus camera motion: (H / 4, W / 4, 32)."""
        # Copies are fastest with a pixel as one element, and sums with the planes first.
        pixels = np.stack([flow.view(np.uint16)[::4, ::4] for flow in self.nearby_flows])
        flows = np.moveaxis(pixels.view(np.uint8), -1, 1).astype(np.int16, order="C")
        pair_sums = (flows[::2] + flows[1::2]).reshape(-1, *flows.shape[2:])
        camera_motion = np.median(pair_sums[:, ::3, ::3], (1, 2), keepdims=True).astype(np.int16)
        residuals = ((pair_sums - camera_motion) >> 1).clip(-128, 127)
        return np.moveaxis(residuals, 0, -1).astype(np.int8, order="C")


@dataclass(frozen=True)
class KeyFrameInterval:
    """The frames from one key frame to the next, inclusive, within one shot."""

    frames: list[SampledFrame]
    #: Whether the first frame is also the last frame of the previous interval.
    has_predecessor: bool
    #: Whether the last frame is also the first frame of the next interval.
    has_successor: bool

    @property
    def new_key_frames(self) -> list[SampledFrame]:
        """The key frames that are not in the previous interval."""
        if self.has_predecessor or len(self.frames) == 1:
            return self.frames[-1:]
        return [self.frames[0], self.frames[-1]]

    @property
    def exclusive_frames(self) -> list[SampledFrame]:
        """The frames that are not in the next interval."""
        return self.frames[:-1] if self.has_successor else self.frames


def sample_frames(
    frames: Iterable[Frame], grid: SamplingGrid, keep_source: bool = False
) -> Iterator[SampledFrame]:
    """Yield the first of every `grid.step` frames, scaled to the grid's size."""
    for group in batched(frames, grid.step):
        timestamps = [(frame.index, frame.start_s, frame.stop_s) for frame in group]
        rgb = group[0].to_rgb((grid.width, grid.height))
        yield SampledFrame(rgb, timestamps, group[0] if keep_source else None)


def split_into_intervals(frames: Iterable[SampledFrame], stride: int) -> Iterator[KeyFrameInterval]:
    """Put a key frame at both ends of each shot, and at every `stride` frames between."""
    pending: list[SampledFrame] = []
    has_predecessor = False
    for frame in frames:
        if pending and frame.shot != pending[0].shot:
            yield KeyFrameInterval(pending, has_predecessor, has_successor=False)
            pending, has_predecessor = [], False
        pending.append(frame)
        # A remainder of up to a third of the stride extends the shot's last interval.
        if len(pending) > stride + 1 + stride // 3:
            yield KeyFrameInterval(pending[: stride + 1], has_predecessor, has_successor=True)
            pending, has_predecessor = pending[stride:], True
    if pending:
        yield KeyFrameInterval(pending, has_predecessor, has_successor=False)
