"""Export of optical flow as the x and y JPEG files that denseflow writes."""

import math
import shutil
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tubeflow.errors import ConfigurationError
from tubeflow.storage.atomic_write import TEMPORARY_PREFIX, translate_disk_full_error

DEFAULT_BOUND = 32
#: OpenCV's default, which denseflow does not override.
JPEG_QUALITY = 95


def quantize_denseflow(flow: NDArray[np.floating], bound: float) -> NDArray[np.uint8]:
    """Map -bound..bound pixels to 0..255, with denseflow's clipping and rounding."""
    levels = 255 * (flow.astype(np.float64) + bound) / (2 * bound)
    return np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)


def write_denseflow(
    flows: Iterable[NDArray[np.floating]], folder: Path, bound: float = DEFAULT_BOUND
) -> int:
    """Write each flow field as flow_x_00000.jpg and flow_y_00000.jpg, numbered from 0.

    Args:
        flows: Finite arrays of shape (H, W, 2), in pixels.
        folder: The output directory, which must be missing or empty. It is created atomically.
        bound: The displacement in pixels that maps to 255. Larger displacements are clipped.

    Returns:
        The number of flow fields written.

    Raises:
        ConfigurationError: An argument violates these conditions.
        DiskFullError: The file system has no space left.
    """
    if not 0 < bound < math.inf:
        raise ConfigurationError(f"bound must be a positive number of pixels, not {bound}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigurationError(
            f"{folder} already exists. Remove it, or choose another output directory."
        )

    prefix = f"{TEMPORARY_PREFIX}{zlib.crc32(bytes(folder.absolute())):08x}-"
    staging_directory = folder.with_name(prefix + uuid.uuid4().hex)
    flow_count = 0
    try:
        with translate_disk_full_error(folder.parent):
            staging_directory.mkdir(parents=True)
            for flow in flows:
                if flow.ndim != 3 or flow.shape[2] != 2 or not np.isfinite(flow).all():
                    raise ConfigurationError(
                        f"flow {flow_count} must be finite and of shape (H, W, 2); "
                        f"its shape is {flow.shape}."
                    )
                for axis, axis_name in enumerate("xy"):
                    image = Image.fromarray(quantize_denseflow(flow[..., axis], bound))
                    file_name = f"flow_{axis_name}_{flow_count:05d}.jpg"
                    image.save(staging_directory / file_name, quality=JPEG_QUALITY)
                flow_count += 1
            staging_directory.replace(folder)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    for stale_directory in folder.parent.glob(f"{prefix}*"):  # left by killed processes
        shutil.rmtree(stale_directory, ignore_errors=True)
    return flow_count
