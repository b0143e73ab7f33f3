"""Boxes from dense predictions and from part maps."""

import numpy as np
import pytest

from tubeflow.networks.protocols import DensePredictions
from tubeflow.networks.segmentation.body_parts import draw_parts
from tubeflow.tasks.tracking.box_fusion import fuse_dense_boxes, propose_actor_boxes
from tubeflow.tasks.tracking.part_map_boxes import compute_part_map_boxes

LEFT, RIGHT = np.array([16, 16, 64, 112], "f4"), np.array([120, 24, 168, 104], "f4")


def create_empty_predictions():
    return DensePredictions(
        np.zeros((2, 16, 24), "f4"), np.zeros((2, 16, 24, 4), "f4"), np.ones((2, 16, 24, 4), "f4")
    )


def fill_cells(predictions, output, box, score, predicted_box=None, spread=0.1):
    left, top, right, bottom = (box // 8).astype(int)
    region = output, slice(top, bottom), slice(left, right)
    predictions.scores[region], predictions.spreads[region] = score, spread
    predictions.boxes[region] = box if predicted_box is None else predicted_box


def test_actor_in_both_outputs_scores_higher_than_actor_in_one():
    predictions = create_empty_predictions()
    fill_cells(predictions, 0, LEFT, 0.8)
    fill_cells(predictions, 1, LEFT, 0.8)
    fill_cells(predictions, 1, RIGHT, 0.9)
    proposals = sorted(propose_actor_boxes(predictions, 0.05, 6), key=lambda proposal: -proposal[1])
    np.testing.assert_allclose([box for box, _ in proposals], [LEFT, RIGHT], atol=1e-3)
    assert proposals[0][1] == pytest.approx(0.8) and proposals[1][1] < 0.5
    assert propose_actor_boxes(create_empty_predictions(), 0.05, 6) == []


def test_fusion_weights_each_edge_by_its_precision():
    predictions = create_empty_predictions()
    fill_cells(predictions, 0, LEFT, 0.8, LEFT + 4, spread=[0.01, 0.01, 1, 1])
    fill_cells(predictions, 1, LEFT, 0.8, LEFT - 4, spread=[1, 1, 0.01, 0.01])
    np.testing.assert_allclose(
        fuse_dense_boxes(predictions, LEFT)[0], LEFT + np.array([4, 4, -4, -4]), atol=0.01
    )
    box, score = fuse_dense_boxes(predictions, RIGHT)
    assert (box == RIGHT).all() and score == 0


def build_skeleton(x):
    side = {
        "shoulder": 15 + 60j,
        "elbow": 35 + 75j,
        "wrist": 52 + 90j,
        "hip": 12 + 130j,
        "knee": 14 + 170j,
        "ankle": 14 + 210j,
    }
    joints = {f"left {name}": x + point for name, point in side.items()}
    return (
        joints
        | {f"right {name}": x - point.conjugate() for name, point in side.items()}
        | {"face": x + 35j}
    )


@pytest.mark.parametrize("distance", [100, 160], ids=["touching", "separate"])
def test_part_map_with_two_people_gives_two_boxes(distance):
    people = [build_skeleton(70), build_skeleton(70 + distance)]
    boxes, confidence = compute_part_map_boxes(draw_parts(people, 320, 240))
    expected = [compute_part_map_boxes(draw_parts([person], 320, 240))[0][0] for person in people]
    np.testing.assert_allclose(sorted(boxes.tolist()), expected, atol=12)
    assert confidence.tolist() == [1, 1]


def test_small_components_give_no_box():
    parts = np.zeros((60, 80), np.uint8)
    parts[5:7, 5:7], parts[30:50, 30:34] = 3, 8
    assert len(compute_part_map_boxes(parts)[0]) == 0
