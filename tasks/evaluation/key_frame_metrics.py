"""Evaluates boxes by AVA's frame-mAP at key frames, and writes metrics.json."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from ojla.matching import BoxTable, Protocol
from ojla.metrics import compute_box_ap
from tubeflow.errors import DatasetError, VideoError
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.storage.datasets.splits import KeyFrameFiles
from tubeflow.storage.exports.ava_export import get_time_offset_s, sample_key_frames
from tubeflow.storage.formats.ava import KEY_FRAME_COLUMNS, read_boxes, read_key_frames
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import CORNERS, VideoRecord
from tubeflow.storage.video import probe_video
from tubeflow.tasks.evaluation.benchmark import Benchmark, format_report_suffix
from tubeflow.tasks.summary import Summary, format_count

logger = logging.getLogger(__name__)

#: The rules of PASCAL VOC, which AVA's evaluator applies to each key frame.
_PROTOCOL = Protocol(0, 0, 1, strict=False, second_choice=False, envelope=True, tube_nms=None)
_IOU_THRESHOLD = 0.5
#: The first and the last annotated second of every film.
_FIRST_KEY_FRAME_S, _LAST_KEY_FRAME_S = 902, 1798


def read_key_frame_detections(benchmark: Benchmark, path: Path) -> pd.DataFrame:
    """Read detections in AVA's CSV format.

    Raises:
        DatasetError: The file is malformed, or shares no video or no class with the data set.
    """
    detections = read_boxes(path.expanduser(), has_scores=True)
    if _select_scored_rows(benchmark, detections).empty:
        raise DatasetError(
            f"{path} has no row with a class of the label map and a video of the validation set, "
            f"such as {benchmark.examples[0].source.video}."
        )
    return detections


def sample_stored_detections(
    benchmark: Benchmark, store: Store, records: Sequence[VideoRecord]
) -> pd.DataFrame:
    """Return the detections of the finished `records` at AVA's key frames.

    Raises:
        DatasetError: Every video failed.
    """
    class_ids = dict(zip(benchmark.dataset.labels, _get_files(benchmark).class_ids, strict=True))
    tables = [
        sample_key_frames(store, record, class_ids) for record in records if record.status == "done"
    ]
    if not tables:
        raise DatasetError(f"Every video failed. {records[0].video}: {records[0].error}")
    table = pd.concat(tables, ignore_index=True)
    return table[table["timestamp"].between(_FIRST_KEY_FRAME_S, _LAST_KEY_FRAME_S)]


def validate_video_durations(benchmark: Benchmark) -> None:
    """Raise DatasetError for a 15-minute clip that would be taken for a whole film."""
    for example in benchmark.examples:
        path = example.source.path
        if get_time_offset_s(path):
            continue
        try:
            info = probe_video(path)
        except VideoError:  # Reported when the video is processed.
            continue
        if 0 < (duration_s := info.frame_count / info.fps) < _FIRST_KEY_FRAME_S + 10:
            raise DatasetError(
                f"{path} lasts {duration_s:.0f} s, and AVA's key frames are from "
                f"{_FIRST_KEY_FRAME_S} s to {_LAST_KEY_FRAME_S} s. Put clips that start at 900 s "
                "in a directory named videos_15min."
            )


def evaluate_key_frames(
    benchmark: Benchmark, detections: pd.DataFrame, model_name: str, store: Store, summary: Summary
) -> None:
    """Compute frame-AP, write metrics.json, and complete `summary`.

    Args:
        benchmark: Its data set must have `key_frame_files`.
        detections: A table of AVA's BOX_COLUMNS.
        model_name: The source of the detections.
        store: Receives the report directory.
        summary: Provides the failures, and receives `metrics` and `report`.

    Raises:
        DatasetError: The ground truth is malformed or empty.
    """
    files = _get_files(benchmark)
    ground_truth = _select_scored_rows(benchmark, read_boxes(files.boxes_path, has_scores=False))
    if ground_truth.empty:
        raise DatasetError(f"{files.boxes_path} has no box with a class of the label map.")
    detections = _select_scored_rows(benchmark, detections)
    all_rows = pd.concat([ground_truth, detections], ignore_index=True)
    # Each class of a key frame has its own key, so that only boxes of one class are compared.
    keys = all_rows.groupby([*KEY_FRAME_COLUMNS, "class_id"], sort=False).ngroup().to_numpy()
    true_boxes, predicted_boxes = (
        BoxTable(
            table_keys, table[list(CORNERS)].to_numpy(np.float64), table["class_id"].to_numpy(),
            table["score"].to_numpy(np.float64),
        )
        for table, table_keys in zip(
            (ground_truth, detections), np.split(keys, [len(ground_truth)]), strict=True
        )
    )  # fmt: skip
    ap_by_id = compute_box_ap(true_boxes, predicted_boxes, _IOU_THRESHOLD, _PROTOCOL)
    labels = dict(zip(files.class_ids, benchmark.dataset.labels, strict=True))
    frame_map = 100 * fmean(ap_by_id.values())
    summary.metrics = metrics = benchmark.build_metadata(model_name, len(summary.failures)) | {
        "protocol": "ava",
        "frame_map": {"0.5": frame_map},
        "frame_ap": {"0.5": {labels[class_id]: 100 * ap for class_id, ap in ap_by_id.items()}},
    }
    directory = store.create_report_directory(f"ava-{model_name}" + format_report_suffix(metrics))
    summary.report = directory / "metrics.json"
    write_text_atomically(summary.report, json.dumps(metrics, indent=1))
    subset = f" (a subset: {benchmark.missing_count:,} missing)" if metrics["subset"] else ""
    logger.info(
        "%s on ava, %s%s\nframe-mAP at IoU 0.5: %.2f, the mean of %d classes\nMetrics: %s",
        model_name, format_count(len(benchmark.examples), "video"), subset, frame_map,
        len(ap_by_id), summary.report,
    )  # fmt: skip


def build_frame_ap_rows(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return table rows of frame-AP in percent: the mean, then one row per class."""
    items = [("mean", metrics["frame_map"]["0.5"]), *metrics["frame_ap"]["0.5"].items()]
    return [{"class": label, "0.5": round(ap, 2)} for label, ap in items]


def _get_files(benchmark: Benchmark) -> KeyFrameFiles:
    assert benchmark.dataset.key_frame_files
    return benchmark.dataset.key_frame_files


def _select_scored_rows(benchmark: Benchmark, table: pd.DataFrame) -> pd.DataFrame:
    """Drop other videos, the classes outside the label map, and the excluded key frames."""
    files, video_names = _get_files(benchmark), [item.source.video for item in benchmark.examples]
    is_scored = table["video"].isin(video_names) & table["class_id"].isin(files.class_ids)
    if files.exclusions_path:
        excluded_keys = pd.MultiIndex.from_frame(read_key_frames(files.exclusions_path))
        is_scored &= ~pd.MultiIndex.from_frame(table[KEY_FRAME_COLUMNS]).isin(excluded_keys)
    return table[is_scored]
