"""Streaming detection of cuts and dissolves.

Each kind of boundary has a logistic regression on distances between thumbnails. All windows are
in seconds. `benchmarks/shots.py --fit` prints the weights.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft

from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame

#: A frame is yielded once a frame that starts this much later has been read.
LOOKAHEAD_S = 0.55
#: A change that reverts within this time is a flash. It also bounds a run of duplicated frames.
_CUT_WINDOW_S = 0.42
_DISSOLVE_DURATIONS_S = (0.4, 0.8, 1.2, 2.0)
#: How long a dissolve may continue after its boundary without counting as a second one.
_DISSOLVE_TAIL_S = 0.55
_HISTORY_S = max(_DISSOLVE_DURATIONS_S) + _CUT_WINDOW_S
#: Bounds memory and time if timestamps barely advance.
_MAX_PENDING_FRAMES = 64
_THUMBNAIL_SIZE = 32, 24
_NOISE_VARIANCE = 25.0
_BLACK_LEVEL = 12
#: Added to a distance before its logarithm is taken.
_DISTANCE_OFFSET = 0.05
# Features are computed only for candidates that pass these tests.
_MIN_PIXEL_DISTANCE = 0.15
_MIN_CHANGE_RATIO = 1.2
_MIN_DISSOLVE_CONTRAST, _MAX_DISSOLVE_CONTRAST = 0.2, 0.8
# The last weight is the bias.
_CUT_WEIGHTS = np.array([2.05, 3.03, 0.56, 2.46, 3.16, 1.12, -0.93, -3.39, -1.73, -2.17])
_DISSOLVE_WEIGHTS = np.array(
    [3.47, 9.79, 2.01, -1.41, -0.56, -4.74, -4.09, -1.43, 1.22, -0.82, -7.01]
)
#: Dissolves are rarer in real footage than in the sequences that the weights were fitted on.
_MIN_DISSOLVE_LOGIT = 1.0

type _Floats = NDArray[np.floating]


class _Thumbnail:
    """A frame's low-resolution YCbCr image, and the descriptors derived from it."""

    def __init__(self, frame: SampledFrame) -> None:
        stride = max(min(frame.rgb.shape[:2]) // 60, 1)
        image = Image.fromarray(frame.rgb[::stride].take(range(0, frame.rgb.shape[1], stride), 1))
        image = image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX).convert("YCbCr")
        self.time_s = frame.source_timestamps[0][1]
        self.planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        luma = self.planes[0]
        self.is_black = luma.ravel() < _BLACK_LEVEL
        self.gradients = np.stack([luma[1:, 1:] - luma[1:, :-1], luma[1:, 1:] - luma[:-1, 1:]])
        self.gradient_energy = float(np.square(self.gradients).mean()) + 1
        #: The distances from the previous frame.
        self.change: _Floats = np.zeros(3)

    @cached_property
    def spectrum(self) -> NDArray[np.complexfloating]:
        """The Fourier transform of the compressed gradients, which have unit norm."""
        edges = self.gradients / (np.abs(self.gradients) + 8)
        edges -= edges.mean((1, 2), keepdims=True)
        return fft.rfft2(edges / (np.linalg.norm(edges) + 0.1), _THUMBNAIL_SIZE[::-1])

    @cached_property
    def quantiles(self) -> _Floats:
        """The sorted levels of each plane."""
        return np.sort(self.planes.reshape(3, -1))


@dataclass
class _PendingFrame:
    frame: SampledFrame
    thumbnail: _Thumbnail
    #: The highest logit of a dissolve that is centred on this frame, and when that one starts.
    dissolve: tuple[float, float] = (0.0, 0.0)


def detect_shots(
    frames: Iterable[SampledFrame], lookahead_s: float = LOOKAHEAD_S
) -> Iterator[SampledFrame]:
    """Set each frame's `shot` to the number of cuts and dissolves before it.

    A dissolve's boundary is near its midpoint. Flashes and duplicated frames are not boundaries.

    Args:
        frames: Frames in order of time, at 5 or more frames a second.
        lookahead_s: Above 0. Below the default, longer flashes and some dissolves are misjudged.

    Yields:
        The same frames, delayed by `lookahead_s`.
    """
    history: deque[_Thumbnail] = deque(maxlen=5 * _MAX_PENDING_FRAMES)
    pending: deque[_PendingFrame] = deque()
    shot = 0
    min_start_s = -np.inf  # of the next dissolve

    def pop_frame() -> SampledFrame:
        nonlocal shot, min_start_s
        entry = pending.popleft()
        logit, start_s = entry.dissolve
        is_dissolve = (
            logit > _MIN_DISSOLVE_LOGIT
            and start_s >= min_start_s
            and all(logit >= later.dissolve[0] for later in pending)
        )
        features = _compute_cut_features(list(history), len(history) - len(pending) - 1)
        if is_dissolve or (features is not None and features @ _CUT_WEIGHTS > 0):
            shot += 1
            min_start_s = entry.thumbnail.time_s + is_dissolve * _DISSOLVE_TAIL_S
        entry.frame.shot = shot
        return entry.frame

    for frame in frames:
        _append_thumbnail(history, frame)
        pending.append(_PendingFrame(frame, history[-1]))
        time_s = history[-1].time_s
        for start_s, middle_s, features in _compute_dissolve_features(list(history)):
            # The midpoint of a long dissolve has been yielded already.
            entry = next(entry for entry in pending if entry.thumbnail.time_s >= middle_s)
            if start_s >= min_start_s:
                entry.dissolve = max(entry.dissolve, (features @ _DISSOLVE_WEIGHTS, start_s))
        while (
            time_s - pending[0].thumbnail.time_s >= lookahead_s
            or len(pending) > _MAX_PENDING_FRAMES
        ):
            yield pop_frame()
        while len(history) > len(pending) + 2 and time_s - history[1].time_s > _HISTORY_S:
            history.popleft()
    while pending:
        yield pop_frame()


def _append_thumbnail(history: deque[_Thumbnail], frame: SampledFrame) -> None:
    thumbnail = _Thumbnail(frame)
    if history:
        thumbnail.change = _compute_distances(history[-1], thumbnail)
    history.append(thumbnail)


def _compute_pixel_distance(first: _Thumbnail, second: _Thumbnail) -> float:
    """Return 0 for equal images and about 1 for uncorrelated ones, ignoring black borders."""
    pixels = np.concatenate([first.planes, second.planes]).reshape(2, 3, -1)
    is_border = first.is_black & second.is_black
    if 0 < np.count_nonzero(is_border) < is_border.size:
        pixels = pixels.compress(~is_border, -1)
    pixels -= pixels.sum(-1, keepdims=True) / pixels.shape[-1]
    difference = pixels[0] - pixels[1]
    noise = 2 * _NOISE_VARIANCE * pixels.shape[-1]
    return float(np.vdot(difference, difference) / (np.vdot(pixels, pixels) + noise))


def _compute_distances(first: _Thumbnail, second: _Thumbnail) -> _Floats:
    """Return the distances of the pixels, the edges after the best translation, and the chroma."""
    correlation = fft.irfft2((first.spectrum * second.spectrum.conj()).sum(0))
    chroma_distance = np.abs(first.quantiles[1:] - second.quantiles[1:]).mean() / 16
    return np.array(
        [_compute_pixel_distance(first, second), 1 - correlation.max(), chroma_distance]
    )


def _compute_cut_features(thumbnails: Sequence[_Thumbnail], index: int) -> _Floats | None:
    """Return the features of a cut before `thumbnails[index]`, or None if it is no candidate."""
    current = thumbnails[index]
    if not index or current.change[0] < _MIN_PIXEL_DISTANCE:
        return None
    previous = thumbnails[index - 1]
    before = [t for t in thumbnails[: index - 1] if previous.time_s - t.time_s < _CUT_WINDOW_S]
    after = [t for t in thumbnails[index + 1 :] if t.time_s - current.time_s < _CUT_WINDOW_S]
    # The maximum over a window is the change between distinct images, despite duplicated frames.
    sides = [side for side in ([*before, previous][1:], after) if side]
    nearby_changes = [np.array([t.change for t in side]).max(0) for side in sides] or [np.zeros(3)]
    if current.change.sum() < _MIN_CHANGE_RATIO * min(map(np.sum, nearby_changes)):
        return None
    # Some pair of frames on opposite sides of a flash is similar.
    pairs = [(t, current) for t in before] + [(previous, t) for t in after]
    lasting_change = np.min([current.change, *(_compute_distances(*pair) for pair in pairs)], 0)
    logarithms = np.log(
        np.array([current.change, lasting_change, *nearby_changes]) + _DISTANCE_OFFSET
    )
    return np.array([*logarithms[0], *logarithms[1], *logarithms[2:].mean(0), 1])


def _compute_dissolve_features(
    thumbnails: Sequence[_Thumbnail],
) -> Iterator[tuple[float, float, _Floats]]:
    """Yield (start_s, middle_s, features) of each candidate that ends at the last frame."""
    last = thumbnails[-1]
    ages_s = last.time_s - np.array([thumbnail.time_s for thumbnail in thumbnails])
    offsets_s = np.outer(_DISSOLVE_DURATIONS_S, [1, 1, 0.5]) + np.array([_CUT_WINDOW_S, 0, 0])
    indices = np.abs(ages_s - offsets_s[..., None]).argmin(-1)
    for earlier_index, first_index, middle_index in dict.fromkeys(map(tuple, indices.tolist())):
        first, middle = thumbnails[first_index], thumbnails[middle_index]
        # An equal blend of two uncorrelated images has half of their mean energy.
        contrast = 2 * middle.gradient_energy / (first.gradient_energy + last.gradient_energy)
        if (
            not first_index < middle_index < len(thumbnails) - 1
            or not _MIN_DISSOLVE_CONTRAST < contrast < _MAX_DISSOLVE_CONTRAST
            or _compute_pixel_distance(first, last) < _MIN_PIXEL_DISTANCE
        ):
            continue
        # The earlier frame precedes a flash that decays from `first`.
        distances = np.minimum(
            _compute_distances(first, last), _compute_distances(thumbnails[earlier_index], last)
        )
        residual = middle.planes - (first.planes + last.planes) / 2
        changes = np.array([thumbnail.change for thumbnail in thumbnails[first_index + 1 :]])
        ratios = [
            contrast,
            middle.gradient_energy / min(first.gradient_energy, last.gradient_energy),
            np.square(residual).sum() / np.square(first.planes - last.planes).sum(),
            changes[:, 0].max(),
            changes[:, 0].sum(),
            changes[:, 1].mean(),
            ages_s[first_index],
        ]
        features = np.log(np.array([*distances, *ratios]) + _DISTANCE_OFFSET)
        yield first.time_s, middle.time_s, np.append(features, 1)
