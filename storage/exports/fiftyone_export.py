"""Exports tubes as a FiftyOneVideoLabelsDataset, whose JSON files refer to the videos in place."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ojla import Tube
from tubeflow.storage.atomic_write import write_file_atomically, write_text_atomically
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.exports.exported_tubes import read_decoded_tubes
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord


def export_fiftyone(store: Store, options: ExportOptions) -> list[Path]:
    """Write `labels/NUMBER.json` for each video, and then `manifest.json`.

    Each tube is a temporal detection in the field `tubes`, and a detection per frame in
    `frames.boxes`, whose `index` is the actor ID.
    """
    names = [f"labels/{index:06}.json" for index in range(len(options.records))]
    paths = [options.output_path / name for name in (*names, "manifest.json")]
    options.validate_overwrite(paths)
    for path, (record, tubes) in zip(paths[:-1], read_decoded_tubes(store, options), strict=True):
        _write_video_labels(path, record, tubes)
    index = [
        {"data": record.path, "labels": name}
        for record, name in zip(options.records, names, strict=True)
    ]
    manifest = {"type": "eta.core.datasets.LabeledVideoDataset", "description": "", "index": index}
    write_text_atomically(paths[-1], json.dumps(manifest, indent=1))
    return paths[-1:]


def _write_video_labels(path: Path, record: VideoRecord, tubes: Sequence[Tube]) -> None:
    """Write one frame at a time, to bound memory. Frame numbers are 1-based and inclusive."""
    events = [
        {
            "type": "eta.core.events.VideoEvent", "name": "tubes",
            "label": record.labels[tube.label], "confidence": float(tube.score),
            "support": {"ranges": f"{tube.start_frame + 1}-{tube.stop_frame}"},
            "attrs": {"attrs": [
                {"type": "eta.core.data.NumericAttribute", "name": "actor_id",
                 "value": int(tube.actor_id)},
            ]},
        }
        for tube in tubes
    ]  # fmt: skip
    tubes_by_frame = defaultdict(list)
    for tube in tubes:
        for frame in range(tube.start_frame, tube.stop_frame):
            tubes_by_frame[frame].append(tube)
    with write_file_atomically(path) as temporary_path, temporary_path.open("w") as file:
        file.write(f'{{"events": {json.dumps({"events": events})}, "frames": {{')
        for index, frame in enumerate(sorted(tubes_by_frame)):
            objects = [_build_object(record, tube, frame) for tube in tubes_by_frame[frame]]
            labels = {"frame_number": frame + 1, "objects": {"objects": objects}}
            file.write(f'{"," if index else ""}\n"{frame + 1}": {json.dumps(labels)}')
        file.write("\n}}\n")


def _build_object(record: VideoRecord, tube: Tube, frame: int) -> dict[str, Any]:
    x1, y1, x2, y2 = tube.boxes[frame - tube.start_frame].tolist()
    top_left, bottom_right = (
        {"x": _normalize_coordinate(x, record.width), "y": _normalize_coordinate(y, record.height)}
        for x, y in ((x1, y1), (x2, y2))
    )
    return {
        "type": "eta.core.objects.DetectedObject",
        "name": "boxes",
        "label": record.labels[tube.label],
        "index": int(tube.actor_id),
        "confidence": round(float(tube.scores[frame - tube.start_frame]), 6),
        "bounding_box": {"top_left": top_left, "bottom_right": bottom_right},
    }


def _normalize_coordinate(value: float, length: int) -> float:
    return round(min(max(value / length, 0.0), 1.0), 6)
