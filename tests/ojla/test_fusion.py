import numpy as np
import pytest

import ojla


def test_fuse_boxes_weights_boxes_by_score():
    boxes = [[[0, 0, 10, 10], [4, 4, 14, 14]]] * 2
    fused = ojla.fuse_boxes(boxes, [[0.6, 0.2], [0, 0]])
    np.testing.assert_allclose(fused, [[1, 1, 11, 11], [2, 2, 12, 12]])


def test_fuse_classes_merges_overlapping_boxes_of_different_classes():
    box, shifted_box, distant_box = [0, 0, 40, 40], [4, 0, 44, 40], [100, 0, 140, 40]
    rows = [(0, shifted_box, 2, 0.2), (0, distant_box, 1, 0.5), (1, box, 1, 0.4), (0, box, 0, 0.6)]
    rows += [(0, box, 0, 0.1)]  # A duplicate: it does not change the scores.
    fused = ojla.fuse_classes(*zip(*rows, strict=True), classes=3)
    assert fused.frames.tolist() == [0, 0, 1]
    x1 = 0.6**2 / (0.6**2 + 0.1**2)
    np.testing.assert_allclose(fused.boxes, [[x1, 0, 40 + x1, 40], distant_box, box], rtol=1e-6)
    np.testing.assert_allclose(fused.scores, [[0.6, 0, 0.2], [0, 0.5, 0], [0, 0.4, 0]])


def fuse_shifted_pair(shift, score):
    boxes = [[0, 0, 40, 40], [shift, 0, shift + 40, 40]]
    return ojla.fuse_classes([0, 0], boxes, [0, 1], [0.8, score], classes=2)


def test_fuse_classes_merges_duplicate_with_squared_score_weights():
    fused, x1 = fuse_shifted_pair(24, 0.4), 24 * 0.4**2 / (0.8**2 + 0.4**2)
    np.testing.assert_allclose(fused.boxes, [[x1, 0, x1 + 40, 40]], rtol=1e-6)
    np.testing.assert_allclose(fused.scores, [[0.8, 0.4]])


@pytest.mark.parametrize(("shift", "expected_score"), [(40, 0.7), (36, 0.679), (24, 0.234)])
def test_fuse_classes_retains_neighbour_and_reduces_its_score_with_overlap(shift, expected_score):
    fused = fuse_shifted_pair(shift, 0.7)
    np.testing.assert_allclose(fused.boxes, [[0, 0, 40, 40], [shift, 0, shift + 40, 40]])
    np.testing.assert_allclose(fused.scores, [[0.8, 0], [0, expected_score]], atol=1e-3)


def test_fuse_classes_accepts_zero_scores():
    fused = ojla.fuse_classes([0, 0], [[0, 0, 4, 4]] * 2, [0, 0], [0, 0], classes=2)
    assert np.isfinite(fused.boxes).all() and not fused.scores.any()


def test_invalid_shapes_and_labels_raise_value_error():
    with pytest.raises(ValueError, match="Expected boxes"):
        ojla.fuse_boxes(np.zeros((2, 4)), np.zeros((2, 3)))
    with pytest.raises(ValueError, match="labels must be from 0 to 1, not 2"):
        ojla.fuse_classes([0], [[0, 0, 1, 1]], [2], [0.5], classes=2)
