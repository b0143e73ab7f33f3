"""Checks that ground-truth tubes lie within their video."""

from collections.abc import Sequence

import numpy as np

from ojla import Tube
from tubeflow.errors import DatasetError, VideoError
from tubeflow.storage.video import Source, VideoInfo, read_frames

#: Annotation tools and decoders disagree on the length of a video by up to this many frames.
MAX_OVERRUN_FRAMES = 2
#: Boxes may include the hidden part of a person at the frame's edge, but not for everybody.
_MIN_TUBE_VISIBLE_FRACTION, _MIN_VIDEO_VISIBLE_FRACTION = 0.1, 0.5


def validate_tube_bounds(tubes: Sequence[Tube], source: Source, info: VideoInfo) -> None:
    """Check the frames and boxes of a video's ground truth.

    Args:
        tubes: At least one tube, in the pixels of the displayed video.
        source: The video, which is decoded only if its header's frame count is too low.
        info: The video's header.

    Raises:
        DatasetError: A tube continues after the video's end, or lies outside its frames.
    """
    stop_frame = max(tube.stop_frame for tube in tubes)
    if stop_frame > info.frame_count + MAX_OVERRUN_FRAMES:
        try:
            frame_count = sum(1 for _ in read_frames(source.path, source.numbering))
        except VideoError:  # Reported when the video is processed.
            return
        if stop_frame > frame_count + MAX_OVERRUN_FRAMES:
            raise DatasetError(
                f"The ground truth of {source.video} has a box on frame {stop_frame - 1}, but the "
                f"video has {frame_count} frames. Check that the annotations are for this video, "
                "at this frame rate."
            )
    fractions = [_compute_visible_fraction(tube, info) for tube in tubes]
    mean_fraction = np.average(fractions, weights=[len(tube.boxes) for tube in tubes])
    if min(fractions) < _MIN_TUBE_VISIBLE_FRACTION or mean_fraction < _MIN_VIDEO_VISIBLE_FRACTION:
        tube = tubes[fractions.index(min(fractions))]
        box = ", ".join(f"{coordinate:g}" for coordinate in tube.boxes[len(tube.boxes) // 2])
        raise DatasetError(
            f"The ground truth of {source.video} has the box ({box}) on frame "
            f"{tube.start_frame + len(tube.boxes) // 2}, which is mostly outside the video's "
            f"{info.width}x{info.height} pixels. Check that the boxes are x1, y1, x2, y2 at this "
            "resolution."
        )


def _compute_visible_fraction(tube: Tube, info: VideoInfo) -> float:
    corners = tube.boxes.reshape(-1, 2, 2)
    area, visible_area = (
        np.diff(points, axis=1).prod(axis=2).sum()
        for points in (corners, corners.clip(0, (info.width, info.height)))
    )
    return float(visible_area / area) if area else 1.0
