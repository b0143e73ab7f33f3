import numpy as np
import torch

from tubeflow.networks.segmentation.body_parts import (
    MIRRORED_PARTS,
    PART_COLOURS,
    PART_NAMES,
    draw_parts,
)
from tubeflow.networks.segmentation.pyramid_segmenter import compute_part_loss

RIGHT_JOINTS = {
    "shoulder": 80 + 60j,
    "elbow": 50 + 80j,
    "wrist": 20 + 100j,
    "hip": 85 + 130j,
    "knee": 80 + 180j,
    "ankle": 75 + 230j,
}


def test_draw_parts_draws_all_15_parts_symmetrically():
    joints = {"face": 100 + 25j}
    for joint, point in RIGHT_JOINTS.items():
        joints |= {f"right {joint}": point, f"left {joint}": 200 - point.conjugate()}
    parts = draw_parts([joints], 201, 260)
    assert set(parts.ravel()) == set(range(16))
    assert PART_NAMES[parts[100, 20]] == "right hand"
    mirrored = MIRRORED_PARTS[parts[:, ::-1]]
    for part in range(1, 16):
        centres = [np.argwhere(image == part).mean(0) for image in (parts, mirrored)]
        np.testing.assert_allclose(*centres, atol=3)


def test_part_colours_are_distinct():
    assert len({tuple(colour) for colour in PART_COLOURS}) == 16


def test_part_loss_accepts_any_allowed_part():
    def compute_loss(part):
        logits = 30.0 * torch.eye(16)[part].reshape(1, 16, 1, 1)
        return compute_part_loss(logits, torch.tensor([[[1 << 6 | 1 << 7]]])).item()

    assert max(compute_loss(6), compute_loss(7)) < 1e-4
    assert compute_loss(8) > 10
