"""Measure the model `everyday` on clips that its folds left out, against the data sets' own labels.

python benchmarks/everyday/validate.py DATA CACHE MODEL [--diagram FILE.png]

Tubes come from the model's settings, and count from a score of 0.5.
"""

import argparse
import pickle
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from annotations import POSTURES, Annotation, list_urfall_intervals
from examples import Still, Video, read_stills, read_videos, split_tracks
from matplotlib.figure import Figure

from tubeflow.networks.classification.multi_label_head import MOTION_WIDTH
from tubeflow.networks.loading.model_loader import load_model
from tubeflow.tasks.config.labels import Labels
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.inference.action_scoring import score_tracks
from tubeflow.tasks.inference.linking import link_detections

MIN_SCORE = 0.5
STILL_LABELS = ("sit", "phone", "read", "use_computer")
#: These last a moment, so any tube counts. Other labels must cover half of an annotation.
BRIEF_LABELS = ("fall", "jump", "wave", "clap", "drink", "hug", "fight")


def compute_tubes(video: Video, model: str, head: torch.nn.Module) -> list[tuple]:
    """Return the actor id, label, score, start and stop in seconds of each default tube."""
    components = replace(load_model(model), action_scorer=head)
    labels, settings = components.card.labels, Settings.parse_overrides(components.card.settings)
    tracks, embeddings, fps = (
        video.features["tracks"],
        video.features["embeddings"],
        video.features["info"].fps,
    )
    detections = score_tracks(tracks, embeddings, components, Labels(labels), settings.people)
    return [
        (x.actor_id, labels[x.label], x.score, x.start_frame / fps, x.stop_frame / fps)
        for x in link_detections(detections, fps, settings.link)
    ]


def get_truth(annotation: Annotation, label: str) -> bool | None:
    """Return whether the person has the label, or None if the annotation does not say."""
    if label not in POSTURES:
        return (
            True if label in annotation.present else False if label in annotation.absent else None
        )
    if annotation.postures == {label}:
        return True
    is_brief = annotation.postures <= set(BRIEF_LABELS) and not np.isfinite(annotation.start_s)
    return None if label in annotation.postures or is_brief else False


def measure_coverage(video: Video, annotation: Annotation, tubes: list[tuple]) -> Counter:
    """Return the part of the annotation's tracked time that each label's tubes cover."""
    tracks, coverage = video.features["tracks"], Counter()
    times_s = tracks.frames[tracks.actor_ids == annotation.actor_id] / video.features["info"].fps
    times_s = times_s[(annotation.start_s <= times_s) & (times_s < annotation.stop_s)]
    for actor_id, label, score, start_s, stop_s in tubes:
        if actor_id == annotation.actor_id and score >= MIN_SCORE and len(times_s):
            coverage[label] += ((start_s <= times_s) & (times_s < stop_s)).mean()
    return coverage


def print_table(title: str, outcomes: dict[str, list[tuple[str, bool, bool]]]) -> None:
    """Print precision and recall from each label's (source, truth, prediction) entries."""
    print(f"\n{title}\n| Label | Positives | Negatives | Precision | Recall | Recall by source |")
    for label, entries in outcomes.items():
        sources, truth, predicted = map(np.array, zip(*entries, strict=True))
        if truth.any():
            by_source = ", ".join(
                f"{name} {100 * predicted[rows].mean():.0f} ({rows.sum()})"
                for name in dict.fromkeys(sources[truth])
                if (rows := truth & (sources == name)).any()
            )
            false_sources = dict(Counter(sources[predicted & ~truth].tolist()))
            print(
                f"| {label} | {truth.sum()} | {(~truth).sum()} "
                f"| {100 * (truth & predicted).sum() / max(predicted.sum(), 1):.0f} "
                f"| {100 * predicted[truth].mean():.0f} | {by_source}; false: {false_sources} |"
            )


def validate_videos(
    results: list[tuple[Video, list[tuple]]], labels: list[str], title: str
) -> None:
    outcomes, untracked_count = {label: [] for label in labels}, Counter()
    for video, tubes in results:
        for annotation in (x for x in video.annotations if x.use != "train"):
            untracked_count[video.source] += annotation.actor_id < 0
            coverage = measure_coverage(video, annotation, tubes)
            for label in labels:
                if (truth := get_truth(annotation, label)) is not None:
                    # A brief label's tube may spill over from the neighbouring annotation.
                    is_bounded = np.isfinite(annotation.start_s) and not truth
                    threshold = 0.5 if label not in BRIEF_LABELS or is_bounded else 1e-6
                    outcomes[label].append((video.source, truth, coverage[label] >= threshold))
    print_table(title, {label: entries for label, entries in outcomes.items() if entries})
    print("Annotations without a track:", dict(+untracked_count))


def validate_stills(
    stills: list[Still], motion: np.ndarray, heads: dict, labels: list[str], title: str
) -> None:
    """Score a still image as a window of a seated person's typical `motion`."""
    outcomes = defaultdict(list)
    for still in (x for x in stills if x.features is not None):
        head = heads["none" if still.source == "har15" else still.fold]
        logits = head.compute_logits(np.append(motion, still.features)[None], np.zeros(1))
        for label, score in zip(labels, head.compute_probabilities(logits)[0], strict=True):
            for annotation in (x for x in still.annotations if x.use != "train"):
                if label in STILL_LABELS and (truth := get_truth(annotation, label)) is not None:
                    outcomes[label].append((still.source, truth, score >= MIN_SCORE))
    print_table(title, outcomes)


def validate_falls(data: Path, results: list[tuple[Video, list[tuple]]]) -> None:
    outcomes = defaultdict(list)
    for video, tubes in results:
        if video.source == "urfall":
            starts_s = [x[3] for x in tubes if x[1] == "fall" and x[2] >= MIN_SCORE]
            if video.clip.name.startswith("fall"):
                true_s = next(x[1] for x in list_urfall_intervals(data, video.clip) if x[0] == 0)
                outcomes[f"found, {video.clip.name[-4:]}"].append(
                    any(abs(x - true_s) <= 1.5 for x in starts_s)
                )
            else:
                outcomes["false alarms"].append(bool(starts_s))
    print(
        "\nFalls:", {name: f"{sum(values)} of {len(values)}" for name, values in outcomes.items()}
    )


def measure_reliability(results: list[tuple[Video, list[tuple]]]) -> list[tuple[float, float, int]]:
    """Return the mean score, the share of right tubes and their count, in bins of score."""
    entries = []
    for video, tubes in results:
        for actor_id, label, score, start_s, stop_s in tubes:
            seconds = Counter()
            for x in video.annotations:
                if x.use != "train" and x.actor_id == actor_id:
                    seconds[get_truth(x, label)] += max(
                        min(stop_s, x.stop_s) - max(start_s, x.start_s), 0
                    )
            if seconds[True] + seconds[False] >= (stop_s - start_s) / 2:
                entries.append((score, seconds[True] > seconds[False]))
    scores, is_right = np.transpose(entries)
    bins = np.digitize(scores, [0.5, 0.6, 0.7, 0.8, 0.9])
    return [
        (scores[bins == x].mean(), is_right[bins == x].mean(), int((bins == x).sum()))
        for x in np.unique(bins)
    ]


def draw_reliability(points: list[tuple[float, float, int]], path: Path) -> None:
    figure = Figure((4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0.3, 1], [0.3, 1], ":", color="grey")
    axes.plot(*np.transpose(points)[:2], "o-")
    for score, precision, count in points:
        axes.annotate(
            f"{count} tubes",
            (score, precision),
            (-6, 6),
            textcoords="offset points",
            ha="right",
            size=8,
        )
    axes.set(xlabel="Mean score of the tubes", ylabel="Fraction that are right")
    figure.savefig(path, dpi=100)


def get_best_label(tubes: list[tuple]) -> str | None:
    """Return the label with the most confident tube time."""
    totals = Counter()
    for _, label, score, start_s, stop_s in tubes:
        totals[label] += score * (stop_s - start_s) * (score >= MIN_SCORE)
    return max(+totals, key=totals.get, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("model")
    parser.add_argument("--diagram", type=Path, help="Draw the reliability diagram here.")
    args = parser.parse_args()
    heads = pickle.loads((args.cache / "heads.pickle").read_bytes())
    labels = list(load_model(args.model).card.labels)
    videos, stills = (
        list(read_videos(args.data, args.cache)),
        list(read_stills(args.data, args.cache)),
    )
    results = [(x, compute_tubes(x, args.model, heads[x.fold])) for x in videos]
    validate_videos(results, labels, "Videos, by fold")
    windows = [y for x in videos if x.clip.name.startswith("smoke") for _, y, _ in split_tracks(x)]
    motion = np.median(np.concatenate(windows)[:, :MOTION_WIDTH], 0)
    validate_falls(args.data, results)
    reliability = measure_reliability(results)
    print("Reliability:", np.round(reliability, 2).tolist())
    if args.diagram:
        draw_reliability(reliability, args.diagram)
    unseen = [
        (x, compute_tubes(x, args.model, heads[x.source])) for x in videos if x.source in heads
    ]
    if unseen:
        validate_videos(unseen, labels, "Videos, with their whole data set left out")
        validate_falls(args.data, unseen)
    validate_stills(
        [x for x in stills if x.source != "har15"], motion, heads, labels, "Stills, by fold"
    )
    validate_stills(
        [x for x in stills if x.source == "har15"], motion, heads, labels, "Stills of HAR15"
    )
    best_labels = {(x.source, x.clip.name): get_best_label(tubes) for x, tubes in results}
    for fps in 10, 5:
        matches = [
            get_best_label(compute_tubes(x, args.model, heads[x.fold])) == expected
            for x in read_videos(args.data, args.cache, fps)
            if (expected := best_labels[x.source, x.clip.name])
        ]
        print(f"At {fps} frames a second, {sum(matches)} of {len(matches)} keep their best label.")


if __name__ == "__main__":
    main()
