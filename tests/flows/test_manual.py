"""The commands and queries of the README and the manual, run verbatim."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from tubeflow.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_commands(page):
    """Return the arguments of each `tubeflow ...` line in the page's code blocks."""
    text = page.read_text("utf-8")
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL) + re.findall(r"\n    (.*)", text)
    lines = [line for block in blocks for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tubeflow ")]


def run_command(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(
    "arguments", [arguments for page in PAGES for arguments in extract_commands(page)], ids=" ".join
)
def test_documented_command_parses(arguments):
    name, *command_arguments = arguments
    assert not get_command(app).commands[name].make_context(name, command_arguments).args


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_demo_prints_and_draws_tubes(prefect_api_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_command("demo")
    top_tube = pd.read_parquet("tubeflow-demo/tubes").nlargest(1, "score").iloc[0]
    assert re.search(rf"{top_tube.label} +{top_tube.score:.2f}", output)
    assert Path(re.search("Pictures: (.*)", output)[1]).stat().st_size > 10_000


def test_documented_commands_run_on_a_video_directory(
    prefect_api_url, clip_paths, short_clip_settings, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("videos").mkdir()
    shutil.copy(clip_paths[0], "videos/a.mp4")
    Path("boxes.csv").write_text(
        "frame,x1,y1,x2,y2,label,score\n"
        + "".join(f"{frame},5,5,50,90,wave,0.9\n" for frame in range(30))
    )
    set_options = (f"--set={setting}" for setting in short_clip_settings)
    run_command("detect", "videos", "--model=jhmdb", *set_options)

    # Commands that need a data set are tested separately, the clip has no golf tube, and the
    # ladder example needs decisions from the review page.
    for page in ("README.md", "docs/commands.md", "docs/reports.md"):
        for arguments in extract_commands(ROOT / page):
            if not re.search("--data|golf|ladder", shlex.join(arguments)):
                run_command(*arguments)
    (query,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    namespace = {}
    exec(query, namespace)

    assert set(namespace["tubes"].video) == {"a.mp4"}
    assert pd.read_parquet("linked/tubes").label.tolist() == ["wave"]
    assert len(list(Path("flow").glob("*/flow_x_*.jpg"))) == 4
    assert list(Path("tubeflow-store/renders").glob("*.mp4"))
