"""A directory of numbered images, read as a video at DEFAULT_FPS."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tubeflow.errors import VideoError
from tubeflow.storage.video.frame_types import (
    DEFAULT_FPS,
    Frame,
    Size,
    VideoInfo,
    validate_video_limits,
)

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".webp"})
#: The names that frame extractors give to colour frames, with `#` for the number.
_FRAME_NAME_PATTERN = re.compile(r"(img|image|frame|rgb|colou?r)?[-_ ]*#")


def list_images(directory: Path) -> list[Path]:
    """Return the frames of a directory, with `2.jpg` before `10.jpg`.

    These are the images that have a number in their name. If a series such as `img_#` is mixed
    with others, such as `flow_x_#` or `#_mask`, they are that series alone.
    """
    series = defaultdict(list)
    for path in directory.iterdir():
        is_image = path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        if is_image and _parse_numbers(path):
            series[re.sub("[0-9]+", "#", path.stem.lower())].append(path)
    min_length = max(map(len, series.values()), default=0) / 2
    frame_series = [
        paths
        for pattern, paths in series.items()
        if _FRAME_NAME_PATTERN.fullmatch(pattern) and len(paths) >= min_length
    ]
    paths = itertools.chain.from_iterable(frame_series or series.values())
    return sorted(paths, key=lambda path: (_parse_numbers(path), path))


def _parse_numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", path.stem)]


class ImageSequence:
    """The numbered images of a directory, all scaled to the size of the first."""

    def __init__(self, directory: Path) -> None:
        self.paths = list_images(directory)
        if not self.paths:
            raise VideoError(f"{directory.name}: the directory has no numbered images")
        for first, second in itertools.pairwise(self.paths):
            if _parse_numbers(first) == _parse_numbers(second):
                raise VideoError(
                    f"{directory.name}: {first.name} and {second.name} have the same frame number. "
                    "Put each series of images in its own directory."
                )
        width, height = _load_image(self.paths[0]).size
        self.info = VideoInfo(width, height, DEFAULT_FPS, len(self.paths))

    def read_frames(self) -> Iterator[Frame]:
        """Yield every frame. An image file is opened only by `Frame.to_rgb`."""
        for index, path in enumerate(self.paths):
            start_s, stop_s = index / DEFAULT_FPS, (index + 1) / DEFAULT_FPS
            yield Frame(index, start_s, stop_s, partial(self._read_image, path))

    def _read_image(self, path: Path, size: Size | None) -> NDArray[np.uint8]:
        size = size or (self.info.width, self.info.height)
        return np.array(_load_image(path).resize(size, Image.Resampling.BILINEAR))


def _load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            validate_video_limits(path, image.size)
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # `convert` clips 16-bit levels to 255.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise VideoError(f"{path.parent.name}/{path.name}: not a readable image") from error
