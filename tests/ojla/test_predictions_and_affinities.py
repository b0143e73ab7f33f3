"""The keywords ``predictions`` and ``affinities`` of `Linker.update`."""

import numpy as np
import pytest

import ojla

BOX = np.array([10.0, 10, 50, 90])
SCORES = (0.95, 0)


def shift_box(offset_x):
    return BOX + offset_x * np.array([1, 0, 1, 0])


def create_linker(*boxes, options="default"):
    """Return a linker with a stationary track for each box, with actor IDs from left to right."""
    linker = ojla.Linker(options)
    for _ in range(20):
        linker.update(boxes, [SCORES] * len(boxes))
    return linker


def match_boxes(linker, *boxes, **keywords):
    """Link one frame, and return the index of each actor's box, or -1."""
    live_tubes = linker.update(boxes, [SCORES] * len(boxes), **keywords)
    return {tube.actor_id: tube.detection for tube in live_tubes}


@pytest.mark.parametrize("options", ojla.PRESETS)
def test_prediction_replaces_constant_velocity_box(options):
    boxes = BOX, shift_box(200)
    assert match_boxes(create_linker(BOX, options=options), *boxes) == {0: 0, 1: 1}
    linker = create_linker(BOX, options=options)
    assert match_boxes(linker, *boxes, predictions={0: shift_box(198)}) == {0: 1, 1: 0}


def test_live_tube_has_matched_box_not_prediction():
    (tube,) = create_linker(BOX).update([BOX], [SCORES], predictions={0: shift_box(3)})
    assert (tube.detection, *tube[-4:]) == (0, *BOX)


def test_live_tube_has_prediction_on_miss_for_one_frame():
    linker = create_linker(BOX)
    (tube,) = linker.update([], [], predictions={0: shift_box(30)}, affinities={0: []})
    assert (tube.detection, *tube[-4:]) == (-1, *shift_box(30))
    assert linker.update([], [])[0][-4:] == tuple(BOX)


def test_predictions_do_not_change_velocity_estimate():
    reference_linker, linker = create_linker(BOX), create_linker(BOX)
    for box in map(shift_box, range(2, 60, 2)):
        match_boxes(reference_linker, box)
        match_boxes(linker, box, predictions={0: box})
    (tube,) = linker.update([], [])
    assert tube.x1 > box[0] + 1
    assert [tube] == reference_linker.update([], [])


@pytest.mark.parametrize("options", ojla.PRESETS)
def test_negative_sum_of_iou_and_affinity_vetoes_match(options):
    linker = create_linker(BOX, options=options)
    assert match_boxes(linker, BOX, affinities={0: [-0.5]}) == {0: 0}
    assert match_boxes(linker, BOX, affinities={0: [-1.01]}) == {0: -1, 1: 0}


def test_positive_affinity_admits_box_without_overlap():
    assert match_boxes(create_linker(BOX), shift_box(200), affinities={0: [0.5]}) == {0: 0}
    assert match_boxes(create_linker(BOX), shift_box(200), affinities={0: [0.1]}) == {0: -1, 1: 0}


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_affinities_resolve_competing_tracks_in_input_order(order):
    boxes = np.array([BOX, shift_box(20)])
    affinities = {0: np.array([0, 0.9])[order], np.int64(1): np.array([0.9, 0])[order]}
    assert match_boxes(create_linker(*boxes), *boxes[order]) == {0: order[0], 1: order[1]}
    matches = match_boxes(create_linker(*boxes), *boxes[order], affinities=affinities)
    assert matches == {0: order[1], 1: order[0]}


def test_affinities_apply_to_one_frame():
    linker = create_linker(BOX)
    assert match_boxes(linker, shift_box(200), affinities={0: [-2]}) == {0: -1, 1: 0}
    assert match_boxes(linker, BOX) == {0: 0, 1: -1}


def test_keywords_use_actor_ids_after_tracks_end_and_arrays_grow():
    linker = create_linker(BOX, shift_box(100))
    for _ in range(50):
        match_boxes(linker, shift_box(100))
    boxes = [shift_box(100 * index) for index in range(2, 42)]
    matches = match_boxes(
        linker,
        *boxes,
        predictions={0: boxes[3], 1: boxes[7]},
        affinities={0: np.full(40, -2), 1: np.zeros(40)},
    )
    assert (matches[1], len(matches)) == (7, 40)


def test_unknown_actor_ids_and_zero_affinities_change_nothing(generate_detections):
    frames, boxes, scores = generate_detections(0)
    reference_linker, linker = ojla.Linker(), ojla.Linker()
    for frame in range(frames.max() + 1):
        frame_input = boxes[frames == frame], scores[frames == frame]
        zeros = np.zeros(len(frame_input[0]))
        assert reference_linker.update(*frame_input) == linker.update(
            *frame_input,
            predictions={-1: BOX, 10**30: BOX},
            affinities=dict.fromkeys(range(50), zeros) | {999: zeros - 2},
        )
    assert linker.finish() == reference_linker.finish() != []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"predictions": {0: [BOX]}}, r"predictions\[0\] must have shape \(4,\), not \(1, 4\)"),
        ({"predictions": {0: [0, 0, np.inf, 1]}}, r"predictions\[0\] must be finite"),
        ({"predictions": {0: [5, 0, 4, 1]}}, "x1 <= x2"),
        ({"predictions": {0: "box"}}, "numeric array"),
        ({"predictions": [BOX]}, "must map actor IDs"),
        ({"affinities": {0: [0, 0]}}, r"affinities\[0\] must have shape \(1,\), not \(2,\)"),
        ({"affinities": {7: [np.nan]}}, r"affinities\[7\] must be finite"),
        ({"predictions": {0: shift_box(200)}, "affinities": {0: 0.5}}, "shape"),
        (
            {"predictions": {0: shift_box(200)}, "affinities": {0: [-2]}, "no_action": [7]},
            "score 7",
        ),
    ],
)
def test_invalid_input_raises_and_leaves_linker_unchanged(keywords, message):
    reference_linker, linker = create_linker(BOX), create_linker(BOX)
    with pytest.raises(ValueError, match=message):
        linker.update([BOX], [SCORES], **keywords)
    assert linker.update([BOX], [SCORES]) == reference_linker.update([BOX], [SCORES])
    assert linker.finish() == reference_linker.finish()
