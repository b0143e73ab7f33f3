"""Converts another tool's tubes or detections to predictions for a benchmark."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import ojla
from tubeflow.errors import DatasetError, VideoError
from tubeflow.storage.foreign import read_detections, read_tube_table
from tubeflow.storage.formats.row_validation import format_unknown_label
from tubeflow.storage.formats.video_names import match_videos
from tubeflow.storage.video import DEFAULT_FPS, Source, probe_video
from tubeflow.tasks.evaluation.benchmark import Benchmark
from tubeflow.tasks.inference.linking import link_detections
from tubeflow.tasks.summary import format_count

logger = logging.getLogger(__name__)

_MAX_LISTED_LABELS = 10


def import_tubes(benchmark: Benchmark, path: Path) -> dict[str, list[ojla.Tube]]:
    """Read the tubes that `benchmark` scores, by its video names and with its label indices.

    Raises:
        DatasetError: The file is malformed, or shares no video or no label with the data set.
    """
    labels, tubes_by_video = read_tube_table(
        Path(path).expanduser(), benchmark.dataset.labels, allow_extra_labels=True
    )
    video_names = [example.source.video for example in benchmark.dataset.test]
    return _select_tubes(benchmark, path, match_videos(tubes_by_video, video_names), labels)


def link_imported_detections(
    benchmark: Benchmark, path: Path, options: ojla.Options
) -> dict[str, list[ojla.Tube]]:
    """Read detections and link them at each video's frame rate; otherwise as `import_tubes`."""
    imported = read_detections(path, benchmark.dataset.labels, allow_extra_labels=True)
    imported_names = match_videos(
        {name: name for name in imported.videos},
        [example.source.video for example in benchmark.dataset.test],
        is_unnamed=not imported.has_video_names,
    )
    tubes_by_video, unknown_rate_count = {}, 0
    for example in benchmark.examples:
        if name := imported_names.get(example.source.video):
            fps = _probe_frame_rate(example.source) or imported.frame_rates.get(name)
            unknown_rate_count += not fps
            tubes_by_video[example.source.video] = link_detections(
                imported.videos[name], fps or DEFAULT_FPS, options
            )
    if unknown_rate_count and not options.fixed_fps:
        logger.warning(
            "No frame rate is known for %s without a file, so linking assumes %g. To change it, "
            "add --set link.fixed_fps=N.", format_count(unknown_rate_count, "video"), DEFAULT_FPS,
        )  # fmt: skip
    return _select_tubes(benchmark, path, tubes_by_video, imported.labels)


def _probe_frame_rate(source: Source) -> float | None:
    with suppress(VideoError):
        return probe_video(source.path).fps
    return None


def _select_tubes(
    benchmark: Benchmark,
    path: Path,
    tubes_by_video: Mapping[str, Sequence[ojla.Tube]],
    labels: Sequence[str],
) -> dict[str, list[ojla.Tube]]:
    """Apply `Benchmark.select_scored_tubes`, and report the labels and videos that it lacks."""
    expected_labels = benchmark.dataset.labels
    used_labels = {labels[tube.label] for tubes in tubes_by_video.values() for tube in tubes}
    if extra_labels := sorted(used_labels - set(expected_labels)):
        if len(extra_labels) == len(used_labels):
            raise DatasetError(
                f"{path} has no tube with a label of the data set: "
                f"{format_unknown_label(extra_labels[0], expected_labels)}."
            )
        logger.warning(
            "Not scored, because they have no ground truth: the tubes of %s.",
            _format_labels(extra_labels),
        )
    missing_names = [
        example.source.video
        for example in benchmark.examples
        if example.source.video not in tubes_by_video
    ]
    if missing_names:
        logger.warning(
            "%s has no rows for %s, such as %s. Their ground truth counts as missed.",
            path, format_count(len(missing_names), "test video"), missing_names[0],
        )  # fmt: skip
    return benchmark.select_scored_tubes(tubes_by_video, labels)


def _format_labels(labels: Sequence[str]) -> str:
    text = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS]))
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
