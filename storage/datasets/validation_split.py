"""Holds out validation videos from a training set, without dividing a group of related videos."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.storage.datasets.splits import Dataset, Example

FOLD_COUNT = 5

#: Each captures the group in a video name.
_GROUP_PATTERNS = (
    re.compile(r"v_\w+_(g\d\d)_c\d\d"),  # UCF101: clips of one recording.
    re.compile(r"S\d{3}C\d{3}(P\d{3})R\d{3}A\d{3}"),  # NTU RGB+D: one subject.
    re.compile(r"(v_[\w-]{11})_c\d{3}"),  # MultiSports: clips of one broadcast.
)
#: HMDB51 and J-HMDB name a clip CLASS/SOURCE_CLASS_TAGS, and one source has several classes.
_HMDB_PATTERN = re.compile(r"(?:^|/)([^/]+)/([^/]+)_\1_[a-z]_[cn]m_np\d")


def hold_out_validation(dataset: Dataset, fold: int) -> Dataset:
    """Return `dataset` with one fold of its training videos as `test`, and the rest as `train`.

    The folds depend only on the listed training videos and their classes, not on which are on
    disk. The original test videos become `reserved`.

    Args:
        dataset: A data set as its reader returns it.
        fold: From 1 to FOLD_COUNT.

    Raises:
        ConfigurationError: `fold` is out of range.
        DatasetError: The training videos form too few groups.
    """
    if not 1 <= fold <= FOLD_COUNT:
        raise ConfigurationError(f"--validation-fold must be from 1 to {FOLD_COUNT}, not {fold}.")
    groups = find_groups(dataset.train)
    folds = _assign_folds(groups, [example.label for example in dataset.train])
    train: list[Example] = []
    validation: list[Example] = []
    for example, group in zip(dataset.train, groups, strict=True):
        (validation if folds[group] == fold - 1 else train).append(example)
    if not train or not validation:
        raise DatasetError(
            f"The training videos of {dataset.name} form {len(folds)} groups, which is too few "
            f"for validation fold {fold}. Add training videos."
        )
    return replace(
        dataset,
        train=train,
        test=validation,
        reserved=dataset.held_out_examples,
        unlisted_test_count=0,
    )


def find_groups(examples: Sequence[Example]) -> list[str]:
    """Return each example's group: its recording or subject, else its directory, else itself.

    Directories count only if there are at least FOLD_COUNT, and they are not one per class.
    """
    names = [example.source.video for example in examples]
    directories = [name.rpartition("/")[0] for name in names]
    pairs = {(example.label, name) for example, name in zip(examples, directories, strict=True)}
    are_groups = len(set(directories)) >= FOLD_COUNT and len(pairs) > len(dict(pairs))
    return [
        _parse_group(name) or (directory if are_groups and directory else name)
        for name, directory in zip(names, directories, strict=True)
    ]


def _parse_group(video_name: str) -> str | None:
    if match := _HMDB_PATTERN.search(video_name):
        return match[2]
    matches = (pattern.search(video_name) for pattern in _GROUP_PATTERNS)
    return next((match[1] for match in matches if match), None)


def _assign_folds(groups: Sequence[str], labels: Sequence[int]) -> dict[str, int]:
    """Assign each group, largest first, to the fold that has the fewest videos of its classes."""
    counts_by_group: dict[str, Counter[int]] = defaultdict(Counter)
    for group, label in zip(groups, labels, strict=True):
        counts_by_group[group][label] += 1

    def compute_priority(group: str) -> tuple[int, bytes]:
        return -counts_by_group[group].total(), hashlib.sha256(group.encode()).digest()

    fold_counts: list[Counter[int]] = [Counter() for _ in range(FOLD_COUNT)]
    folds = {}
    for group in sorted(counts_by_group, key=compute_priority):
        counts = counts_by_group[group]
        costs = [
            (sum(count * existing[label] for label, count in counts.items()), existing.total())
            for existing in fold_counts
        ]
        folds[group] = costs.index(min(costs))
        fold_counts[folds[group]] += counts
    return folds
