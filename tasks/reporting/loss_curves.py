"""Training losses, as a table and a plot in the model's directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.tasks.reporting.templating import render_template

_MAX_POINT_COUNT = 200


def write_loss_curves(losses: Mapping[str, Sequence[float]], output_directory: Path) -> None:
    """Write losses.csv and losses.svg.

    Args:
        losses: The loss at every step, by network name.
        output_directory: An existing directory.
    """
    rows = [(name, *row) for name, values in losses.items() for row in enumerate(values, 1)]
    table = pd.DataFrame(rows, columns=["network", "step", "loss"])
    csv_text = table.to_csv(index=False, float_format="%.5g")
    write_text_atomically(output_directory / "losses.csv", csv_text)
    curves = [_build_curve(name, values) for name, values in losses.items()]
    svg_text = render_template("losses.svg", {"curves": curves})
    write_text_atomically(output_directory / "losses.svg", svg_text)


def _build_curve(network_name: str, losses: Sequence[float]) -> dict[str, Any]:
    """Average the losses in bins, and scale the means to a plot of 400 x 100 units."""
    bins = np.array_split(losses, min(len(losses), _MAX_POINT_COUNT))
    means = np.array([values.mean() for values in bins])
    xs = np.linspace(0, 400, len(means))
    ys = 100 * (means.max() - means) / (np.ptp(means) or 1)
    return {
        "name": network_name,
        "step_count": len(losses),
        "min_loss": means.min(),
        "max_loss": means.max(),
        "points": " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)),
    }
