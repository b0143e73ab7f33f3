"""Tracking of coloured boxes on a grey scene, from detections that the tests choose."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.inference.track_rows import TrackCollector
from tubeflow.tasks.inference.windows import slide_windows
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame, split_into_intervals
from tubeflow.tasks.tracking.colour_histogram import compute_colour_histogram
from tubeflow.tasks.tracking.key_frame_detection import DetectedInterval
from tubeflow.tasks.tracking.person_detection import PersonDetection
from tubeflow.tasks.tracking.track_builder import build_tracks
from tubeflow.tasks.tracking.track_types import ACTOR_TRACKS, DEPENDABLE_TRACKS, TrackingParameters

FPS, STRIDE, WIDTH, HEIGHT = 12, 3, 320, 120
RED, BLUE = (200, 40, 40), (40, 40, 200)


def create_box(x, width=20, top=30):
    return np.array([x, top, x + width, 100], np.float32)


def track_scene(
    frame_count, list_people, parameters=DEPENDABLE_TRACKS, skipped=(), cuts=(), speed=0
):
    """`list_people(index)` gives each visible person's box, colour and score, or 0 for a miss."""
    frames = []
    for index in range(frame_count):
        frame = SampledFrame(
            np.full((HEIGHT, WIDTH, 3), 128, np.uint8), [(index, index / FPS, (index + 1) / FPS)]
        )
        frame.flow, frame.shot = (
            np.full((HEIGHT, WIDTH, 2), 128, np.uint8),
            sum(index >= x for x in cuts),
        )
        for box, colour, _ in list_people(index):
            left, top, right, bottom = box.astype(int).clip(0)
            frame.rgb[top:bottom, left:right] = colour
            frame.flow[top:bottom, left:right, 0] += 8 * speed
        frames.append(frame)

    def detect_people(frame):
        people = [
            PersonDetection(frame.index, box, x) for box, _, x in list_people(frame.index) if x
        ]
        for person in people:
            person.colours = compute_colour_histogram(frame.rgb, person.box)
        return people

    detected, was_skipped = [], False
    for interval in split_into_intervals(frames, STRIDE):
        people = list(map(detect_people, interval.new_key_frames))
        was_skipped = (
            interval.has_successor and not was_skipped and interval.frames[-1].index in skipped
        )
        detected.append(DetectedInterval(interval, [*people[:-1], None] if was_skipped else people))
    collector = TrackCollector(VideoInfo(WIDTH, HEIGHT, FPS, frame_count), np.ones(4, np.float32))
    intervals = list(map(collector.add_interval, build_tracks(detected, parameters)))
    return collector.take_tracks(), intervals


def group_frames(tracks):
    frames = defaultdict(list)
    for actor_id, frame in zip(tracks.actor_ids.tolist(), tracks.frames.tolist(), strict=True):
        frames[actor_id].append(frame)
    return dict(frames)


def test_person_keeps_their_id_and_path_across_an_occlusion():
    tracks, _ = track_scene(
        60, lambda i: [] if 20 < i < 36 else [(create_box(3 * i), RED, 0.99)], speed=3
    )
    assert group_frames(tracks) == {0: list(range(60))}
    np.testing.assert_allclose(tracks.boxes[12:, 0], 3 * np.arange(12, 60), atol=3)


def test_people_who_meet_and_turn_back_are_told_apart_by_colour():
    def list_people(index):
        distance = 3 * abs(index - 24) + 8
        return [(create_box(150 - distance), RED, 0.99), (create_box(150 + distance), BLUE, 0.99)]

    tracks, _ = track_scene(49, list_people)
    assert [set(tracks.boxes[tracks.actor_ids == x, 0] > 150) for x in (0, 1)] == [{False}, {True}]


def test_fall_keeps_the_id():
    standing, lying = create_box(100), create_box(125, width=70, top=82)
    tracks, _ = track_scene(36, lambda i: [(standing if i < 17 else lying, RED, 0.99)])
    assert group_frames(tracks) == {0: list(range(36))}


@pytest.mark.parametrize(("is_present", "expected_stop"), [(True, 120), (False, 21)])
def test_undetected_person_keeps_the_track_only_while_present(is_present, expected_stop):
    tracks, _ = track_scene(
        120, lambda i: [(create_box(100), RED, 0.99 * (i < 20))] * (is_present or i < 20)
    )
    assert group_frames(tracks) == {0: list(range(expected_stop))}


@pytest.mark.parametrize(
    "get_score", [lambda i: 0.9, lambda i: 0.999 * (i == 12)], ids=["doubtful", "once"]
)
def test_weak_evidence_gives_no_track(get_score):
    assert len(track_scene(36, lambda i: [(create_box(100), RED, get_score(i))])[0]) == 0


def test_id_changes_at_a_cut_and_after_the_timeout():
    person = (create_box(100), RED, 0.999)
    assert group_frames(track_scene(24, lambda i: [person], cuts=[10])[0]) == {
        0: list(range(10)),
        1: list(range(10, 24)),
    }
    assert list(group_frames(track_scene(90, lambda i: [person] * (not 15 < i < 70))[0])) == [0, 1]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.integers(0, 2**32 - 1),
    st.integers(1, 70),
    st.sampled_from(
        [DEPENDABLE_TRACKS, ACTOR_TRACKS, TrackingParameters(), TrackingParameters(extension=0)]
    ),
)
def test_tracks_are_consecutive_and_within_one_shot(seed, frame_count, parameters):
    random = np.random.default_rng(seed)
    scores = random.choice([0, 0.5, 0.96, 0.999], (frame_count, 3))

    def list_people(index):
        return [(create_box(60 * n + index), RED, x) for n, x in enumerate(scores[index]) if x]

    skipped, cuts = random.integers(0, 70, 40), random.integers(1, 70, 2)
    tracks, intervals = track_scene(frame_count, list_people, parameters, skipped, cuts)
    for actor_id, frames in group_frames(tracks).items():
        assert frames == list(range(frames[0], frames[-1] + 1))
        assert len(set(tracks.shots[tracks.actor_ids == actor_id])) == 1
    for window in slide_windows(intervals):
        assert all(x.frame_range and len(x.boxes) == len(window.frames) for x in window.tracks)
