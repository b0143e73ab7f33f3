"""Detection in a single video, in the current process, without Prefect or a store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import parse_location, resolve_location
from tubeflow.storage.person_box_import import read_person_boxes
from tubeflow.storage.store.schemas import (
    DATA_TABLES,
    VideoRecord,
    encode_results,
    escape_invalid_utf8,
)
from tubeflow.storage.video import Source, probe_video
from tubeflow.tasks.config.box_sources import BoxSource, resolve_box_file
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.stages.context import StageContext, VideoJob, WorkerContext
from tubeflow.tasks.stages.detection import detect_tubes


@dataclass(frozen=True)
class VideoTubes:
    """The rows that a store would hold for one video. `labels` names the entries of `scores`."""

    tubes: pd.DataFrame
    boxes: pd.DataFrame
    detections: pd.DataFrame
    tracks: pd.DataFrame
    embeddings: pd.DataFrame
    labels: tuple[str, ...]
    #: A limit that the video reached, such as the maximum number of people.
    warning: str | None = None

    def __repr__(self) -> str:
        return repr(self.tubes)


def detect_video(
    path: str | Path,
    model: str | Path | None = None,
    settings: Sequence[str] = (),
    labels: Sequence[str] | None = None,
    person_boxes: str | Path | None = None,
) -> VideoTubes:
    """Detect the action tubes of one video, on the GPU if there is one.

    The model stays loaded for the next call.

    Args:
        path: A video file, or a directory of frames.
        model: A shipped model's name or a model directory. By default everyday.
        settings: KEY=VALUE overrides, as for `--set`.
        labels: Free-text action labels, which replace the model's labels.
        person_boxes: A file of person detections or tracks, which replaces the model's detector.

    Returns:
        The video's rows, with the columns of the store's tables.

    Raises:
        VideoError: The file cannot be decoded.
        ConfigurationError: A setting or label is invalid.
        DatasetError: `person_boxes` is missing or malformed, or lacks the video.
        ModelError: The model cannot be loaded.
    """
    location = parse_location(path)
    location = location.expanduser() if isinstance(location, Path) else location
    setting_overrides = [settings] if isinstance(settings, str) else list(settings)
    requested_labels = RequestedLabels.parse_labels(labels)
    run_config = RunConfig.load_for_model(model, setting_overrides, requested_labels)
    record = VideoRecord(escape_invalid_utf8(location.name))
    box_source = BoxSource()
    if box_file := resolve_box_file(person_boxes):
        name = str(resolve_location(location)).lstrip("/")  # Names match by path suffix.
        if (boxes := read_person_boxes(box_file, [name]).get(name)) is None:
            raise DatasetError(f"person_boxes: {box_file} has no boxes for {location}.")
        box_source = BoxSource(boxes=boxes)
    job = VideoJob(
        Source(location.name, location), record, probe_video(location), box_source=box_source
    )

    import torch

    worker = WorkerContext(torch.get_num_threads(), has_gpu=True)
    result = detect_tubes(StageContext(run_config), job, worker).result
    tables = {name: encode_results(name, [result]).to_pandas() for name in DATA_TABLES}
    return VideoTubes(**tables, labels=run_config.labels.all_labels, warning=result.record.warning)
