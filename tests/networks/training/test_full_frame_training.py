"""The training of the chained paper's networks."""

from functools import partial

import numpy as np
import pytest
import torch

from tubeflow.errors import ModelError
from tubeflow.networks.options import NetworkOptions, PartsOptions, TrainingOptions
from tubeflow.networks.protocols import KeyFrameBatch
from tubeflow.networks.segmentation.fastnet import FastNet
from tubeflow.networks.training.chain_training import FullFrameTrainingJob
from tubeflow.networks.training.distributed import run_distributed
from tubeflow.networks.training.fastnet_training import fit_fastnet
from tubeflow.networks.training.training_loop import compute_learning_rate

create_small_options = partial(NetworkOptions, net="c3d", width=1 / 32, size=32)


def test_learning_rate_is_divided_by_ten_at_each_drop():
    schedule = TrainingOptions(learning_rate=1e-4, drops="2000+4000", steps=5000)
    rates = [compute_learning_rate(schedule, step) for step in (1, 2000, 2001, 4001)]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-5, 1e-6])


@pytest.fixture
def create_job(tmp_path):
    """A factory of training jobs on two frame stacks, one dark and one bright."""
    options, paths = create_small_options(), [tmp_path / "0.bin", tmp_path / "1.bin"]
    for label, path in enumerate(paths):
        frame_stack = np.random.default_rng(label).integers(
            16, size=(20, *options.frame_stack_shape), dtype="u1"
        )
        frame_stack[..., :6] += 200 * label
        frame_stack.tofile(path)

    def create(name, steps=5, **schedule):
        schedule = TrainingOptions(steps=steps, batch=4, **schedule)
        clips = np.array([[0, 0, 0], [1, 4, 1]])
        return FullFrameTrainingJob(
            paths, clips, 2, options, "consecutive", schedule, None, tmp_path / name
        )

    return create


def test_resumed_training_matches_uninterrupted_training(create_job, monkeypatch):
    monkeypatch.setattr("tubeflow.networks.training.training_loop._STEPS_PER_CHECKPOINT", 2)
    cpu, steps, create_job = torch.device("cpu"), [], partial(create_job, optimiser="sgd", drops=3)

    def interrupt_at_step_3(step, *_):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_job("interrupted.pt")(cpu, interrupt_at_step_3)
    resumed, resumed_losses = create_job("interrupted.pt")(cpu, lambda step, *_: steps.append(step))
    uninterrupted, losses = create_job("whole.pt")(cpu, None)
    assert steps == [3, 4, 5] and resumed_losses == losses
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_two_processes_split_each_batch_and_reduce_loss(create_job):
    chain, losses = run_distributed(create_job("two.pt", steps=40), 2, torch.device("cpu"), None)
    assert len(losses) == 40 and not torch.distributed.is_initialized()
    single_process_losses = create_job("one.pt", steps=1)(torch.device("cpu"), None)[1]
    assert losses[0] != single_process_losses[0]  # Rank 0 computes the loss of half of the batch.
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    assert not chain.training


def test_training_raises_when_loss_is_not_finite(create_job):
    with pytest.raises(ModelError, match="diverged"):
        create_job("diverged.pt", steps=30, learning_rate=1e12, optimiser="sgd")(
            torch.device("cpu"), None
        )


def test_fastnet_learns_to_segment_bright_torso(tmp_path):
    def read_sample(index):
        image = np.zeros((40, 40, 4), np.uint8)
        image[index : index + 16, 10:26] = 220, 220, 220, 1
        return image

    torch.manual_seed(0)
    network = FastNet(create_small_options(parts_size=32, parts_width=1 / 16))
    schedule = PartsOptions(steps=60, batch=4, learning_rate=1e-2)
    fit_fastnet(network, read_sample, 20, schedule, tmp_path / "fastnet.pt")
    sample = read_sample(9)
    predicted = network.segment_parts(KeyFrameBatch([sample[..., :3]]))[0] == 1
    expected = sample[..., 3] == 1
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.7
