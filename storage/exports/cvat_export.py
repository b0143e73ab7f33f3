"""Exports tubes as CVAT XML, for correction in CVAT."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ojla import Tube
from tubeflow.errors import VideoError
from tubeflow.storage.exports.cvat_writer import write_cvat
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.exports.exported_tubes import read_decoded_tubes
from tubeflow.storage.formats.annotations import VideoAnnotation, transform_boxes
from tubeflow.storage.store import Store
from tubeflow.storage.store.paths import build_video_output_path
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import probe_video

logger = logging.getLogger(__name__)


def export_cvat(store: Store, options: ExportOptions) -> list[Path]:
    """Write `VIDEO.xml` per video in a directory, or one file: a task, or a project of several."""
    annotations = (_build_annotation(*video) for video in read_decoded_tubes(store, options))
    if not options.is_directory:
        write_cvat(options.output_path, list(annotations))
        return [options.output_path]
    paths = [
        build_video_output_path(options.output_path, record.video, ".xml")
        for record in options.records
    ]
    options.validate_overwrite(paths)
    for path, annotation in zip(paths, annotations, strict=True):
        write_cvat(path, [annotation])
    return paths


def _build_annotation(record: VideoRecord, tubes: list[Tube]) -> VideoAnnotation:
    """Convert the boxes to the frames that CVAT shows: rotated, but not stretched or mirrored."""
    size, info = (record.width, record.height), None
    with suppress(VideoError, OSError):
        info = probe_video(record.path)
    if info and (info.width, info.height) == size:
        display_size, size = size, info.unscaled_size or size
        tubes = [
            replace(tube, boxes=transform_boxes(tube.boxes, display_size, size, info))
            for tube in tubes
        ]
    else:
        logger.warning(
            "%s is missing or has changed. Its export assumes square pixels and no mirroring.",
            record.path,
        )
    return VideoAnnotation((record.video,), record.labels, tubes, size, record.frames)
