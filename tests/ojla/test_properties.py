"""Invariants of the linker, for random input and several option sets."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import ojla

DEFAULT, PAPER = ojla.PRESETS["default"], ojla.PRESETS["paper"]
OPTIONS = {
    "default": DEFAULT,
    "one label": replace(DEFAULT, labels="one", shortest_s=0),
    "short window": replace(DEFAULT, window_s=0.2, shortest_s=0, longest_s=0.4),
    "no window": replace(DEFAULT, window_s=0, m_best=1, shortest_s=0),
    "paper": PAPER,
    "paper, several labels": replace(PAPER, labels="several"),
}


@pytest.fixture(params=OPTIONS)
def options(request):
    return OPTIONS[request.param]


def split_by_frame(frames, boxes, scores):
    return [
        (boxes[frames == frame_index], scores[frames == frame_index])
        for frame_index in range(frames.max() + 1)
    ]


def sort_tubes(tubes):
    return sorted(tubes, key=lambda tube: (tube.start_frame, tube.actor_id, tube.label))


@pytest.mark.parametrize(
    ("seed_count", "frame_count", "person_count"), [(20, 60, 5), (1, 1500, 12)]
)
def test_update_and_link_give_equal_tubes(
    generate_detections, options, seed_count, frame_count, person_count
):
    for seed in range(seed_count):
        rows, cuts = generate_detections(seed, frame_count, person_count), (17, 900)[: seed % 3]
        linker, tubes = ojla.Linker(options), []
        for frame_index, frame_input in enumerate(split_by_frame(*rows)):
            if frame_index in cuts:
                linker.cut()
            linker.update(*frame_input)
            if frame_index % 7 == 0:
                tubes += linker.take()
        tubes += linker.finish()
        assert tubes
        assert sort_tubes(tubes) == ojla.link(*rows, cuts=cuts, options=options)


def test_update_is_independent_of_future_frames(generate_detections, options):
    for seed in range(10):
        past_frames, results = split_by_frame(*generate_detections(seed))[:30], []
        for future_frames in (
            [],
            split_by_frame(*generate_detections(seed + 100)),
            split_by_frame(*generate_detections(seed + 200)),
        ):
            linker = ojla.Linker(options)
            results.append(
                [linker.update(*frame_input) for frame_input in past_frames + future_frames][
                    : len(past_frames)
                ]
            )
        assert any(results[0])
        assert results[0] == results[1] == results[2]


def test_link_is_independent_of_row_order(generate_detections, options):
    for seed in range(20):
        frames, boxes, scores = generate_detections(seed)
        boxes[1::3] = boxes[:-1:3]  # Equal boxes with different scores.
        order = np.random.default_rng(seed).permutation(len(frames))
        shuffled = ojla.link(frames[order], boxes[order], scores[order], options=options)
        assert shuffled == ojla.link(frames, boxes, scores, options=options)


def test_each_box_matches_at_most_one_track_and_is_reported_exactly(generate_detections, options):
    for seed in range(10):
        linker = ojla.Linker(options)
        for boxes, scores in split_by_frame(*generate_detections(seed, person_count=10)):
            actor_by_detection = {}
            for live_tube in linker.update(boxes, scores):
                if live_tube.detection != -1:
                    assert (
                        actor_by_detection.setdefault(live_tube.detection, live_tube.actor_id)
                        == live_tube.actor_id
                    )
                    assert live_tube[-4:] == tuple(boxes[live_tube.detection])


def test_tubes_of_one_actor_overlap_only_with_distinct_labels_in_multi_label_mode(
    generate_detections, options
):
    for seed in range(20):
        label_keys = [
            (tube.actor_id, frame, tube.label if options.labels == "several" else 0)
            for tube in ojla.link(*generate_detections(seed), options=options)
            for frame in range(tube.start_frame, tube.stop_frame)
        ]
        assert len(label_keys) == len(set(label_keys))


def test_default_preset_is_independent_of_resolution(generate_detections):
    for seed in range(10):
        frames, boxes, scores = generate_detections(seed)
        tubes = ojla.link(frames, boxes, scores)
        assert ojla.link(frames, 8 * boxes, scores) == [
            replace(tube, boxes=8 * tube.boxes) for tube in tubes
        ]


def test_memory_is_bounded_on_unbounded_stream():
    """Track 0 has no action, track 1 has a continuous action, and track 2 is intermittent."""
    boxes = np.array([[0, 0, 30, 50], [100, 0, 130, 50], [200, 0, 230, 50]])
    linker, peaks, tube_count = ojla.Linker(replace(DEFAULT, longest_s=20)), [], 0
    linker.update(boxes, np.ones((3, 2)))
    scores = np.array([[0, 0], [0.9, 0], [0, 0.9]])
    tracemalloc.start()
    for _ in range(4):
        tracemalloc.reset_peak()
        for frame_index in range(5000):
            person_count = 3 if frame_index % 100 < 50 else 2
            linker.update(boxes[:person_count], scores[:person_count])
            tube_count += len(linker.take())
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert tube_count > 200
    assert peaks[-1] < 1.1 * peaks[1]
