"""Fits the two links of a `MultiLabelHead` to labels that each data set gives only in part."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tubeflow.networks.classification.multi_label_head import MultiLabelHead

_IMAGE_STEP_COUNT, _FLOW_STEP_COUNT = 700, 900
_BATCH_SIZE = 256
# The penalties on the RGB weights' distance from the labels' text, and on the flow link's weights.
_RGB_PENALTY = 0.04
_FLOW_WEIGHT_DECAY = 0.3


class PartialLabels(NamedTuple):
    """What is known of each row, for each column of the head's logits."""

    #: Whether the column may be true, and whether it may be false. Postures have only the first.
    may_be_true: Tensor
    may_be_false: Tensor
    #: How often the row is drawn.
    weights: Tensor


def compute_masked_loss(logits: Tensor, labels: PartialLabels, is_posture: Tensor) -> Tensor:
    """Return the negative log probability (N,) of all that the labels allow. Unknowns cost 0."""
    postures = logits[..., is_posture]
    allowed = postures.masked_fill(~labels.may_be_true[:, is_posture], -1e4)
    is_known = labels.may_be_true != labels.may_be_false
    targets = labels.may_be_true.float().expand_as(logits)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (
        postures.logsumexp(-1) - allowed.logsumexp(-1) + (losses * (is_known & ~is_posture)).sum(-1)
    )


def fit_image_link(
    head: MultiLabelHead, features: Tensor, labels: PartialLabels, text_weights: Tensor
) -> None:
    """Fit to pose and image features (N, D), starting from weights for the labels' text."""
    link = head.image_link
    link.standardizer.fit_statistics(features)
    link.rgb.weight.data.copy_(text_weights)

    def compute_loss(rows: Tensor, batch_labels: PartialLabels) -> Tensor:
        loss = compute_masked_loss(
            link(features[rows]), batch_labels, torch.tensor(head.is_posture)
        )
        return loss.mean() + _RGB_PENALTY * (link.rgb.weight - text_weights).square().sum()

    groups = [
        {"params": [link.rgb.weight], "lr": 3e-3, "weight_decay": 0},
        {"params": [link.rgb.bias], "lr": 5e-2, "weight_decay": 0},
        {"params": link.pose.parameters(), "lr": 1e-2, "weight_decay": 0.1},
    ]
    _run_steps(link, groups, compute_loss, labels, _IMAGE_STEP_COUNT)


def fit_flow_link(
    head: MultiLabelHead, contexts: Tensor, image_logits: Tensor, labels: PartialLabels
) -> None:
    """Fit to the output of `build_contexts`, whose image logits must come from held-out folds."""
    link = head.flow_link
    link.standardizer.fit_statistics(contexts)

    def compute_loss(rows: Tensor, batch_labels: PartialLabels) -> Tensor:
        logits = link(contexts[rows], image_logits[rows])
        return compute_masked_loss(logits, batch_labels, torch.tensor(head.is_posture)).mean()

    groups = [{"params": link.parameters(), "lr": 4e-3, "weight_decay": _FLOW_WEIGHT_DECAY}]
    _run_steps(link, groups, compute_loss, labels, _FLOW_STEP_COUNT)


def _run_steps(
    link: torch.nn.Module,
    groups: list[dict],
    compute_loss: Callable[[Tensor, PartialLabels], Tensor],
    labels: PartialLabels,
    step_count: int,
) -> None:
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    link.train()
    for rows in torch.multinomial(labels.weights, step_count * _BATCH_SIZE, True).split(
        _BATCH_SIZE
    ):
        optimizer.zero_grad()
        compute_loss(rows, PartialLabels(*(field[rows] for field in labels))).backward()
        optimizer.step()
        schedule.step()
    link.eval()
