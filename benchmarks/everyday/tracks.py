"""Score the model `everyday` on pedestrians: its tracks with TrackEval, and its labels.

python benchmarks/everyday/tracks.py DATA CACHE [--model MODEL] [--tuning]

It uses three sequences that nothing was trained or tuned on, or with --tuning the other five.
ByteTrack gets the same detections, and its boxes are interpolated between key frames as ours are.
"""

import argparse
import pickle
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from annotations import read_mot_rows
from examples import Video
from scipy.optimize import linear_sum_assignment
from validate import MIN_SCORE, compute_tubes
from video_features import TEST_SEQUENCES, TUNING_SEQUENCES, Clip, compute_features, list_mot

from ojla import box_iou
from tubeflow.networks.loading.model_loader import load_model
from tubeflow.tasks.tracking.key_frame_detection import KeyFrameDetector

HEIGHT_BINS = (0, 40, 60, 100, 200, 10_000)


def track_sequence(clip: Clip, model: str) -> dict:
    """Return the features of `compute_features`, and the `detections` on each key frame."""
    detections, detect_people = {}, KeyFrameDetector.detect_people

    def record_people(detector, intervals):
        for detected in detect_people(detector, intervals):
            for frame, people in zip(
                detected.interval.new_key_frames, detected.people, strict=True
            ):
                if people is not None:
                    scale = np.tile(frame.rgb.shape[1::-1], 2)
                    rows = [[*person.box / scale, person.confidence] for person in people]
                    detections[frame.index] = np.reshape(rows, (-1, 5))
            yield detected

    with patch.object(KeyFrameDetector, "detect_people", record_people):
        return compute_features(clip, model, None) | {"detections": detections}


def run_bytetrack(features: dict) -> np.ndarray:
    """Return rows of frame, id and box."""
    import supervision
    from trackers import ByteTrackTracker

    info, detections, rows = features["info"], features["detections"], []
    rate = len(detections) * info.fps / info.frame_count
    tracker = ByteTrackTracker(
        frame_rate=rate, track_activation_threshold=0.95, high_conf_det_threshold=0.9
    )
    for frame, people in detections.items():
        boxes = people[:, :4] * ([info.width, info.height] * 2)
        tracked = tracker.update(supervision.Detections(boxes, confidence=people[:, 4]))
        rows += [
            [frame, key, *box]
            for key, box in zip(tracked.tracker_id, tracked.xyxy, strict=True)
            if key >= 0
        ]
    rows, pieces = np.array(rows), []
    for key in np.unique(rows[:, 1]):
        known = rows[rows[:, 1] == key]
        frames = np.arange(known[0, 0], known[-1, 0] + 1)
        pieces.append(np.stack([np.interp(frames, known[:, 0], column) for column in known.T], 1))
    return np.concatenate(pieces).round(3)


def run_trackeval(data: Path, name: str, rows: np.ndarray, frame_count: int) -> np.ndarray:
    """Return HOTA and IDF1, in percent."""
    with TemporaryDirectory() as directory, redirect_stdout(StringIO()):
        import trackeval

        truth = np.loadtxt(data / "mot" / name / "gt" / "gt.txt", delimiter=",")
        np.savetxt(Path(directory, "gt.txt"), truth[truth[:, 0] <= frame_count], "%g", ",")
        corners, constants = rows[:, 2:4], np.tile([1, -1, -1, -1], (len(rows), 1))
        table = np.hstack([rows[:, :2] + 1, corners + 1, rows[:, 4:6] - corners, constants])
        np.savetxt(Path(directory, f"{name}.txt"), table, "%g", ",")
        dataset = trackeval.datasets.MotChallenge2DBox({
            "GT_FOLDER": directory, "GT_LOC_FORMAT": "{gt_folder}/gt.txt", "SKIP_SPLIT_FOL": True,
            "TRACKERS_FOLDER": directory, "TRACKERS_TO_EVAL": ["."], "TRACKER_SUB_FOLDER": "",
            "BENCHMARK": "MOT17" if name.startswith("MOT17") else "MOT15",
            "SEQ_INFO": {name: frame_count},
        })  # fmt: skip
        sequence = dataset.get_preprocessed_seq_data(
            dataset.get_raw_seq_data(".", name), "pedestrian"
        )
        hota = trackeval.metrics.HOTA().eval_sequence(sequence)["HOTA"].mean()
        return 100 * np.array([hota, trackeval.metrics.Identity().eval_sequence(sequence)["IDF1"]])


def match_people(truth: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the actor id that overlaps each true box by 0.5 or more, or -1."""
    actor_ids = np.full(len(truth), -1)
    for frame in np.unique(truth[:, 0]):
        indices, candidates = np.flatnonzero(truth[:, 0] == frame), rows[rows[:, 0] == frame]
        ious = box_iou(truth[indices, 2:6], candidates[:, 2:6])
        for row, column in zip(
            *linear_sum_assignment(ious * (ious >= 0.5), maximize=True), strict=True
        ):
            if ious[row, column] >= 0.5:
                actor_ids[indices[row]] = candidates[column, 1]
    return actor_ids


def print_labels(truth: np.ndarray, actor_ids: np.ndarray, tubes: list[tuple], fps: float) -> None:
    """Print which labels the true people get, and the share of each label in all tube time."""
    is_upright, is_walking, seconds = (
        np.zeros(len(truth), bool),
        np.zeros(len(truth), bool),
        Counter(),
    )
    for actor_id, label, score, start_s, stop_s in tubes:
        if score >= MIN_SCORE:
            rows = (
                (actor_ids == actor_id)
                & (start_s <= truth[:, 0] / fps)
                & (truth[:, 0] / fps < stop_s)
            )
            is_upright |= rows & (label in ("walk", "stand"))
            is_walking |= rows & (label == "walk")
            seconds[label] += stop_s - start_s
    pedestrians, static = truth[:, 6] == 1, (truth[:, 6] == 7) & (actor_ids >= 0)
    print(
        f"  walk or stand: {is_upright[pedestrians].mean():.0%} of person-time, "
        f"{is_upright[pedestrians & (actor_ids >= 0)].mean():.0%} of that with a track; "
        f"tube time: { {k: f'{v / seconds.total():.1%}' for k, v in seconds.most_common()} }; "
        f"static people walk in {is_walking[static].sum()} of {static.sum()} frames"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--model", default="everyday")
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    scores = []
    for clip in list_mot(args.data, TUNING_SEQUENCES if args.tuning else TEST_SEQUENCES):
        path = args.cache / ("mot" if args.tuning else "mot-test") / f"{clip.name}.pickle"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(track_sequence(clip, args.model)))
        features = pickle.loads(path.read_bytes())
        tracks, info = features["tracks"], features["info"]
        rows = np.column_stack([tracks.frames, tracks.actor_ids, tracks.boxes])
        rivals = [run_bytetrack(features)] if "detections" in features else []
        scores.append(
            [run_trackeval(args.data, clip.name, x, info.frame_count) for x in [rows, *rivals]]
        )
        print(
            f"{clip.name}: HOTA, IDF1 (ours, ByteTrack): {np.round(scores[-1], 1).tolist()}; "
            f"{features['cpu_s'] * info.fps / info.frame_count:.1f} s of CPU time a second"
        )
        truth = read_mot_rows(args.data, clip.name)
        truth = truth[
            np.isin(truth[:, 6], (1, 7)) & (truth[:, 7] >= 0.5) & (truth[:, 0] < info.frame_count)
        ]
        actor_ids = match_people(truth, rows)
        bins = np.digitize(truth[:, 5] - truth[:, 3], HEIGHT_BINS) - 1
        recalls = {
            HEIGHT_BINS[x]: f"{(actor_ids[bins == x] >= 0).mean():.0%} of {(bins == x).sum()}"
            for x in np.unique(bins)
        }
        pairs = np.unique(np.column_stack([truth[:, 1], actor_ids])[actor_ids >= 0], axis=0)
        print(
            f"  recall by height: {recalls}; {len(pairs) / len(set(pairs[:, 0])):.2f} ids a person"
        )
        video = Video("mot", clip, 0, features, [])
        print_labels(
            truth,
            actor_ids,
            compute_tubes(video, args.model, load_model(args.model).action_scorer),
            info.fps,
        )
    print("Mean:", np.mean(scores, 0).round(1).tolist())


if __name__ == "__main__":
    main()
