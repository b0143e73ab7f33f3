"""Reads stored tubes for tools that open the video and count its decoded frames."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.store import Store
from tubeflow.storage.store.queries import batch_records, filter_tubes
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import read_frames


def read_decoded_tubes(
    store: Store, options: ExportOptions
) -> Iterator[tuple[VideoRecord, list[Tube]]]:
    """Yield each selected video's record and tubes, with frames numbered in decoding order.

    Raises:
        ConfigurationError: A video's rows were imported, so it has no file.
    """
    options.validate_video_files()
    for records in batch_records(options.records):
        tubes_by_video = store.read_tubes(records)
        for record in records:
            tubes = filter_tubes(
                tubes_by_video[record.video], record, options.labels, options.min_score
            )
            if record.numbering == "timestamps":
                frames = read_frames(record.path)
                numbers = np.array([round(frame.start_s * record.fps) for frame in frames])
                record = replace(record, frames=len(numbers), numbering="decoded")
                tubes = [result for tube in tubes if (result := _renumber_frames(tube, numbers))]
            yield record, tubes


def _renumber_frames(tube: Tube, frame_numbers: NDArray) -> Tube | None:
    """Convert a tube to decoding order, given the stored number of each decoded frame."""
    start, stop = np.searchsorted(frame_numbers, [tube.start_frame, tube.stop_frame]).tolist()
    indices = frame_numbers[start:stop] - tube.start_frame
    if not len(indices):
        return None
    return replace(tube, start_frame=start, boxes=tube.boxes[indices], scores=tube.scores[indices])
