import numpy as np
import pytest
import torch

from tubeflow.networks.classification.multi_label_head import MultiLabelHead, average_over_time
from tubeflow.networks.training.multi_label_training import PartialLabels, compute_masked_loss

HEAD = MultiLabelHead(["stand", "sit", "wave"])


def compute_loss(logits, may_be_true, may_be_false):
    masks = (torch.tensor([row], dtype=torch.bool) for row in (may_be_true, may_be_false))
    labels = PartialLabels(*masks, torch.ones(1))
    return compute_masked_loss(logits, labels, torch.tensor(HEAD.is_posture))


def test_unlabelled_columns_get_no_gradient():
    logits = torch.tensor([[0.3, -1, 2, 0.5, 1]], requires_grad=True)
    compute_loss(logits, [1, 1, 1, 1, 1], [1, 1, 0, 1, 1]).backward()
    assert (logits.grad[0].abs() > 1e-6).tolist() == [False, False, True, False, False]


def test_loss_of_a_set_of_postures_is_that_of_their_summed_probability():
    loss = compute_loss(torch.zeros(1, 5), [1, 1, 1, 0, 1], [1] * 5)
    assert loss.item() == pytest.approx(-np.log(2 / 3))


def test_postures_exclude_each_other_and_other_labels_do_not():
    scores = HEAD.compute_probabilities(np.array([[9, 9, 9, 0, 9], [9, 0, 9, 0, -9]], np.float32))
    np.testing.assert_allclose(scores, [[0.5, 0.5, 1], [0, 0, 0]], atol=1e-3)


def test_average_over_time_falls_back_to_the_nearest_row():
    rows, times_s = np.array([[1.0], [3], [8]]), np.array([0, 0.5, 5])
    assert average_over_time(rows, times_s, -0.6, 0.6).ravel().tolist() == [2, 2, 8]
    assert average_over_time(rows, times_s, -1.2, -0.2).ravel().tolist() == [1, 1, 8]
