"""Contact sheets: representative frames of a stored video in one image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ojla import Tube
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import read_images
from tubeflow.tasks.reporting import overlays

PANEL_LONG_SIDE = 400


def contact_sheet(store: Store, record: VideoRecord, path: Path, columns: int = 6) -> Path:
    """Write an image of a video's top tubes, with a further row for each cached cue.

    Args:
        store: The store that holds the video's results.
        record: A record whose status is `done`.
        path: The output file. Its suffix selects the image format.
        columns: The maximum number of frames.

    Returns:
        `path`.

    Raises:
        VideoError: The video cannot be decoded.
    """
    tubes = overlays.select_top_tubes(store.read_tubes([record])[record.video])
    frame_indices = _select_frames(tubes, record.frames, columns)
    start_times = overlays.read_start_times(store, record, frame_indices)
    source_size = record.width, record.height
    width, height = size = overlays.scale_size(source_size, PANEL_LONG_SIDE)
    with overlays.open_cached_cues(store, record) as cues:
        sheet = Image.new("RGB", (len(frame_indices) * width, (1 + len(cues)) * height))
        for column, (frame_index, rgb) in enumerate(read_images(record.source, start_times, size)):
            boxes = overlays.build_box_overlays(frame_index, tubes, record.labels)
            image = overlays.draw_boxes(rgb, boxes, source_size)
            caption = overlays.draw_caption(f"{start_times[frame_index]:.2f} s", (235,) * 3, 12)
            image.paste(caption, (0, height - caption.height))
            for row, panel in enumerate([image, *overlays.draw_cues(frame_index, rgb, cues)]):
                sheet.paste(panel, (column * width, row * height))
    with write_file_atomically(path) as temporary_path:
        sheet.save(temporary_path, quality=88)
    return path


def _select_frames(tubes: Sequence[Tube], frame_count: int, max_count: int) -> list[int]:
    """Select the middle frames of the top tubes, then add frames by farthest-point sampling."""
    indices: list[int] = []
    min_distance = frame_count / max_count / 2
    for tube in tubes:
        middle = min((tube.start_frame + tube.stop_frame) // 2, frame_count - 1)
        if len(indices) < max_count and all(abs(middle - i) > min_distance for i in indices):
            indices.append(middle)
    indices = indices or [frame_count // 2]
    while len(indices) < min(max_count, frame_count):
        indices.append(int(np.abs(np.arange(frame_count)[:, None] - indices).min(axis=1).argmax()))
    return sorted(indices)
