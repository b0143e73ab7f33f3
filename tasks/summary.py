"""The result of a run."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

from tubeflow.errors import TubeflowError
from tubeflow.storage.filesystem import Location

MAX_LISTED_FAILURES = 10


@dataclass
class Summary:
    """Video counts and outputs. `failures` and `known_failures` map videos to error messages."""

    store: Location
    computed: int = 0
    #: The videos that were scored from their stored tracks and embeddings.
    rescored: int = 0
    linked: int = 0
    unchanged: int = 0
    pruned: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    known_failures: dict[str, str] = field(default_factory=dict)
    #: The limits that the run's videos reached, by video name.
    warnings: dict[str, str] = field(default_factory=dict)
    #: The run's videos that keep the rows of an earlier version.
    outdated: int = 0
    #: The number of frames in the computed videos.
    frames: int = 0
    wall_s: float = 0.0
    #: The time in each stage, summed over the workers.
    stage_seconds: Counter[str] = field(default_factory=Counter)
    #: Whether the run modified the store's tables.
    changed: bool = False
    report: Path | None = None
    metrics: dict[str, Any] | None = None

    def __str__(self) -> str:
        optional_counts = {
            "scored again": self.rescored,
            "linked again": self.linked,
            "up to date": self.unchanged,
            "pruned": self.pruned,
            "failed": len(self.failures),
            "known to be unreadable": len(self.known_failures),
        }
        counts = [f"{count:,} {outcome}" for outcome, count in optional_counts.items() if count]
        lines = [f"Videos: {', '.join([f'{self.computed:,} computed', *counts])}."]
        if self.frames:
            lines.append(
                f"{self.frames:,} frames in {self.wall_s:,.0f} s: "
                f"{self.frames / self.wall_s:,.1f} frames per second."
            )
        if self.outdated:
            lines.append(
                f"Rows of an earlier version were kept for {format_count(self.outdated, 'video')}. "
                "--replace recomputes them."
            )
        lines += format_warnings(self.warnings)
        for video, message in islice(self.failures.items(), MAX_LISTED_FAILURES):
            lines.append(f"Failed: {video}: {message}")
        return "\n".join(lines)

    def raise_for_failures(self) -> Self:
        """Return this summary if no video failed.

        Raises:
            VideosFailed: `failures` is not empty. `known_failures` is ignored.
        """
        if self.failures:
            raise VideosFailed(self)
        return self


class VideosFailed(TubeflowError):
    """Some videos failed. The others are finished and stored; `summary` has the counts."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        failure_count = len(self.summary.failures)
        return f"{format_count(failure_count, 'video')} failed; any others are finished."


def format_warnings(warnings: dict[str, str]) -> list[str]:
    """Return a line for each of the first warnings, by video name, and one that counts the rest."""
    lines = [
        f"Warning: {video}: {message}"
        for video, message in islice(warnings.items(), MAX_LISTED_FAILURES)
    ]
    if omitted_count := len(warnings) - len(lines):
        lines.append(f"Warning: {omitted_count:,} more, in the column `warning` of `videos`.")
    return lines


def format_count(count: int, noun: str) -> str:
    """Format a count with a regular noun, such as `1 video` or `1,200 videos`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
