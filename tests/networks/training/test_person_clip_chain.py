"""The structure and the training of the person-clip chain and the box head."""

import numpy as np
import pytest
import torch

from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH
from tubeflow.networks.classification.person_clip import crop_centre
from tubeflow.networks.classification.person_clip_streams import (
    OUTLINE_WIDTH,
    TRAVEL_WIDTH,
    build_person_clip_chain,
    initialize_rgb_link,
)
from tubeflow.networks.detection.box_regression import BoxHead
from tubeflow.networks.options import NetworkOptions, TrainingOptions
from tubeflow.networks.protocols import PersonClip
from tubeflow.networks.segmentation.body_parts import PART_NAMES
from tubeflow.networks.training.chain_training import augment_clip, fit_chain


def create_random_clips(seed, clip_count=4):
    rng = np.random.default_rng(seed)
    return PersonClip(
        rng.integers(16, size=(clip_count, 16, 40, 40), dtype=np.uint8),
        rng.integers(256, size=(clip_count, 16, 40, 40, 3), dtype=np.uint8),
        rng.standard_normal((clip_count, 2, APPEARANCE_WIDTH), np.float32),
        rng.random((clip_count, OUTLINE_WIDTH), np.float32),
        rng.random((clip_count, TRAVEL_WIDTH), np.float32),
    )


def create_batch(seed):
    return crop_centre(PersonClip(*map(torch.from_numpy, create_random_clips(seed))))


@pytest.fixture
def chain():
    torch.manual_seed(0)
    chain = build_person_clip_chain(3, NetworkOptions()).eval()
    for link in chain.nets:
        torch.nn.init.normal_(link.weight)
    return chain


@pytest.mark.parametrize(
    ("cue", "expected_changes"),
    [
        ("parts", [True, True, True]),
        ("flow", [False, True, True]),
        ("appearance", [False, False, True]),
    ],
)
def test_cue_affects_only_its_link_and_later_links(chain, cue, expected_changes):
    clips = create_batch(0)
    modified_clips = clips._replace(**{cue: getattr(create_batch(1), cue)})
    assert [
        not before.equal(after)
        for before, after in zip(chain(clips), chain(modified_clips), strict=True)
    ] == expected_changes


@pytest.mark.parametrize("fusion", ["chain", "concatenation"])
def test_initialize_rgb_link_adds_linear_logits(fusion):
    chain, clips = build_person_clip_chain(3, NetworkOptions(fusion=fusion)).eval(), create_batch(0)
    before, weights = chain(clips)[-1], torch.randn(3, APPEARANCE_WIDTH)
    initialize_rgb_link(chain, weights)
    logit_change = (chain(clips)[-1] - before)[:, :3]
    torch.testing.assert_close(logit_change, clips.appearance[:, 0] @ weights.T, atol=1e-2, rtol=0)


def test_last_link_backpropagates_to_first_stream(chain):
    chain(create_batch(0))[-1].sum().backward()
    assert chain.streams[0].body[0].weight.grad.abs().sum() > 0


def test_resumed_training_matches_uninterrupted_training(tmp_path, monkeypatch):
    monkeypatch.setattr("tubeflow.networks.training.training_loop._STEPS_PER_CHECKPOINT", 2)
    clips = [PersonClip(*fields) for fields in zip(*create_random_clips(0), strict=True)]

    def train_chain(checkpoint_name, on_step=None):
        torch.manual_seed(0)
        chain, schedule = (
            build_person_clip_chain(3, NetworkOptions()),
            TrainingOptions(steps=5, batch=4),
        )
        fit_chain(chain, clips, np.arange(4), schedule, tmp_path / checkpoint_name, on_step)
        return chain.state_dict()

    def interrupt_at_step_3(step, step_count, loss):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_chain("interrupted.pt", interrupt_at_step_3)
    steps = []
    resumed = train_chain("interrupted.pt", lambda step, *_: steps.append(step))
    assert steps == [3, 4, 5]
    torch.testing.assert_close(resumed, train_chain("uninterrupted.pt"), rtol=0, atol=0)


def test_augment_clip_flip_swaps_parts_and_negates_horizontal_flow():
    clip = PersonClip(*(field[0] for field in create_random_clips(0)))
    clip.parts[:] = PART_NAMES.index("left hand")
    clip.flow[:] = 150
    outcomes = set()
    for seed in range(12):
        parts, flow, *_ = augment_clip(clip, np.random.default_rng(seed))
        outcomes.add((PART_NAMES[parts[0, 0, 0]], *(flow[0, 0, 0] > 128)))
    assert outcomes == {("left hand", True, True, True), ("right hand", False, True, True)}


def test_box_head_learns_offset_despite_outliers():
    torch.manual_seed(0)
    queries, boxes = torch.randn(400, 256), torch.tensor([[100.0, 50, 140, 150]]).repeat(400, 1)
    expected_offset = torch.tensor([-8.0, -5, 8, 10])
    ground_truth_boxes = boxes + expected_offset
    ground_truth_boxes[:40] += 30
    head = BoxHead()
    head.fit_weights(queries, boxes, ground_truth_boxes)
    offsets = head.compute_offsets(torch.randn(50, 256), boxes[:50])
    assert (offsets - expected_offset).abs().mean() < 1.5
