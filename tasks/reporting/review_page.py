"""A static page that plays results as clips, and records which are accepted."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, compute_frame_times, escape_invalid_utf8
from tubeflow.storage.video import DEFAULT_FPS
from tubeflow.tasks.reporting import overlays
from tubeflow.tasks.reporting.review_results import ReviewResult
from tubeflow.tasks.reporting.templating import render_template
from tubeflow.tasks.reporting.video_rendering import (
    Clip,
    FrameRenderer,
    render_clips,
    validate_renderable,
)

logger = logging.getLogger(__name__)

PAGE_FILE_NAME = "review.html"
#: The time that a clip shows before and after its result, into which the range can be extended.
MARGIN_S = 1.0
MAX_CLIP_SIDE = 640
_CLIPS_DIRECTORY_NAME = "review-clips"
_CLIP_NAME_PATTERN = re.compile(r"[0-9a-f]{24}\.mp4")


def write_review_page(
    store: Store,
    results: Sequence[ReviewResult],
    output_directory: Path | None = None,
    uncertain: bool = False,
) -> Path:
    """Write the page and its clips, in place of an earlier review in the same directory.

    Clips of that review are reused. A video that cannot be read is logged, and has no clips.

    Args:
        store: The store of the results.
        results: From `select_tube_results` or `select_search_results`.
        output_directory: By default STORE/review.
        uncertain: List the scores nearest to 0.5 first, instead of the highest.

    Returns:
        The path of the page.

    Raises:
        ConfigurationError: `output_directory` is a file.
    """
    directory = (output_directory or store.local_directory / "review").expanduser().resolve()
    if directory.is_file():
        raise ConfigurationError(f"--out {directory} is a file. Give a directory.")
    labels = tuple(sorted({result.label for result in results}))
    results_by_video = defaultdict(list)
    for result in results:
        results_by_video[result.record.video].append(result)
    logger.info("Writing %s clips of %s videos.", f"{len(results):,}", f"{len(results_by_video):,}")
    rows = []
    for video_results in results_by_video.values():
        record = replace(video_results[0].record, labels=labels)
        clips = [_plan_clip(result, labels, directory) for result in video_results]
        rows += _describe_results(store, video_results, clips, _write_clips(store, record, clips))
    colours = ["#" + bytes(overlays.get_label_colour(index)).hex() for index in range(len(labels))]
    page = render_template("review.html", {
        "title": f"Review: {labels[0]}" if len(labels) == 1 else "Review",
        "created_at": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "review": {
            "results": rows, "labels": labels, "colours": colours,
            "order": "uncertain" if uncertain else "score",
        },
    })  # fmt: skip
    write_text_atomically(directory / PAGE_FILE_NAME, escape_invalid_utf8(page))
    used_paths = {directory / row["clip"] for row in rows}
    for path in (directory / _CLIPS_DIRECTORY_NAME).glob("*.mp4"):
        if _CLIP_NAME_PATTERN.fullmatch(path.name) and path not in used_paths:
            path.unlink()
    return directory / PAGE_FILE_NAME


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def _plan_clip(result: ReviewResult, labels: Sequence[str], directory: Path) -> Clip:
    record, tube = result.record, replace(result.tube, label=labels.index(result.label))
    margin = round(MARGIN_S * (record.fps or DEFAULT_FPS))
    stop_frame = min(tube.stop_frame + margin, max(record.frames, tube.stop_frame))
    frames = range(max(tube.start_frame - margin, 0), stop_frame)
    name = _hash_values(
        record.fingerprint, record.numbering, result.label, result.tube, tube.boxes.tobytes()
    )
    return Clip(directory / _CLIPS_DIRECTORY_NAME / f"{name}.mp4", tube, frames)


def _write_clips(store: Store, record: VideoRecord, clips: Sequence[Clip]) -> str:
    """Write the clips that do not exist. Return the error that prevented it, or an empty string."""
    try:
        if missing_clips := {clip.path: clip for clip in clips if not clip.path.exists()}:
            validate_renderable(record)
            renderer = FrameRenderer(record, {}, MAX_CLIP_SIDE)
            for _ in render_clips(store, renderer, [*missing_clips.values()]):
                pass
    except VideoError as error:
        logger.warning("No clips of %s: %s", record.video, error)
        return str(error)
    return ""


def _describe_results(
    store: Store, results: Sequence[ReviewResult], clips: Sequence[Clip], error: str
) -> list[dict[str, Any]]:
    """Return the page's row for each result of one video."""
    record = results[0].record
    frames = np.array([
        (x.tube.start_frame, x.tube.stop_frame, x.frames.start, x.frames.stop, record.frames)
        for x in clips
    ])  # fmt: skip
    times_s = compute_frame_times(frames, store.read_detections(record), record.fps).round(3)
    names = "start_s", "stop_s", "clip_start_s", "clip_stop_s", "duration_s"
    return [
        {
            # A decision outlives the page, and applies wherever the same result is shown again.
            "key": _hash_values(
                record.video, record.fingerprint, record.tracks_key, result.label,
                int(clip.tube.actor_id), bounds[:2],
            ),
            "video": record.video, "actor_id": int(clip.tube.actor_id), "label": result.label,
            "score": round(float(clip.tube.score), 4), **dict(zip(names, times, strict=True)),
            "clip": f"{_CLIPS_DIRECTORY_NAME}/{clip.path.name}",
            "error": "" if clip.path.exists() else error or "The video ends before this result.",
        }
        for result, clip, bounds, times in zip(
            results, clips, frames.tolist(), times_s.tolist(), strict=True
        )
    ]  # fmt: skip
