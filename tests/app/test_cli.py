"""The commands and argument checks that need no server."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pandas as pd
import pytest
import typer

from tubeflow.cli import app, main
from tubeflow.demo import get_demo_video_path
from tubeflow.errors import ConfigurationError

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """A function that runs a command line, and returns its status or error, and its output."""

    def run_command_line(command_line):
        monkeypatch.setattr(sys, "argv", ["tubeflow", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code or 0, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run_command_line
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def boxes_path(tmp_path):
    """One person who waves for 40 frames."""
    rows = [("clip.mp4", frame, frame, 10, frame + 50, 110, "wave", 0.9) for frame in range(40)]
    columns = ["video", "frame", "x1", "y1", "x2", "y2", "label", "score"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "boxes.csv", index=False)
    return tmp_path / "boxes.csv"


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "tubeflow", "detect", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {
        command_line.rpartition("|")[2].strip() for command_line in process.stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"numpy", "prefect", "torch"}


def test_worker_modules_import_neither_prefect_nor_torch():
    code = (
        "import sys, tubeflow.flows.runtime.dask_worker, tubeflow.tasks.stages.detection\n"
        "print({'prefect', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_parse(run_cli, name):
    examples = run_cli(f"{name} --help")[1].partition("Examples:")[2].strip().splitlines()
    assert examples
    for example in examples:
        _, command, *arguments = shlex.split(example, comments=True)
        assert command == name
        COMMANDS[name].make_context(name, arguments)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("detect nowhere", "There is no file or directory 'nowhere'"),
        ("detect . --model nothing", "neither a shipped model"),
        ("detect . --set link.speed=1", "Unknown setting 'link.speed'. Choose from labels, "),
        ("detect . --set flow=slow", "Unknown flow preset 'slow'"),
        ("detect . --set flow.warps=0", "Invalid value for flow.warps"),
        ("detect . --set link.m_best=0", "m_best must be a number from 1"),
        ("detect . --set fast", "KEY=VALUE"),
        ("extract nowhere", "There is no file or directory"),
        ("evaluate jhmdb --data nowhere", "does not exist"),
        ("evaluate jhmdb --data . --protocol mine", "Unknown --protocol 'mine'"),
        ("evaluate jhmdb --data . --model jhmdb --tubes t.csv", "only one of"),
        ("train jhmdb --data . --out /dev/null/model", "/dev/null is not a writable directory"),
        ("train jhmdb --data . --out m --set network.size=32", "use --preset paper"),
        ("train jhmdb --data . --out m --preset paper --set network.size=32", "is missing"),
        ("link nothing.csv", "nothing.csv"),
        ("serve --deployments nothing.yaml", "There is no file"),
        ("status", "There is no store"),
        ("reprocess", "There is no store"),
        ("render", "There is no store"),
    ],
)
def test_invalid_input_prints_a_short_message_and_creates_no_file(run_cli, command_line, message):
    error, _ = run_cli(command_line)
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not os.listdir()  # noqa: PTH208


@pytest.mark.parametrize("error_type", [ValueError, KeyError])
def test_unexpected_exception_propagates_with_its_traceback(
    run_cli, boxes_path, monkeypatch, error_type
):
    def raise_error(*arguments, **keywords):
        raise error_type("shapes do not match")

    monkeypatch.setattr("tubeflow.storage.foreign.read_detections", raise_error)
    with pytest.raises(error_type, match="shapes do not match") as raised:
        run_cli("link boxes.csv")
    assert raised.traceback[-1].name == "raise_error"


def test_debug_variable_shows_the_traceback_of_a_user_error(run_cli, monkeypatch):
    monkeypatch.setenv("TUBEFLOW_DEBUG", "1")
    with pytest.raises(ConfigurationError, match="nowhere"):
        run_cli("detect nowhere")


def test_linked_tubes_can_be_exported_and_evaluated(run_cli, boxes_path, tmp_path):
    assert run_cli("link boxes.csv --fps 20")[0] == 0
    (tube,) = pd.read_parquet("tubeflow-store/tubes").itertuples()
    assert (tube.label, tube.start_frame, tube.stop_frame, tube.stop_s) == ("wave", 0, 40, 2)
    assert "done      1" in run_cli("status")[1]

    assert run_cli("export truth.csv")[0] == 0
    (tmp_path / "clip.mp4").symlink_to(get_demo_video_path())
    for option in ("--tubes truth.csv", "--detections boxes.csv"):
        status, output = run_cli(f"evaluate truth.csv --data . {option}")
        assert status == 0
        assert "video-mAP     100.00    100.00" in output


def test_link_requires_replace_to_overwrite_rows(run_cli, boxes_path, tmp_path):
    run_cli("link boxes.csv")
    assert run_cli("link boxes.csv --set link.shortest_s=1")[0] == 0
    (tmp_path / "other.csv").write_text(boxes_path.read_text())
    (tmp_path / "golf.csv").write_text(boxes_path.read_text().replace("wave", "golf"))
    for command_line in ("link other.csv", "link golf.csv", "detect ."):
        assert "--replace" in run_cli(command_line)[0]
    assert run_cli("link golf.csv --replace")[0] == 0
    assert list(pd.read_parquet("tubeflow-store/tubes").label) == ["golf"]


def test_published_tubes_reproduce_the_published_map(run_cli, data, tmp_path):
    tubes = data / "detections/ojla-authors-ucf101-24-tubes.mat"
    assert run_cli(f"evaluate ucf101 --data '{data}/ucf101' --tubes '{tubes}'")[0] == 0
    (path,) = tmp_path.glob("tubeflow-store/reports/*/metrics.json")
    metrics = json.loads(path.read_text())
    map_values = [round(metrics["video_map"][key], 2) for key in ("0.2", "0.5", "0.75", "0.5:0.95")]
    assert map_values == [71.53, 40.07, 13.91, 17.90]
    assert (metrics["videos"], metrics["subset"]) == (910, False)
