"""Conversion of RGB images to the solver's input, and of flow to images."""

import numpy as np
from numpy.typing import NDArray

# Multiples of 2**-15, as in OpenCV: their sums are exact in float32, in any order.
_LUMA_WEIGHTS = np.array([9798, 19235, 3735], np.float32) / 2**15

FLOW_SCALE = 8
FLOW_OFFSET = 128
"""Quantized flow is round(FLOW_SCALE * pixels + FLOW_OFFSET), which covers +-16 pixels."""


def gray(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Convert RGB to BT.601 luma, with the same result as OpenCV.

    Args:
        rgb: uint8 array (..., 3).

    Returns:
        uint8 array (...).

    Raises:
        ValueError: If `rgb` has another dtype or channel count.
    """
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.shape[-1:] != (3,):
        raise ValueError(f"rgb must be uint8 of shape (..., 3), not {rgb.dtype} {rgb.shape}")
    return (rgb @ _LUMA_WEIGHTS + 0.5).astype(np.uint8)


def quantize_flow(flow: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Convert flow to one byte per component.

    Args:
        flow: Flow in pixels, of any shape.

    Returns:
        8 * flow + 128, rounded half up and clipped to 0..255.
    """
    levels = flow * FLOW_SCALE + (FLOW_OFFSET + 0.5)
    return levels.clip(0, 255, out=levels).astype(np.uint8)


def flow_image(flow: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Encode flow as a three-channel image.

    Args:
        flow: Floating-point displacements (..., 2), in pixels.

    Returns:
        uint8 array (..., 3) of 16u + 128, 16v + 128 and 16|flow| + 128, clipped.

    Raises:
        ValueError: If `flow` has another dtype or channel count.
    """
    flow = np.asarray(flow)
    if flow.dtype.kind != "f" or flow.shape[-1:] != (2,):
        raise ValueError(f"flow must be floats of shape (..., 2), not {flow.dtype} {flow.shape}")
    u, v = flow[..., 0], flow[..., 1]
    channels = np.stack([u, v, np.sqrt(u * u + v * v)], axis=-1)
    channels *= 16
    channels += 128
    return np.rint(channels, out=channels).clip(0, 255, out=channels).astype(np.uint8)
