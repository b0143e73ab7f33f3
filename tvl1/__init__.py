"""TV-L1 optical flow, on the CPU or an NVIDIA GPU."""

from tvl1.images import FLOW_OFFSET, FLOW_SCALE, flow_image, gray, quantize_flow
from tvl1.options import PRESETS, Options
from tvl1.video import cuda_available, flow, stream

__all__ = [
    "FLOW_OFFSET",
    "FLOW_SCALE",
    "PRESETS",
    "Options",
    "cuda_available",
    "flow",
    "flow_image",
    "gray",
    "quantize_flow",
    "stream",
]
