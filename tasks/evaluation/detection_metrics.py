"""Evaluates tubes by video-AP and frame-AP, and writes metrics.json and the report."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import ojla
from tubeflow.errors import ConfigurationError
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.config.labels import Labels
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.evaluation.benchmark import Benchmark, format_report_suffix
from tubeflow.tasks.evaluation.imported_predictions import import_tubes, link_imported_detections
from tubeflow.tasks.evaluation.key_frame_metrics import (
    evaluate_key_frames,
    read_key_frame_detections,
    sample_stored_detections,
    validate_video_durations,
)
from tubeflow.tasks.reporting.html_report import EvaluationResult, write_report
from tubeflow.tasks.summary import Summary, format_count

logger = logging.getLogger(__name__)

_TABLE_THRESHOLDS = ("0.2", "0.5", "0.75", "0.5:0.95")


def evaluate_stored_tubes(
    benchmark: Benchmark, store: Store, run_config: RunConfig, summary: Summary
) -> None:
    """Evaluate the store's tubes, and set `summary.metrics` and `summary.report`.

    The ground-truth tubes of a failed video count as missed.
    """
    records = [store.records[example.source.video] for example in benchmark.examples]
    labels = run_config.labels
    model_name = run_config.card.name + ("" if labels.trained_labels else "-text")
    if benchmark.dataset.key_frame_files:
        detections = sample_stored_detections(benchmark, store, records)
        evaluate_key_frames(benchmark, detections, model_name, store, summary)
        return
    finished_records = [record for record in records if record.status == "done"]
    predictions = benchmark.select_scored_tubes({}, ())
    # Rows that an earlier version of the model scored can have other labels.
    for record_labels in {record.labels for record in finished_records}:
        tubes = store.read_tubes(r for r in finished_records if r.labels == record_labels)
        selected_tubes = benchmark.select_scored_tubes(tubes, record_labels)
        predictions |= {video: selected_tubes[video] for video in tubes}
    _evaluate_tubes(
        benchmark, predictions, model_name, run_config.settings, store, summary, records, labels
    )


def evaluate_imported_results(
    benchmark: Benchmark, store_directory: Location, tubes_path: Path | None,
    detections_path: Path | None, setting_overrides: list[str],
) -> Summary:  # fmt: skip
    """Evaluate another tool's tubes, or link its detections and evaluate the result.

    Exactly one of the two paths must be set. The report is written under `store_directory`.

    Raises:
        DatasetError: The file is malformed, or its video names do not match the data set's.
    """
    settings, path = Settings.parse_overrides(setting_overrides), tubes_path or detections_path
    assert path
    model_name = Path(path).resolve().name
    if benchmark.dataset.key_frame_files:
        if tubes_path:
            raise ConfigurationError(
                f"{benchmark.dataset.name} has no tubes. Use --detections, with AVA's CSV format."
            )
        detections = read_key_frame_detections(benchmark, Path(path))
        store = _open_report_store(store_directory)
        evaluate_key_frames(
            benchmark, detections, model_name, store, summary := Summary(store.root)
        )
        store.upload_reports()
        return summary
    benchmark.read_ground_truth()  # Invalid annotations are reported before the slower import.
    if tubes_path:
        predictions = import_tubes(benchmark, path)
    else:
        predictions = link_imported_detections(benchmark, path, settings.link)
    store = _open_report_store(store_directory)
    summary = Summary(store.root)
    _evaluate_tubes(
        benchmark, predictions, model_name, None if tubes_path else settings, store, summary, []
    )
    store.upload_reports()
    return summary


def validate_ground_truth(benchmark: Benchmark) -> None:
    """Raise DatasetError, before any inference, if the annotations do not fit the videos."""
    if benchmark.dataset.key_frame_files:
        validate_video_durations(benchmark)
    else:
        benchmark.read_ground_truth()


def format_map_table(metrics: Mapping[str, Any]) -> str:
    """Format the contents of metrics.json as a title line and a fixed-width table of mAP."""

    def format_row(name: str, map_by_threshold: Mapping[str, float]) -> str:
        return f"{name:<10}" + "".join(
            f"{map_by_threshold[key]:10.2f}" for key in _TABLE_THRESHOLDS
        )

    subset = f" (a subset: {metrics['missing_videos']:,} missing)" if metrics["subset"] else ""
    fold = f" validation fold {number}," if (number := metrics.get("validation_fold")) else ""
    lines = [
        f"{metrics['model']} on {metrics['dataset']} split {metrics['split']},{fold} "
        f"{format_count(metrics['videos'], 'video')}{subset}, protocol {metrics['protocol']}",
        f"{'IoU':<10}" + "".join(f"{threshold:>10}" for threshold in _TABLE_THRESHOLDS),
        format_row("video-mAP", metrics["video_map"]),
        format_row("frame-mAP", metrics["frame_map"]),
        f"{'accuracy':<10}{metrics['accuracy']:10.2f}",
    ]
    for name, group in (("trained", "trained"), ("from text", "text_scored")):
        if classes := metrics.get(group, {}).get("classes"):
            row = format_row(name, metrics[group]["video_map"])
            lines.append(f"{row}  (video-mAP of {len(classes)} of the classes)")
    return "\n".join(lines)


def build_ap_rows(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return table rows of video-AP in percent: the mean, then one row per class."""
    video_map, video_ap = metrics["video_map"], metrics["video_ap"]
    return [{"class": "mean"} | {key: round(video_map[key], 2) for key in _TABLE_THRESHOLDS}] + [
        {"class": label} | {key: round(video_ap[key][label], 2) for key in _TABLE_THRESHOLDS}
        for label in video_ap["0.5"]
    ]


def _open_report_store(store_directory: Location) -> Store:
    if not Store.open_existing(store_directory):
        with Store.open_for_writing(store_directory):  # Creates an empty store.
            pass
    return Store(store_directory)


def _evaluate_tubes(
    benchmark: Benchmark,
    predictions: Mapping[str, Sequence[ojla.Tube]],
    model_name: str,
    settings: Settings | None,
    store: Store,
    summary: Summary,
    records: list[VideoRecord],
    model_labels: Labels | None = None,
) -> None:
    """Compute, write and log the metrics. `records` is empty for imported results."""
    dataset, protocol = benchmark.dataset, benchmark.protocol
    ground_truth = benchmark.read_ground_truth()
    evaluation = ojla.evaluate(ground_truth, predictions, protocol=protocol)
    metrics = asdict(evaluation)
    del metrics["curves"]
    for key in ("video_ap", "frame_ap"):
        metrics[key] = {
            threshold: {dataset.labels[label]: ap for label, ap in ap_by_label.items()}
            for threshold, ap_by_label in metrics[key].items()
        }
    setting_groups = {"flow", "people", "link"} if records else {"link"}
    setting_values = settings.model_dump(mode="json", include=setting_groups) if settings else {}
    group_metrics = {}
    if model_labels and model_labels.text_labels:
        group_metrics = {
            "trained": _compute_group_map(metrics, model_labels.trained_labels),
            "text_scored": _compute_group_map(metrics, model_labels.text_labels),
        }
    summary.metrics = {
        **benchmark.build_metadata(
            model_name, sum(record.status == "failed" for record in records)
        ),
        "label_variant": settings.link.labels if settings else None,
        **metrics,
        **group_metrics,
        "settings": setting_values,
        "model_digests": sorted({record.model_digest for record in records} - {""}),
        "outdated_videos": summary.outdated,
    }
    report_name = f"{dataset.name}-split{benchmark.split}-{model_name}-{protocol}"
    directory = store.create_report_directory(report_name + format_report_suffix(summary.metrics))
    write_text_atomically(directory / "metrics.json", json.dumps(summary.metrics, indent=1))
    examples = [
        replace(example, read_tubes=ground_truth[example.source.video].copy)
        for example in benchmark.examples
    ]
    result = EvaluationResult(
        dataset, examples, predictions, evaluation, benchmark.split, model_name,
        benchmark.missing_count, group_metrics, benchmark.validation_fold,
    )  # fmt: skip
    summary.report = write_report(
        directory, store if records else None, records, title=f"{model_name} on {dataset.name}",
        settings=setting_values, stage_seconds=summary.stage_seconds, evaluation_result=result,
    )  # fmt: skip
    logger.info("%s\nReport: %s", format_map_table(summary.metrics), summary.report)


def _compute_group_map(metrics: Mapping[str, Any], labels: Sequence[str]) -> dict[str, Any]:
    """Return video-mAP and frame-mAP over those of `labels` that have ground truth."""
    classes = [label for label in metrics["video_ap"]["0.5"] if label in labels]
    return {"classes": classes} | {
        f"{level}_map": {
            threshold: fmean(ap_by_label[label] for label in classes)
            for threshold, ap_by_label in metrics[f"{level}_ap"].items()
        }
        for level in ("video", "frame")
        if classes
    }
