"""Measure a change of labels on an hour of one person, from stored tracks and embeddings.

python benchmarks/rescoring.py [--model NAME|DIR] [--minutes 60]

The embeddings are those of one second of the demo's clip, repeated. The store has no video file.
"""

import argparse
import tempfile
import time
from dataclasses import fields, replace

import numpy as np

from tubeflow.demo import get_demo_video_path
from tubeflow.storage.formats.person_boxes import PersonBoxes
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, VideoResult
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.video import Numbering, Source
from tubeflow.tasks.config.box_sources import BoxSource
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.stages.context import StageContext, VideoJob, WorkerContext
from tubeflow.tasks.stages.detection import ReuseJob, detect_tubes, rescore_videos

CLIP_FRAME_COUNT = 25
WORKER = WorkerContext(thread_count=1, has_gpu=False)


def repeat_rows[Rows: (Tracks, Embeddings)](rows: Rows, repeat_count: int, fps: float) -> Rows:
    """Append copies of a clip's rows, each shifted by the clip's length."""
    shifts, columns = np.repeat(np.arange(repeat_count) * CLIP_FRAME_COUNT, len(rows)), {}
    for name in (field.name for field in fields(rows)):
        columns[name] = np.concatenate([getattr(rows, name)] * repeat_count)
        if name.endswith(("frames", "_s")):
            columns[name] += shifts / fps if name.endswith("_s") else shifts
    return type(rows)(**columns)


def build_long_result(run_config: RunConfig, minutes: float) -> VideoResult:
    """Return the tracks and embeddings of one stationary box."""
    frames = np.arange(CLIP_FRAME_COUNT, dtype=np.int32)
    boxes = np.tile(np.float32([280, 40, 360, 240]), (len(frames), 1))
    people = PersonBoxes(frames, boxes, np.ones(len(frames), np.float32), np.zeros_like(frames))
    source = Source("long", get_demo_video_path(), Numbering(frame_count=CLIP_FRAME_COUNT))
    job = VideoJob(source, VideoRecord("long"), box_source=BoxSource(boxes=people))
    clip = detect_tubes(StageContext(run_config), job, WORKER).result
    assert clip.tracks and clip.embeddings
    repeat_count = round(minutes * 60 * clip.record.fps / CLIP_FRAME_COUNT)
    return VideoResult(
        replace(clip.record, frames=repeat_count * CLIP_FRAME_COUNT),
        tracks=repeat_rows(clip.tracks, repeat_count, clip.record.fps),
        embeddings=repeat_rows(clip.embeddings, repeat_count, clip.record.fps),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--minutes", type=float, default=60)
    args = parser.parse_args()
    result = build_long_result(RunConfig.load_for_model(args.model, []), args.minutes)
    with tempfile.TemporaryDirectory() as directory, Store.open_for_writing(directory) as store:
        store.commit_results([result])
        for labels in (None, "juggling,riding a bicycle,walking"):
            config = RunConfig.load_for_model(args.model, [], RequestedLabels.parse_labels(labels))
            record, start_time = store.records["long"], time.process_time()
            job = ReuseJob(VideoJob(record.source, record), record)
            [output] = rescore_videos(StageContext(config, store_root=store.root), [job], WORKER)
            store.commit_results([output.result])
            print(
                f"{labels or 'trained labels'}: {time.process_time() - start_time:.1f} s of CPU "
                f"time to read, score, link and write {record.frames:,} frames"
            )


if __name__ == "__main__":
    main()
