from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from ojla import Tube
from tubeflow.networks.protocols import PersonClip
from tubeflow.tasks.training.target_assignment import NO_ACTION, build_labelled_clips

FRAME_COUNT = 16
ACTOR_BOX, BYSTANDER_BOX = (0, 0, 40, 100), (200, 0, 240, 100)
SHIFTED_ACTOR_BOX = (10, 0, 50, 100)


@dataclass(eq=False)
class FakeDetection:
    frame_index: int
    box: np.ndarray
    query_embedding: np.ndarray


@pytest.fixture(autouse=True)
def use_boxes_as_clips(monkeypatch):
    monkeypatch.setattr(
        "tubeflow.tasks.training.target_assignment.extract_person_clip",
        lambda window, track: PersonClip(*[track.boxes[0]] * len(PersonClip._fields)),
    )


def repeat_box(box, frame_count=FRAME_COUNT):
    return np.tile(np.float32(box), (frame_count, 1))


def create_window(*boxes):
    """Return a window of stationary people. Each field of a person's clip is their box."""
    tracks = [
        SimpleNamespace(
            boxes=repeat_box(box), people=[FakeDetection(0, np.float32(box), np.zeros(2))]
        )
        for box in boxes
    ]
    return SimpleNamespace(
        frames=[SimpleNamespace(index=index) for index in range(FRAME_COUNT)],
        tracks=tracks,
    )


def create_tube(label, box, frame_count=FRAME_COUNT):
    return Tube(label, 1.0, 0, repeat_box(box, frame_count), np.ones(frame_count, np.float32), 0)


def list_labelled_boxes(arrays):
    return list(zip(map(tuple, arrays["parts"].tolist()), arrays["labels"].tolist(), strict=True))


@pytest.mark.parametrize("step", [1, -1], ids=["forward", "reversed"])
def test_person_matching_two_tubes_keeps_both_labels_and_best_box(step):
    tubes = [create_tube(3, ACTOR_BOX), create_tube(5, SHIFTED_ACTOR_BOX)][::step]
    arrays = build_labelled_clips([create_window(ACTOR_BOX, BYSTANDER_BOX)], tubes)
    expected = [(BYSTANDER_BOX, NO_ACTION), (ACTOR_BOX, 3), (ACTOR_BOX, 5)]
    assert list_labelled_boxes(arrays) == expected
    np.testing.assert_array_equal(arrays["ground_truth_boxes"], [ACTOR_BOX])


def test_person_matching_two_tubes_of_one_label_gives_one_clip():
    tubes = [create_tube(3, ACTOR_BOX), create_tube(3, SHIFTED_ACTOR_BOX)]
    arrays = build_labelled_clips([create_window(ACTOR_BOX)], tubes)
    assert list_labelled_boxes(arrays) == [(ACTOR_BOX, 3)]


def test_overlapping_person_who_is_not_best_match_gives_no_clip():
    window = create_window(SHIFTED_ACTOR_BOX, ACTOR_BOX)
    arrays = build_labelled_clips([window], [create_tube(3, ACTOR_BOX)])
    assert list_labelled_boxes(arrays) == [(ACTOR_BOX, 3)]


def test_tube_covering_less_than_half_of_window_gives_no_clip():
    tube = create_tube(3, ACTOR_BOX, frame_count=7)
    assert build_labelled_clips([create_window(ACTOR_BOX)], [tube]) == {}
