import numpy as np
import pytest

from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.tracking.detector_resolution import ResolutionSchedule
from tubeflow.tasks.tracking.person_detection import PersonDetection


def list_heights(info, person_height, key_frame_count=80):
    schedule, heights = ResolutionSchedule(info, (round(240 * info.width / info.height), 240)), []
    for index in range(key_frame_count):
        heights.append(schedule.choose_size(index / 4, was_still=False)[1])
        schedule.record_people([PersonDetection(0, np.array([0, 0, 5, person_height]), 0.99)])
    return heights


@pytest.mark.parametrize(
    ("person_height", "expected"), [(150, 240), (50, 360), (35, 480), (9, 720)]
)
def test_resolution_follows_the_smallest_person(person_height, expected):
    heights = list_heights(VideoInfo(1920, 1080, 30, 0), person_height)
    assert heights[0] == 720 and heights.count(expected) >= 76


def test_small_video_is_enlarged_by_half_at_most():
    assert set(list_heights(VideoInfo(320, 240, 30, 0), 9)) == {360}


def test_change_in_an_empty_scene_is_probed_at_once():
    schedule = ResolutionSchedule(VideoInfo(1280, 720, 30, 0), (427, 240))
    for time_s in range(100):
        schedule.choose_size(time_s, was_still=False)
        schedule.record_people([])
    assert schedule.choose_size(100, was_still=False)[1] < 720
    assert schedule.choose_size(100.25, was_still=True)[1] == 720
