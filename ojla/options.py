"""The linker's options and presets."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar, Literal

DUPLICATE_IOU = 0.35
"""The IoU above which a box is a duplicate of another box with the same score."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The linker's options. The defaults are the preset ``default``; ``_s`` means seconds.

    Raises:
        ValueError: If a value has the wrong type or is out of range.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    labels: Literal["one", "several"] = "several"
    """Whether a track may have several labels at a time."""
    label_threshold: float = 0.03
    """With several labels, the minimum mean score of a label over the score window."""
    no_action_weight: float = 0.5
    """Weight of the no-action score, which a label must exceed. Higher trims more."""
    doubt_weight: float = 0.05
    """Weight of 1 - max score, which replaces a missing no-action score."""
    doubt_scale: float = 0.1
    """Without a no-action score, scales the thresholds that start a track or a label."""
    window_s: float = 0.8
    """Length of the score window. Longer gives more stable labels with more latency."""
    potts: float = 0.5
    """Penalty for a label change, in summed score at 25 frames per second."""
    backdate: bool = True
    """Move a label change back to the change point of the scores within the window."""

    gate_px: float | None = None
    """Maximum distance between the centres of a box and a track's predicted box."""
    gate_iou: float = 0.05
    """Minimum IoU between a box and a track's predicted box."""
    steady_iou: float = 0.3
    """Minimum IoU for a track whose recent predictions were accurate."""
    slack: float = 3.0
    """Below `steady_iou`, the maximum ratio of 1 - IoU to its moving average for the track."""
    velocity_s: float = 0.6
    """Averaging time of a track's velocity; 0 predicts no motion."""
    average_window: bool = True
    """Match on the window's mean score instead of its sum, which would outweigh the IoU."""
    label_weight: float = 0.5
    """Weight of the labelling score relative to the IoU."""
    miss_cost: float = 3.0
    """Cost of assigning no box to a track. Higher accepts worse matches."""
    precedence: float = 1.0
    """Exponent of the priority of high-scoring, recently matched tracks in a conflict."""
    m_best: int = 10
    """Number of assignments over which the marginals are computed."""
    temperature: float = 0.02
    """Divisor of the costs in the marginals. Lower gives the best assignment more weight."""

    start_score: float = 0.1
    """Action score above which an unmatched box starts a track."""
    start_iou: float | None = DUPLICATE_IOU
    """IoU with a tracked box of equal score above which a box starts no track."""
    patience_s: float = 1.5
    """Track timeout: a track ends after this time without a match."""
    shortest_s: float = 0.3
    """Minimum tube duration; shorter tubes are dropped."""
    evidence_s: float = 1.0
    """A tube shorter than both this and its track has its score reduced in proportion.

    Without a no-action score, the shot so far replaces the track.
    """
    longest_s: float = 3600.0
    """Longer tubes are split, which bounds memory use on an unbounded stream."""
    smoothing_s: float = 0.12
    """Radius of the moving average applied to the boxes of a finished tube."""
    fixed_fps: float | None = None
    """Frame rate that converts seconds to frames, overriding the video's."""

    def __post_init__(self) -> None:
        if self.labels not in ("one", "several"):
            raise ValueError(f"labels must be 'one' or 'several', not {self.labels!r}.")
        for field in fields(self)[1:]:
            name, value = field.name, getattr(self, field.name)
            minimum, maximum = _VALID_RANGES.get(name, (0, 1e6))
            if field.type is bool:
                if not isinstance(value, bool):
                    raise ValueError(f"{name} must be true or false, not {value!r}.")
            elif value is None and field.type == float | None:
                continue
            elif not (isinstance(value, Real) and minimum <= float(value) <= maximum):
                raise ValueError(
                    f"{name} must be a number from {minimum} to {maximum:g}, not {value!r}."
                )
            elif field.type is int and value != math.floor(value):
                raise ValueError(f"{name} must be an integer, not {value!r}.")


_VALID_RANGES: dict[str, tuple[float, float]] = {
    "label_threshold": (0, 1),
    "gate_iou": (0, 1),
    "steady_iou": (0, 1),
    "start_score": (0, 1),
    "start_iou": (0, 1),
    "precedence": (0, 2),
    "m_best": (1, 1000),
    "temperature": (0.001, 1000),
    "fixed_fps": (0.001, 1e6),
}

PRESETS = {
    "default": Options(),
    # window_s and label_threshold are from the authors' code; the paper does not state them.
    "paper": Options(
        labels="one",
        label_threshold=0.25,
        no_action_weight=1.0,
        doubt_weight=1.0,
        doubt_scale=1.0,
        window_s=7 / 25,
        potts=1.0,
        backdate=False,
        gate_px=10.0,
        gate_iou=0.0,
        steady_iou=0.0,
        velocity_s=0.0,
        average_window=False,
        label_weight=1.0,
        miss_cost=10.0,
        precedence=0.0,
        m_best=100,
        temperature=1.0,
        start_score=0.9,
        start_iou=None,
        patience_s=5 / 25,
        shortest_s=0.0,
        evidence_s=0.0,
        smoothing_s=0.0,
        fixed_fps=25.0,
    ),
}
