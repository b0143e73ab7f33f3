"""Compare OJLA with other linkers by video-mAP on J-HMDB and by IDF1 on MOT17-02.

python benchmarks/link_quality.py JHMDB_ROOT YOWO_BOXES MOT17_DIRECTORY
"""

import argparse
from dataclasses import replace
from pathlib import Path

import motmetrics
import numpy as np
from link_baselines import (
    TUNED_SINGH,
    SinghLinker,
    convert_to_supervision,
    link_best_box_per_class,
    split_by_frame,
)
from scipy.optimize import linear_sum_assignment
from trackers import ByteTrackTracker, SORTTracker

import ojla
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.foreign import read_detections
from tubeflow.storage.formats.parsers import read_rows
from tubeflow.storage.formats.video_names import match_videos

MOT_FPS = 30
PEDESTRIAN, DISTRACTORS = 1, (2, 7, 8, 12)


class MotSequence:
    """A frame range of MOT17-02. A tracking result is a list of (ids, boxes), one per frame."""

    def __init__(self, directory, frame_range):
        (detections,) = read_detections(directory / "MOT17-02").videos.values()
        self.frames = split_by_frame(detections, frame_range)
        rows = np.loadtxt(directory / "MOT17-02/gt/gt.txt", delimiter=",")
        boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]) - 1
        masks = [rows[:, 0] == frame + 1 for frame in frame_range]
        self.ground_truth = [(rows[mask, 1], boxes[mask], rows[mask, 7]) for mask in masks]

    def compute_overlaps(self, result):
        """Yield each frame's true IDs, predicted IDs and IoU, excluding matches to distractors."""
        for annotations, (ids, boxes) in zip(self.ground_truth, result, strict=True):
            true_ids, true_boxes, categories = annotations
            iou = ojla.box_iou(true_boxes, boxes)
            rows, columns = linear_sum_assignment(iou * (iou >= 0.5), maximize=True)
            is_distractor = (iou[rows, columns] >= 0.5) & np.isin(categories[rows], DISTRACTORS)
            is_retained = np.ones(len(ids), bool)
            is_retained[columns[is_distractor]] = False
            is_pedestrian = categories == PEDESTRIAN
            ids, iou = np.array(ids, int)[is_retained], iou[is_pedestrian][:, is_retained]
            yield true_ids[is_pedestrian].astype(int), ids, iou

    def compute_idf1(self, result):
        events = motmetrics.MOTAccumulator(auto_id=True)
        for true_ids, ids, iou in self.compute_overlaps(result):
            events.update(true_ids, ids, np.where(iou >= 0.5, 1 - iou, np.nan))
        return 100 * motmetrics.metrics.create().compute(events, metrics=["idf1"])["idf1"].item()

    def run_ojla(self, options):
        """Return two results: the matched boxes of the live tubes, and the finished tubes."""
        linker, live_result = ojla.Linker(options, fps=MOT_FPS), []
        for boxes, scores in self.frames:
            tubes = [tube for tube in linker.update(boxes, scores) if tube.detection != -1]
            live_result.append(([tube.actor_id for tube in tubes], [tube[-4:] for tube in tubes]))
        finished_result = [([], []) for _ in self.frames]
        for tube in linker.finish():
            for frame, box in enumerate(tube.boxes, tube.start_frame):
                finished_result[frame][0].append(tube.actor_id)
                finished_result[frame][1].append(box)
        return live_result, finished_result

    def run_tracker(self, tracker):
        outputs = map(tracker.update, convert_to_supervision(self.frames))
        confirmed_outputs = (output[output.tracker_id >= 0] for output in outputs)
        return [(output.tracker_id, output.xyxy) for output in confirmed_outputs]


def read_unfused_detections(path, labels):
    """Read one box per row, without fusing classes, as input for the per-class baselines."""
    rows = read_rows(path)
    values = rows.parse_numbers("frame", "x1", "y1", "x2", "y2", "score")
    scores = np.eye(len(labels))[rows.parse_labels(labels)[1]] * values[:, 5:]
    return {
        video: ojla.Boxes(values[indices, 0].astype(int), values[indices, 1:5], scores[indices])
        for video, indices in rows.group_rows_by_video().items()
    }


def link_videos(videos, options, fps=25):
    return {
        video: ojla.link(
            rows.frames, rows.boxes, rows.scores, no_action=rows.no_action, fps=fps, options=options
        )
        for video, rows in videos.items()
    }


def compute_video_map(ground_truth, predictions, threshold):
    return 100 * np.mean(list(ojla.video_ap(ground_truth, predictions, threshold).values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("jhmdb", "yowo", "mot"):
        parser.add_argument(name, type=Path)
    paths = parser.parse_args()
    dataset = load_dataset("jhmdb", paths.jhmdb)
    ground_truth = {example.source.video: example.tubes for example in dataset.test}
    fused_detections = match_videos(
        read_detections(paths.yowo, dataset.labels).videos, ground_truth
    )
    unfused_detections = match_videos(
        read_unfused_detections(paths.yowo, dataset.labels), ground_truth
    )
    sequence, default_options = MotSequence(paths.mot, range(300, 600)), ojla.Options()

    def print_row(name, predictions, results=()):
        map_cells = [
            f"{compute_video_map(ground_truth, predictions, threshold):.1f}" if predictions else ""
            for threshold in (0.2, 0.5, 0.75)
        ]
        idf1_cells = [f"{sequence.compute_idf1(result):.1f}" for result in results]
        print("|", " | ".join([name, *map_cells, *idf1_cells, "", ""][:6]), "|", flush=True)

    print("| | mAP@0.2 | mAP@0.5 | mAP@0.75 | IDF1, live | IDF1, tubes |\n" + "| --- " * 6 + "|")
    for name, link in {
        "Best box per class": link_best_box_per_class,
        "Singh et al., published constants": SinghLinker().link_detections,
        "Singh et al., tuned": TUNED_SINGH.link_detections,
    }.items():
        print_row(
            name, {video: link(detections) for video, detections in unfused_detections.items()}
        )
    print_row("SORT", None, [sequence.run_tracker(SORTTracker(frame_rate=MOT_FPS))])
    print_row("ByteTrack", None, [sequence.run_tracker(ByteTrackTracker(frame_rate=MOT_FPS))])
    for name, options in {
        "OJLA, `default`": default_options,
        "with `m_best=1`": replace(default_options, m_best=1),
        "with `window_s=0`": replace(default_options, window_s=0),
        "with `smoothing_s=0`": replace(default_options, smoothing_s=0),
        "with `labels=one`": replace(default_options, labels="one"),
        "OJLA, `paper`": ojla.PRESETS["paper"],
    }.items():
        print_row(name, link_videos(fused_detections, options), sequence.run_ojla(options))


if __name__ == "__main__":
    main()
