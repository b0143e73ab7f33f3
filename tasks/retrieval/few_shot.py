"""Fits the labels of some examples to a store's embeddings, and cross-validates them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tubeflow.errors import DatasetError
from tubeflow.networks.classification.few_shot_head import FewShotHead
from tubeflow.networks.training.few_shot_training import Candidates, FeatureSpace, LabelFit
from tubeflow.tasks.retrieval.collection import Collection
from tubeflow.tasks.retrieval.examples import Example, find_candidates

logger = logging.getLogger(__name__)

MIN_EXAMPLE_COUNT = 3
MAX_EXAMPLE_COUNT = 10_000
MAX_ADDED_LABEL_COUNT = 100
_MIN_UNLABELLED_WINDOW_COUNT = 20


class LabelMetrics(NamedTuple):
    """One label's results at a score of 0.5, on examples that were held out from the fit."""

    example_count: int
    #: The label's rejected examples, and the accepted examples of other labels.
    negative_count: int
    #: None without negatives, or if no example reaches the score.
    precision: float | None
    recall: float
    #: The fraction of the store's other windows that reach the score.
    match_fraction: float


def select_examples(examples: Sequence[Example], base_labels: Sequence[str]) -> list[Example]:
    """Unify the case of labels, let later rows override earlier ones, and drop unusable labels.

    A label of the base model, or one without an accepted example, is logged and dropped.

    Raises:
        DatasetError: No label remains, one has too few examples, or a limit is exceeded.
    """
    spellings = {label.casefold(): label for label in base_labels}
    unique_examples = {}
    for example in examples:
        label = spellings.setdefault(example.label.casefold(), example.label)
        key = example.video, example.start_s, example.stop_s, example.actor_id, label
        unique_examples[key] = replace(example, label=label)
    examples = list(unique_examples.values())
    counts = Counter(x.label for x in examples if x.is_accepted and x.label not in base_labels)
    for label in dict.fromkeys(x.label for x in examples if x.label not in counts):
        reason = "the base model has it" if label in base_labels else "it has no accepted example"
        logger.warning("Skipping the label %r: %s.", label, reason)
    if not counts:
        raise DatasetError(
            "No accepted example has a new label. To learn an action that the base model has from "
            "your own footage, give it another name."
        )
    if len(examples) > MAX_EXAMPLE_COUNT or len(counts) > MAX_ADDED_LABEL_COUNT:
        raise DatasetError(
            f"finetune takes up to {MAX_EXAMPLE_COUNT:,} examples of {MAX_ADDED_LABEL_COUNT} "
            f"labels; got {len(examples):,} of {len(counts):,}. Use fewer, or `tubeflow train`."
        )
    for example in examples:
        if example.is_accepted and 0 < counts[example.label] < MIN_EXAMPLE_COUNT:
            raise DatasetError(
                f"{example.location}: the label {example.label!r} needs {MIN_EXAMPLE_COUNT} "
                f"accepted examples, and has {counts[example.label]}. Find more with "
                "`tubeflow search --like`."
            )
    return [example for example in examples if example.label in counts]


def fit_labels(
    collection: Collection, examples: Sequence[Example], text_weights: Mapping[str, NDArray]
) -> tuple[FewShotHead, dict[str, LabelMetrics]]:
    """Fit a head with a row for each key of `text_weights`.

    Args:
        collection: The store, which supplies the examples' embeddings and unlabelled windows.
        examples: At least two accepted examples of each label.
        text_weights: By label, the weights of its name from `compute_query_weights`.

    Raises:
        DatasetError: An example has nobody in it, or a label's examples cover the whole store.
    """
    candidates, sample = find_candidates(collection, examples), collection.sample_windows()
    space = FeatureSpace(sample.features, np.array([x.features for x in candidates]))
    people = pd.DataFrame(
        vars(examples[x.example_index])
        | {"example_index": x.example_index, "actor_id": x.actor_id, "salience": x.salience}
        for x in candidates
    )
    windows = pd.DataFrame({
        "video": sample.videos, "actor_id": sample.actor_ids,
        "start_s": sample.times_s, "stop_s": sample.times_s,
    })  # fmt: skip
    scorers, metrics = [], {}
    for label, weights in text_weights.items():
        roles = _assign_roles(people, label)
        is_unlabelled = ~_find_overlaps(windows, people[roles.is_positive])
        if is_unlabelled.sum() < _MIN_UNLABELLED_WINDOW_COUNT:
            raise DatasetError(
                f"Nearly every tracked person in the store is an example of {label!r}. Run "
                "`tubeflow detect` on some footage of people who do something else."
            )
        fit = space.fit_label(roles, is_unlabelled, weights)
        scorers.append(fit.scorer)
        metrics[label] = _compute_metrics(roles, fit)
    head_weights, biases = (np.array(column, np.float32) for column in zip(*scorers, strict=True))
    mirrored_feature_count = collection.config.architecture.mirrored_feature_count
    return FewShotHead(head_weights, biases, mirrored_feature_count), metrics


def _assign_roles(people: pd.DataFrame, label: str) -> Candidates:
    has_label, is_accepted = (people.label == label).to_numpy(), people.is_accepted.to_numpy()
    is_positive = has_label & is_accepted
    # A person may perform two actions at once, and a rejection says nothing of other labels.
    is_other_action = is_accepted & ~_find_overlaps(people, people[is_positive])
    # Examples from one video resemble each other, so a video is held out as a whole if it can be.
    has_several_videos = people.video[is_positive].nunique() > 1
    groups = pd.factorize(people.video if has_several_videos else people.example_index)[0]
    return Candidates(
        people.example_index.to_numpy(), is_positive,
        np.where(has_label, ~is_accepted, is_other_action), people.salience.to_numpy(), groups,
    )  # fmt: skip


def _find_overlaps(rows: pd.DataFrame, others: pd.DataFrame) -> NDArray[np.bool_]:
    """Return whether each row's time range overlaps one of the same person in `others`."""
    has_overlap = np.zeros(len(rows), bool)
    start_s, stop_s = rows.start_s.to_numpy(), rows.stop_s.to_numpy()
    indices_by_person = rows.groupby(["video", "actor_id"]).indices
    for other in others.itertuples():
        indices = indices_by_person.get((other.video, other.actor_id), [])
        has_overlap[indices] |= (start_s[indices] < other.stop_s) & (
            stop_s[indices] > other.start_s
        )
    return has_overlap


def _compute_metrics(roles: Candidates, fit: LabelFit) -> LabelMetrics:
    def count_examples(is_selected: NDArray[np.bool_]) -> int:
        return len(np.unique(roles.example_indices[is_selected]))

    is_detected = fit.held_out_probabilities >= 0.5
    positive_count, negative_count = map(count_examples, (roles.is_positive, roles.is_negative))
    true_count = count_examples(roles.is_positive & is_detected)
    detected_count = true_count + count_examples(roles.is_negative & is_detected)
    precision = true_count / detected_count if negative_count and detected_count else None
    return LabelMetrics(
        positive_count, negative_count, precision, true_count / positive_count, fit.match_fraction
    )
