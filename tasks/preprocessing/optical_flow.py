"""The optical flow of sampled frames, quantized to one byte per component."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, pairwise, repeat, tee
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tvl1
from tubeflow.tasks.preprocessing.change_detection import measure_change, reduce_image
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tvl1 import FLOW_OFFSET, FLOW_SCALE

# The number of flow fields on each side of a key frame in the single-shot detector's input.
_NEARBY_RADIUS = 16
# The solver stops after this many consecutive pairs whose change is under this many grey levels.
_STILL_FRAME_COUNT = 3
_MAX_STILL_CHANGE = 3.0

#: Maps grayscale images to the quantized flow from each to the next.
type FlowSolver = Callable[[Iterable[NDArray], tvl1.Options], Iterator[NDArray[np.uint8]]]


def stream_flow(
    images: Iterable[NDArray], options: tvl1.Options, thread_count: int = 1, on_gpu: bool = False
) -> Iterator[NDArray[np.uint8]]:
    """A `FlowSolver` in this process."""
    device: Literal["cpu", "cuda"] = "cuda" if on_gpu else "cpu"
    return tvl1.stream(images, options, thread_count, device=device, quantized=True)


def compute_flow(
    frames: Iterable[SampledFrame], options: tvl1.Options, solver: FlowSolver = stream_flow
) -> Iterator[SampledFrame]:
    """Set each frame's `flow`. The last frame repeats the previous flow, or has zero flow.

    Where the image does not change, the flow is zero and is not computed.
    """
    flow = None
    for is_moving, pairs in groupby(_pair_frames(frames), attrgetter("is_moving")):
        solved = _solve_pairs(pairs, options, solver) if is_moving else None
        for pair, solution in solved or zip(pairs, repeat(None)):
            if solution is not None:
                flow = solution
            elif pair.second is not None or flow is None:
                flow = np.full((*pair.first.shape, 2), FLOW_OFFSET, np.uint8)
            pair.frame.flow = flow
            yield pair.frame


def _solve_pairs(
    pairs: Iterable["_FramePair"], options: tvl1.Options, solver: FlowSolver
) -> Iterator[tuple["_FramePair", NDArray | None]]:
    """Yield consecutive pairs with their quantized flow."""
    pairs, lookahead = tee(pairs)
    first = next(lookahead)
    images = chain([first.first, first.second], (pair.second for pair in lookahead))
    return zip(pairs, solver(images, options), strict=True)


class _FramePair(NamedTuple):
    """A frame, its grayscale image and that of the next frame, if there is one."""

    frame: SampledFrame
    first: NDArray
    second: Any
    is_moving: bool


def _pair_frames(frames: Iterable[SampledFrame]) -> Iterator[_FramePair]:
    entries = ((frame, tvl1.gray(frame.rgb), reduce_image(frame.rgb)) for frame in frames)
    still_count = _STILL_FRAME_COUNT
    for (frame, image, blocks), following in pairwise(chain(entries, [None])):  # type: ignore[misc]
        if following is None:
            yield _FramePair(frame, image, None, False)
            return
        is_still = measure_change(blocks, following[2]) < _MAX_STILL_CHANGE
        still_count = still_count + 1 if is_still else 0
        yield _FramePair(frame, image, following[1], still_count < _STILL_FRAME_COUNT)


def dequantize_flow(flow: NDArray) -> NDArray[np.floating]:
    """Convert quantized flow, or an average of it, to pixels per frame."""
    return (np.asarray(flow, np.float32) - FLOW_OFFSET) / FLOW_SCALE


def add_nearby_flows(frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
    """Set each frame's `nearby_flows`, repeating the first and the last flow of its shot."""
    for _, shot in groupby(frames, attrgetter("shot")):
        shot_frames, lookahead = tee(shot)
        first_flow = next(lookahead).flow
        # The last frame's flow crosses the cut, so it is excluded.
        flows = chain([first_flow], (frame.flow for frame, _ in pairwise(lookahead)))
        window = deque([first_flow] * 2 * _NEARBY_RADIUS, maxlen=2 * _NEARBY_RADIUS)
        for _ in range(_NEARBY_RADIUS - 1):
            window.append(next(flows, window[-1]))
        for frame in shot_frames:
            window.append(next(flows, window[-1]))
            frame.nearby_flows = list(window)
            yield frame


def mirror_frames(frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
    """Flip each frame's image and flow horizontally."""
    for frame in frames:
        frame.rgb, frame.flow = frame.rgb[:, ::-1].copy(), frame.flow[:, ::-1].copy()
        frame.flow[..., 0] = -np.maximum(frame.flow[..., 0], 1)  # 256 - flow_x in uint8
        yield frame
