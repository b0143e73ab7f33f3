"""The training loop of all networks. Each step is seeded, so resuming gives the same weights."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tubeflow.errors import ModelError
from tubeflow.networks.options import Schedule

#: Called after each step with the completed step count, the total step count and the loss.
type StepCallback = Callable[[int, int, float], None]
type LossFunction = Callable[[np.random.Generator], Tensor]

_STEPS_PER_CHECKPOINT = 100
_SGD_MOMENTUM = 0.9
_WARMUP_FRACTION = 0.04


class _LossModule(nn.Module):
    """Exposes a loss function as a forward pass, which `DistributedDataParallel` requires."""

    def __init__(self, module: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.module, self.forward = module, compute_loss


def compute_learning_rate(schedule: Schedule, step: int) -> float:
    """Return the learning rate at the 1-based `step`: step decay, or warm-up and cosine decay."""
    if schedule.drops:
        return schedule.learning_rate / 10 ** sum(step > drop for drop in schedule.drops)
    fraction = step / (schedule.steps + 1)
    cosine_decay = (1 + math.cos(math.pi * fraction)) / 2
    return schedule.learning_rate * min(fraction / _WARMUP_FRACTION, cosine_decay)


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the process count, or (0, 1) outside a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def run_training_loop(
    module: nn.Module,
    compute_loss: LossFunction,
    schedule: Schedule,
    checkpoint_path: Path,
    on_step: StepCallback | None = None,
) -> list[float]:
    """Train `module` in place, and leave it in evaluation mode.

    Args:
        compute_loss: Returns the loss of one batch. It must draw the batch and its augmentation
            from the generator that it receives. All processes of a group receive the same
            generator, and their gradients are averaged.
        checkpoint_path: Written periodically. Training resumes from it if it exists.

    Returns:
        The loss of every step, including the steps restored from the checkpoint.

    Raises:
        ModelError: The loss is not finite.
    """
    parameters, weight_decay = list(module.parameters()), schedule.weight_decay
    optimizer = (
        torch.optim.SGD(parameters, momentum=_SGD_MOMENTUM, weight_decay=weight_decay)
        if schedule.optimiser == "sgd"
        else torch.optim.AdamW(parameters, weight_decay=weight_decay)
    )
    losses: list[float] = []
    if checkpoint_path.exists():
        state = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
        module.load_state_dict(state["module"])
        optimizer.load_state_dict(state["optimiser"])
        losses = state["losses"]

    rank, world_size = get_rank_and_world_size()
    loss_module: nn.Module = _LossModule(module.train(), compute_loss)
    if world_size > 1:
        loss_module = DistributedDataParallel(loss_module)
    use_bfloat16 = parameters[0].is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for step in range(len(losses) + 1, schedule.steps + 1):
            optimizer.param_groups[0]["lr"] = compute_learning_rate(schedule, step)
            rng = np.random.default_rng([schedule.seed, step])
            torch.manual_seed(rng.integers(2**32) + rank)
            with torch.autocast("cuda", torch.bfloat16) if use_bfloat16 else nullcontext():
                loss = loss_module(rng)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise ModelError(
                    f"Training diverged: the loss is {losses[-1]} at step {step} with "
                    f"learning_rate={schedule.learning_rate:g}. Lower the learning rate."
                )
            if rank == 0 and (step % _STEPS_PER_CHECKPOINT == 0 or step == schedule.steps):
                state = {"module": module.state_dict(), "optimiser": optimizer.state_dict()}
                temporary_path = checkpoint_path.with_suffix(".partial")
                torch.save({**state, "losses": losses}, temporary_path)
                temporary_path.replace(checkpoint_path)
            if on_step:
                on_step(step, schedule.steps, losses[-1])
    module.eval()
    return losses
