"""Joins the cached features with their annotations, and assigns the folds."""

import pickle
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import image_features
import numpy as np
import video_features
from annotations import ANNOTATORS, POSTURES, Annotation, annotate_image

from tubeflow.tasks.inference.action_scoring import slice_by_actor
from tubeflow.tasks.inference.track_rows import DETECTOR_SCORE_COUNT

FOLD_COUNT = 4
# A track counts as at most this many windows, since they are alike.
_MAX_TRACK_WEIGHT = 10


class Video(NamedTuple):
    source: str
    clip: video_features.Clip
    fold: int
    #: As `video_features.compute_features` returns it.
    features: dict
    annotations: list[Annotation]


class Still(NamedTuple):
    source: str
    fold: int
    #: The pose descriptor and the image embedding, or None if no person was detected.
    features: np.ndarray | None
    annotations: list[Annotation]


def assign_fold(group: str) -> int:
    return zlib.crc32(group.encode()) % FOLD_COUNT


def read_videos(data: Path, cache: Path, max_fps: int | None = None) -> Iterator[Video]:
    for source in video_features.SOURCES:
        for index, clip in enumerate(video_features.list_clips(data, source)):
            if (path := video_features.get_cache_path(cache, source, clip, max_fps)).exists():
                features = pickle.loads(path.read_bytes())
                annotations = [] if max_fps else list(ANNOTATORS[source](data, clip, features))
                fold = index % FOLD_COUNT if source == "mot" else assign_fold(clip.group)
                yield Video(source, clip, fold, features, annotations)


def read_stills(data: Path, cache: Path) -> Iterator[Still]:
    for source in image_features.SOURCES:
        features = image_features.read_features(cache, source)
        for person in image_features.list_people(data, source):
            if person.key in features:
                annotations = list(annotate_image(person.tags))
                yield Still(
                    source, assign_fold(person.path.name), features[person.key], annotations
                )


def split_tracks(video: Video) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each track's actor id, embeddings and times."""
    embeddings = video.features["embeddings"]
    for actor_id, rows in slice_by_actor(embeddings.actor_ids):
        vectors = embeddings.vectors[rows, DETECTOR_SCORE_COUNT:].astype(np.float32)
        yield actor_id, vectors, (embeddings.start_s[rows] + embeddings.stop_s[rows]) / 2


def encode_labels(
    annotations: Sequence[Annotation], times_s: np.ndarray, labels: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `PartialLabels` for the windows of one track."""
    columns = [*labels, "other", "person"]
    is_posture = np.array([name in POSTURES for name in columns])
    may_be_true, may_be_false = np.ones((2, len(times_s), len(columns)), bool)
    weights = np.zeros(len(times_s), np.float32)
    for annotation in (x for x in annotations if x.use != "test"):
        rows = (annotation.start_s <= times_s) & (times_s <= annotation.stop_s)
        postures = {name if name in labels else "other" for name in annotation.postures}
        is_possible = np.isin(columns, [*postures]) | ~is_posture
        narrowed = may_be_true & is_possible & ~np.isin(columns, [*annotation.absent])
        rows &= narrowed[:, is_posture].any(1)  # an earlier annotation outranks a contradiction
        may_be_true[rows] = narrowed[rows]
        is_person = "person" not in annotation.absent
        may_be_false[rows] &= ~np.isin(columns, [*annotation.present, *["person"] * is_person])
        weights[rows] = np.maximum(weights[rows], annotation.weight)
    return (
        may_be_true,
        may_be_false,
        weights * min(_MAX_TRACK_WEIGHT / max((weights > 0).sum(), 1), 1),
    )
