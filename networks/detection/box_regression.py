"""Regression from the person detector's boxes to a data set's box convention."""

import torch
from torch import Tensor, nn

from tubeflow.networks.backbones.detr import QUERY_WIDTH

_RIDGE_PENALTY = 30.0


class BoxHead(nn.Linear):
    """Maps a query embedding to the offset of each edge, relative to the box's width or height."""

    def __init__(self) -> None:
        super().__init__(QUERY_WIDTH, 4)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def compute_offsets(self, queries: Tensor, boxes: Tensor) -> Tensor:
        """Return the offsets (N, 4), in pixels, to add to `boxes` (N, 4)."""
        return self(queries) * _compute_side_lengths(boxes)

    @torch.no_grad()
    def fit_weights(self, queries: Tensor, boxes: Tensor, ground_truth_boxes: Tensor) -> None:
        """Fit a ridge regression, reweighted toward least absolute error because of outliers.

        Args:
            queries: The detector's query embeddings (N, QUERY_WIDTH).
            boxes: The detected boxes (N, 4).
            ground_truth_boxes: The matched annotations (N, 4).
        """
        centre = queries.mean(0)
        x = torch.cat([queries - centre, torch.full_like(queries[:, :1], 100)], 1).double()
        penalty = _RIDGE_PENALTY * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        targets = (ground_truth_boxes - boxes) / _compute_side_lengths(boxes)
        for edge, target in enumerate(targets.double().T):
            error = target
            for _ in range(8):
                weighted = x.T / error.abs().clamp(min=0.02)
                solution = torch.linalg.solve(weighted @ x + penalty * 100, weighted @ target)
                error = target - x @ solution
            self.weight[edge] = solution[:-1]
            self.bias[edge] = 100 * solution[-1] - self.weight[edge] @ centre


def _compute_side_lengths(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
