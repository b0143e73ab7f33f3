import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import tvl1


@pytest.fixture(scope="session")
def generate_frames():
    """Return a generator of frames in which a seeded texture moves (dx, dy) pixels per frame."""

    def translate_texture(frame_count=2, height=96, width=128, dx=1.5, dy=-0.75):
        noise = np.random.default_rng(0).normal(size=(height, width))
        texture = sum(
            sigma * ndimage.gaussian_filter(noise, sigma, mode="wrap") for sigma in (1, 3, 8)
        )
        texture = 128 + 40 * (texture - texture.mean()) / texture.std()
        frames = [
            ndimage.shift(texture, (index * dy, index * dx), mode="grid-wrap")
            for index in range(frame_count)
        ]
        return np.rint(frames).clip(0, 255).astype(np.uint8)

    return translate_texture


@pytest.fixture(scope="session")
def middlebury(data):
    """Each sequence's frame pair and ground-truth flow, which is NaN where unknown."""
    pairs = {}
    for directory in sorted((data / "middlebury").iterdir()):
        frames = tvl1.gray(np.stack([Image.open(directory / f"frame{i}.png") for i in (10, 11)]))
        truth = np.fromfile(directory / "flow10.flo", "<f4", offset=12).reshape(
            *frames.shape[1:], 2
        )
        pairs[directory.name] = frames, np.where(abs(truth) > 1e9, np.nan, truth)
    return pairs
