from pathlib import Path

import pytest

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.datasets.validation_split import find_groups, hold_out_validation
from tubeflow.storage.video import Source


def create_examples(names, labels=None):
    labels = labels or [0] * len(names)
    return [
        Example(Source(n, Path(n)), label, list) for n, label in zip(names, labels, strict=True)
    ]


def test_groups_are_recordings_sources_subjects_or_directories():
    names = {
        "Biking/v_Biking_g08_c01": "g08",
        "wave/RATRACE_wave_f_nm_np1_fr_goo_37": "RATRACE",
        "kick_ball/A_kick_ball_B_kick_ball_f_cm_np1_le_med_0": "A_kick_ball_B",
        "S001C002P007R001A001_rgb": "P007",
        "basketball/v_-6Os86HzwCs_c001": "v_-6Os86HzwCs",
        "clip.mp4": "clip.mp4",
    }
    assert find_groups(create_examples(list(names))) == list(names.values())
    names = [f"day{index}/a.mp4" for index in range(5)]
    assert find_groups(create_examples(names)) == [f"day{index}" for index in range(5)]
    assert find_groups(create_examples(names, range(5))) == names  # One directory per class.


def test_folds_partition_training_videos_by_group_and_balance_classes():
    names = [f"v_{c}_g{g:02}_c0{i}" for c in "AB" for g in range(10) for i in range(2)]
    train = create_examples(names, [name[2] == "B" for name in names])
    dataset = Dataset("d", ("A", "B"), train, create_examples(["v_A_g20_c01"]))
    folds = [hold_out_validation(dataset, fold) for fold in range(1, 6)]
    assert sorted(item.source.video for fold in folds for item in fold.test) == names
    for fold in folds:
        assert set(find_groups(fold.train)).isdisjoint(find_groups(fold.test))
        assert (len(fold.train), sum(example.label for example in fold.test)) == (32, 4)
        assert fold.held_out_examples == fold.test + dataset.test


def test_invalid_fold_raises():
    dataset = Dataset("d", ("A",), create_examples(["a"]), [])
    with pytest.raises(ConfigurationError, match="from 1 to 5, not 0"):
        hold_out_validation(dataset, 0)
    with pytest.raises(DatasetError, match="too few"):
        hold_out_validation(dataset, 1)


def test_ucf101_validation_fold_has_every_class_and_no_test_group(data):
    dataset = load_dataset("ucf101", data / "ucf101", validation_fold=1)
    assert len({example.label for example in dataset.test}) == 24
    assert min(find_groups(dataset.test)) >= "g08"
