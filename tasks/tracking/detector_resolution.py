"""Chooses the detector's resolution from the size of the people in view."""

import numpy as np

from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.tracking.person_detection import PersonDetection

# The resolutions, as multiples of the sampled frames' size: a shorter side of 240 to 720 pixels.
_SCALES = (1.0, 1.5, 2.0, 3.0)
# A small video is enlarged by at most this factor, and to at most this multiple.
_MAX_UPSCALING, _MAX_UPSCALED_SCALE = 1.5, 2.0
_MAX_PIXEL_COUNT = 1280 * 720
# The longer side of a box, in the detector's pixels, from which a person is found reliably.
_MIN_PERSON_SIZE = 64
_MIN_CONFIDENCE = 0.93
_MIN_PROBE_INTERVAL_S, _MAX_PROBE_INTERVAL_S = 0.5, 16.0


class ResolutionSchedule:
    """The lowest resolution at which the smallest person is large enough, for one shot.

    People too small for it are looked for by probes at the highest resolution: on the first key
    frame, when the last person leaves, when an empty scene starts to change, and periodically. The
    period doubles with each probe.
    """

    def __init__(self, info: VideoInfo, sampled_size: tuple[int, int]) -> None:
        self._sampled_size = sampled_size
        # One side of `sampled_size` is rounded, and its ratio can be below the true scale.
        source_scale = max(info.width / sampled_size[0], info.height / sampled_size[1])
        max_scale = min(
            max(source_scale, min(_MAX_UPSCALING * source_scale, _MAX_UPSCALED_SCALE)),
            np.sqrt(_MAX_PIXEL_COUNT / np.prod(sampled_size)),
        )
        self._scales = sorted({max(min(scale, max_scale), 1.0) for scale in _SCALES})
        self._scale = self._scales[-1]
        self._probe_time_s, self._probe_interval_s = -np.inf, 4 * _MIN_PROBE_INTERVAL_S
        self._is_empty = False

    def choose_size(self, time_s: float, was_still: bool) -> tuple[int, int]:
        """Return the detector's width and height. `was_still` tells of the previous key frame."""
        if was_still and self._is_empty:
            self._probe_time_s, self._probe_interval_s = -np.inf, _MIN_PROBE_INTERVAL_S / 2
        scale = self._scale
        if time_s >= self._probe_time_s + self._probe_interval_s:
            scale, self._probe_time_s = self._scales[-1], time_s
            self._probe_interval_s = min(2 * self._probe_interval_s, _MAX_PROBE_INTERVAL_S)
        width, height = self._sampled_size
        return round(width * scale), round(height * scale)

    def record_people(self, people: list[PersonDetection]) -> None:
        """Adapt to the people on the latest key frame, whose boxes are in sampled pixels."""
        boxes = [person.box for person in people if person.confidence >= _MIN_CONFIDENCE]
        if boxes:
            size = min((box[2:] - box[:2]).max() for box in boxes)
            sufficient = [scale for scale in self._scales if scale * size >= _MIN_PERSON_SIZE]
            self._scale = min(sufficient, default=self._scales[-1])
        else:
            self._scale = self._scales[min(1, len(self._scales) - 1)]
            if not self._is_empty:
                self._probe_interval_s = min(self._probe_interval_s, 2 * _MIN_PROBE_INTERVAL_S)
        self._is_empty = not boxes
