"""The chained paper's ablation tables as grids of settings, and their Markdown and CSV output."""

import logging
import math
from collections.abc import Mapping, Sequence
from itertools import permutations, product
from pathlib import Path
from typing import Any

import pandas as pd

from tubeflow.errors import ConfigurationError
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.tasks.config.settings import Settings

logger = logging.getLogger(__name__)

#: The KEY=VALUE setting overrides of one table row.
type RowOverrides = tuple[str, ...]
MAX_GRID_POINTS = 1_000

_BASELINE, _TRUE_PARTS = "network.fusion=concatenation", "network.true_parts=true"
_MULTI_GRANULAR = "network.sampling=consecutive+alternate+scattered"
#: Maps a table's name to its number in the paper and its rows.
TABLES: dict[str, tuple[int, dict[str, RowOverrides]]] = {
    "streams": (1, {
        **{name: (f"network.streams={name}",) for name in ("rgb", "flow", "pose")},
        "flow+rgb, baseline": ("network.streams=flow+rgb", _BASELINE),
        "flow+rgb, chained": ("network.streams=flow+rgb",),
        "all three, baseline": (_BASELINE,),
        "all three, chained": (),
    }),
    "order": (4, {
        order: (f"network.streams={order}",)
        for order in map("+".join, permutations(("pose", "flow", "rgb")))
    }),
    "links": (5, {"chained": ()}),
    "fusion": (6, {layer: (f"network.fuse_at={layer}",) for layer in ("fc6", "fc7")}),
    "length": (7, {
        f"rgb, {frame_count} frames": ("network.streams=rgb", f"network.frames={frame_count}")
        for frame_count in (4, 8, 12, 16)
    }),
    "granularity": (1, {"chained": (), "chained, multi-granular": (_MULTI_GRANULAR,)}),
    "truth": (1, {
        "pose, true parts": ("network.streams=pose", _TRUE_PARTS),
        "baseline, true parts": (_BASELINE, _TRUE_PARTS),
        "chained, true parts": (_TRUE_PARTS,),
    }),
}  # fmt: skip
# The other tables require the capability "configurable_streams".
_COMMON_TABLES = ("streams", "order", "links")
_DEFAULT_TABLES = (*_COMMON_TABLES, "fusion", "length")


def plan_tables(
    table_names: Sequence[str], grid: Sequence[str], setting_overrides: list[str]
) -> dict[str, dict[str, Settings]]:
    """Return the settings of every row, by table name and row name.

    Args:
        table_names: Keys of `TABLES`. If `grid` is empty too, the default tables are used.
        grid: KEY=A,B axes, whose Cartesian product forms the table "grid".
        setting_overrides: KEY=VALUE overrides for every row.

    Raises:
        ConfigurationError: A table or setting is invalid, or the grid mixes architectures.
    """
    architecture = get_architecture(Settings.parse_overrides(setting_overrides).network)
    supports_all_tables = "configurable_streams" in architecture.capabilities
    supported_names = tuple(TABLES) if supports_all_tables else _COMMON_TABLES
    for name in table_names:
        if name not in supported_names:
            remedy = "" if supports_all_tables else ", or add --preset paper for the others"
            raise ConfigurationError(
                f"Unknown --table {name!r}. Choose from {', '.join(supported_names)}{remedy}."
            )
    if not table_names and not grid:
        table_names = [name for name in _DEFAULT_TABLES if name in supported_names]
    overrides_by_table = {name: TABLES[name][1] for name in table_names}
    if grid:
        overrides_by_table["grid"] = _expand_grid(grid)
    tables = {
        table_name: {
            row_name: Settings.parse_overrides([*setting_overrides, *overrides])
            for row_name, overrides in rows.items()
        }
        for table_name, rows in overrides_by_table.items()
    }
    for row_name, settings in tables.get("grid", {}).items():
        if get_architecture(settings.network).name != architecture.name:
            raise ConfigurationError(
                f"The grid point {row_name!r} needs another --preset. Run one grid per preset."
            )
    return tables


def build_result_rows(
    tables: Mapping[str, Mapping[str, Settings]], results: Mapping[Settings, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Return rows of `table`, `row`, and `video` and `clip` accuracy in percent.

    Args:
        results: The output of `compute_accuracies` by settings. A missing entry gives None.
    """
    rows = []
    for table_name, points in tables.items():
        for row_name, settings in points.items():
            result = results.get(settings, {})
            if table_name == "links" and result:
                for link_name, accuracy in result["link_accuracy"].items():
                    rows.append({"table": "links", "row": f"after {link_name}", "video": accuracy})
            else:
                accuracies = {"video": result.get("accuracy"), "clip": result.get("clip_accuracy")}
                rows.append({"table": table_name, "row": row_name, **accuracies})
    return rows


def write_tables(rows: list[dict[str, Any]], title: str, output_directory: Path) -> Path:
    """Write results.csv and tables.md, log the Markdown, and return the path of tables.md."""
    results = pd.DataFrame(rows, columns=["table", "row", "video", "clip"])
    csv_text = results.to_csv(index=False, float_format="%.2f")
    write_text_atomically(output_directory / "results.csv", csv_text)
    lines = [f"# {title}"]
    for table_name, table in results.groupby("table", sort=False):
        citation = f" (the paper's table {TABLES[table_name][0]})" if table_name in TABLES else ""
        lines += ["", f"## {table_name}{citation}", "", "| | Video accuracy | Clip accuracy |"]
        lines.append("| --- | --- | --- |")
        for _, row_name, *accuracies in table.itertuples(index=False):
            cells = ("" if pd.isna(value) else f"{value:.1f}" for value in accuracies)
            lines.append(f"| `{row_name}` | {' | '.join(cells)} |")
    path, markdown = output_directory / "tables.md", "\n".join(lines) + "\n"
    write_text_atomically(path, markdown)
    logger.info("%s\nTables: %s", markdown, path)
    return path


def _expand_grid(grid: Sequence[str]) -> dict[str, RowOverrides]:
    axes = []
    for axis in grid:
        key, _, value_list = axis.partition("=")
        values = [value.strip() for value in value_list.split(",")]
        if not all(values):
            raise ConfigurationError(
                f"--grid {axis!r} is invalid. Expected KEY=A,B, such as training.seed=0,1,2."
            )
        axes.append([f"{key.strip()}={value}" for value in values])
    if (point_count := math.prod(map(len, axes))) > MAX_GRID_POINTS:
        raise ConfigurationError(
            f"--grid has {point_count:,} points; the maximum is {MAX_GRID_POINTS:,}. "
            "Split it into several runs."
        )
    return {" ".join(overrides): overrides for overrides in product(*axes)}
