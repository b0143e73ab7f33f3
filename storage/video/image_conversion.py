"""The conversion of decoded images to upright RGB arrays with square pixels."""

import threading
from functools import lru_cache

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from tubeflow.storage.video.frame_types import Size, VideoInfo

# Values of `matrix_coefficients` in ITU-T H.273.
_BT709, _BT2020 = 1, 9
#: The matrices that swscale converts. Others are approximated by BT.709 or BT.2020.
_SUPPORTED_MATRICES = frozenset({0, 1, 2, 4, 5, 6, 7, 9})


class ImageConverter:
    """Applies the display matrix and the size of a stream's first image to all of its images."""

    def __init__(self, first_image: av.VideoFrame, sample_aspect_ratio: av.AVRational) -> None:
        matrix = first_image.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = bool(abs(b) > abs(a))
        self._is_mirrored = int(a) * int(d) < int(b) * int(c)
        self._axis_steps = [
            -1 if entry < 0 else 1 for entry in ((b, c) if self._is_transposed else (d, a))
        ]
        width, height = first_image.width, first_image.height
        self._unscaled_size = self._orient_size((width, height))
        self.size = self._orient_size((max(round(width * (sample_aspect_ratio or 1)), 1), height))

    @property
    def is_upright(self) -> bool:
        """Whether the stored images are neither rotated nor mirrored."""
        return not self._is_transposed and self._axis_steps == [1, 1]

    def build_video_info(self, fps: float, frame_count: int) -> VideoInfo:
        """Return the description of a video whose images this converts."""
        mirrored_axis = int(not self._is_transposed) if self._is_mirrored else None
        return VideoInfo(*self.size, fps, frame_count, self._unscaled_size, mirrored_axis)

    def convert_image(self, image: av.VideoFrame, size: Size | None) -> NDArray[np.uint8]:
        """Rotate and scale a decoded image to uint8 RGB of shape (H, W, 3)."""
        width, height = self._orient_size(size or self.size)
        if image.colorspace not in _SUPPORTED_MATRICES:
            image.colorspace = _BT2020 if image.colorspace > _BT2020 else _BT709
        scaler = _get_scaler(threading.get_ident(), width, height)
        pixels = scaler.reformat(image, width, height, "rgb24", threads=1).to_ndarray()
        if self._is_transposed:
            pixels = pixels.swapaxes(0, 1)
        row_step, column_step = self._axis_steps
        return np.ascontiguousarray(pixels[::row_step, ::column_step], np.uint8)

    def _orient_size(self, size: Size) -> Size:
        return size[::-1] if self._is_transposed else size


@lru_cache(maxsize=32)
def _get_scaler(thread_id: int, width: int, height: int) -> VideoReformatter:
    """Cache a scaler per thread and size: creating one costs more than scaling a small frame."""
    return VideoReformatter()
