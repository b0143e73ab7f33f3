import logging

import pytest

from tubeflow.errors import ConfigurationError
from tubeflow.tasks.config.presets import PRESETS
from tubeflow.tasks.evaluation.ablation_grid import build_result_rows, plan_tables, write_tables


def test_paper_tables_share_settings_between_rows():
    tables = plan_tables([], [], PRESETS["paper"])
    assert {name: len(rows) for name, rows in tables.items()} == {
        "streams": 7, "order": 6, "links": 1, "fusion": 2, "length": 4,
    }  # fmt: skip
    assert len({point for rows in tables.values() for point in rows.values()}) == 16


def test_grid_is_cartesian_product_of_axes():
    tables = plan_tables([], ["training.seed=0,1", "network.streams=rgb,pose+flow"], [])
    assert list(tables) == ["grid"] and len(tables["grid"]) == 4


@pytest.mark.parametrize(
    ("table_names", "grid", "message"),
    [
        (["fusion"], [], "add --preset paper"),
        ([], ["training.seed"], "KEY=A,B"),
        ([], ["network.frames=8"], "network.frames does not apply"),
        ([], ["network.streams=rgb+rgb"], "distinct names"),
        ([], ["network.net=light,c3d"], "'network.net=c3d' needs another --preset"),
    ],
)
def test_plan_tables_rejects_invalid_arguments(table_names, grid, message):
    with pytest.raises(ConfigurationError, match=message):
        plan_tables(table_names, grid, [])


def test_write_tables_logs_markdown_and_leaves_failed_row_empty(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tubeflow")
    tables = plan_tables([], ["training.seed=0,1"], [])
    results = {tables["grid"]["training.seed=0"]: {"accuracy": 50, "clip_accuracy": 25}}
    path = write_tables(build_result_rows(tables, results), "Seeds", tmp_path)
    markdown = path.read_text()
    assert "| `training.seed=0` | 50.0 | 25.0 |\n| `training.seed=1` |  |  |" in markdown
    assert caplog.messages == [f"{markdown}\nTables: {path}"]
