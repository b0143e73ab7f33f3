"""report.html: a self-contained page for a detection run or an evaluation."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

import ojla
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, escape_invalid_utf8
from tubeflow.tasks.reporting.charts import (
    TimelineBar,
    build_confusion_matrix,
    build_thumbnail,
    build_timeline,
    format_curve_points,
)
from tubeflow.tasks.reporting.overlays import select_top_tubes
from tubeflow.tasks.reporting.templating import TEMPLATE_DIRECTORY, render_template

HEADLINE_THRESHOLDS = ("0.2", "0.5", "0.75", "0.5:0.95")
MAX_THUMBNAILS = 8
MAX_LISTED_VIDEOS = 2000
#: The limit on the bars of all timelines together. Correct and ground-truth tubes may exceed it.
MAX_TOTAL_BARS = 24_000
MAX_BARS_PER_VIDEO = 300


@dataclass(frozen=True)
class EvaluationResult:
    """An evaluation with its inputs."""

    dataset: Dataset
    examples: Sequence[Example]
    predictions: Mapping[str, Sequence[ojla.Tube]]
    evaluation: ojla.Evaluation
    split: int
    model: str
    #: The number of test videos that were not evaluated.
    missing_count: int = 0
    #: The metrics of the "trained" and the "text_scored" classes, if any class is text-scored.
    label_group_metrics: Mapping[str, Any] = field(default_factory=dict)
    #: Set if `examples` are this fold of the training videos.
    validation_fold: int | None = None


def write_report(
    output_directory: Path,
    store: Store | None,
    records: Sequence[VideoRecord],
    *,
    title: str,
    settings: Mapping[str, Any],
    stage_seconds: Mapping[str, float],
    evaluation_result: EvaluationResult | None = None,
) -> Path:
    """Write report.html.

    Args:
        output_directory: An existing directory.
        store: The store of `records`. May be None only with an `evaluation_result`.
        records: The videos of the run, including those that failed.
        title: The page's heading.
        settings: Nested setting values, listed with dotted keys.
        stage_seconds: The time in each stage, summed over the workers.
        evaluation_result: Selects the evaluation page instead of the detection page.

    Returns:
        The path of the file.
    """
    done_records = [record for record in records if record.status == "done"]
    model_names = ", ".join(sorted({record.model for record in done_records}))
    context: dict[str, Any] = {
        "title": title,
        "created_at": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "model": evaluation_result.model if evaluation_result else model_names,
        "failed_records": [record for record in records if record.status == "failed"],
        "stage_seconds": {stage: time_s for stage, time_s in stage_seconds.items() if time_s > 0},
        "settings": dict(_flatten_settings(settings)),
        "max_listed_videos": MAX_LISTED_VIDEOS,
        "result": evaluation_result,
    }
    if evaluation_result:
        context |= _build_metrics_context(evaluation_result)
        context |= _build_examples_context(evaluation_result, store, {r.video: r for r in records})
    elif store:
        context |= _build_detection_context(store, done_records)
    html = render_template("evaluate.html" if evaluation_result else "detect.html", context)
    path = output_directory / "report.html"
    write_text_atomically(path, escape_invalid_utf8(html))
    return path


def _build_detection_context(store: Store, done_records: Sequence[VideoRecord]) -> dict[str, Any]:
    """Summarise the tubes of unlabelled videos. Boxes are read only for the thumbnails."""
    records = {record.video: record for record in done_records}
    tubes = store.read_table("tubes", done_records).to_pandas()
    tubes = tubes.sort_values(["score", "video"], ascending=[False, True], kind="stable")
    video_names = list(dict.fromkeys([*tubes.video.unique(), *records]))[:MAX_LISTED_VIDEOS]
    bars: dict[str, list[TimelineBar]] = {video_name: [] for video_name in video_names}
    top_rows = _select_top_rows(tubes[tubes.video.isin(video_names)], _get_bar_limit(video_names))
    for row in top_rows.itertuples():
        label = records[row.video].labels.index(row.label)
        bar = TimelineBar(row.start_frame, row.stop_frame, label, row.label, row.score)
        bars[row.video].append(bar)

    # The top tube of every label precedes the second tube of any label.
    candidates = tubes.drop_duplicates(["video", "actor_id"])
    candidates = candidates.assign(rank=candidates.groupby("label").cumcount())
    thumbnail_rows = candidates.sort_values("rank", kind="stable").head(MAX_THUMBNAILS)
    stored_tubes = store.read_tubes(records[name] for name in thumbnail_rows.video.unique())
    thumbnails = []
    for row in thumbnail_rows.itertuples():
        record, tube = records[row.video], stored_tubes[row.video][row.tube_id]
        thumbnails.append(build_thumbnail(record.source, tube, record.labels, store, record))
    return {
        "video_count": len(done_records),
        "duration_s": sum(record.frames / record.fps for record in done_records if record.fps),
        "tube_count": len(tubes),
        "label_rows": tubes.groupby("label", sort=False)
        .agg(
            tube_count=("video", "size"),
            video_count=("video", "nunique"),
            max_score=("score", "max"),
        )
        .itertuples(),
        "thumbnails": thumbnails,
        "timelines": [build_timeline(name, records[name], [], bars[name]) for name in video_names],
    }


def _select_top_rows(tubes: pd.DataFrame, max_count: int) -> pd.DataFrame:
    """Apply the threshold of `select_top_tubes` to each video of a table sorted by score."""
    max_scores = tubes.groupby("video").score.transform("max")
    return tubes[tubes.score >= max_scores / 2].groupby("video").head(max_count)


def _build_metrics_context(result: EvaluationResult) -> dict[str, Any]:
    published = json.loads((TEMPLATE_DIRECTORY / "published.json").read_text())
    split_name = f"{result.dataset.name}/{result.split}"
    is_comparable = not (result.missing_count or result.validation_fold)
    tube_counts = Counter(tube.label for example in result.examples for tube in example.tubes)
    return {
        "metrics": result.evaluation,
        "thresholds": HEADLINE_THRESHOLDS,
        "published": published.get(split_name, []) if is_comparable else [],
        "classes": [
            {"label": label, "name": result.dataset.labels[label], "tube_count": tube_counts[label],
             "points": format_curve_points(curve["recall"], curve["precision"])}
            for label, curve in result.evaluation.curves.items()
        ],
    }  # fmt: skip


def _build_examples_context(
    result: EvaluationResult, store: Store | None, records: Mapping[str, VideoRecord]
) -> dict[str, Any]:
    """Compare individual videos and tubes with their ground truth."""
    labels, protocol = result.dataset.labels, result.evaluation.protocol
    sources = {example.source.video: example.source for example in result.examples}
    ground_truth = {example.source.video: example.tubes for example in result.examples}
    causes = ojla.causes(ground_truth, result.predictions, protocol=protocol)
    tube_causes = {
        video: list(zip(result.predictions.get(video, ()), causes[video], strict=True))
        for video in sources
    }
    available_videos = {video for video, source in sources.items() if source.path.exists()}
    correct_counts = {video: causes[video].count("correct") for video in sources}

    def build_thumbnails(selected_causes: set[str]) -> Iterator[dict[str, Any]]:
        """Select by descending score, one tube per video, round-robin over the labels."""
        rows = [
            (tube, cause, video)
            for video in sources
            for tube, cause in tube_causes[video]
            if cause in selected_causes
        ]
        rows.sort(key=lambda row: -row[0].score)
        rows = [row for row in rows if row[2] in available_videos] or rows
        table = pd.DataFrame(rows, columns=["tube", "cause", "video"]).drop_duplicates("video")
        ranks = table.groupby([tube.label for tube in table.tube]).cumcount() if rows else []
        table = table.assign(rank=ranks).sort_values("rank", kind="stable").head(MAX_THUMBNAILS)
        for tube, cause, video, _ in table.itertuples(index=False):
            yield build_thumbnail(
                sources[video], tube, labels, store, records.get(video), ground_truth[video], cause
            )

    video_names = sorted(sources, key=lambda v: (correct_counts[v] - len(ground_truth[v]), v))
    video_names = video_names[:MAX_LISTED_VIDEOS]
    timelines, bar_limit = [], _get_bar_limit(video_names)
    for video in video_names:
        top_ids = set(map(id, select_top_tubes(result.predictions.get(video, ()))[:bar_limit]))
        bars = [
            TimelineBar.from_tube(tube, labels, cause)
            for tube, cause in tube_causes[video]
            if cause == "correct" or (id(tube) in top_ids and cause != "suppressed")
        ]
        true_bars = [TimelineBar.from_tube(tube, labels) for tube in ground_truth[video]]
        caption = f"{correct_counts[video]} of {len(true_bars)} detected"
        timelines.append(build_timeline(video, records.get(video), true_bars, bars, caption))
    return {
        "video_count": len(sources),
        "confusion": build_confusion_matrix(ground_truth, result.predictions, labels, protocol),
        "true_positives": list(build_thumbnails({"correct"})),
        "false_positives": list(build_thumbnails({"localisation", "class", "time", "other"})),
        "timelines": timelines,
    }


def _get_bar_limit(video_names: Sequence[str]) -> int:
    return min(MAX_TOTAL_BARS // max(len(video_names), 1), MAX_BARS_PER_VIDEO)


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
