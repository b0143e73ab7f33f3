"""The command line. Each command imports what it needs, so that --help starts quickly.

A command that runs a flow validates its arguments first, so invalid input starts no server.
Its parameters have the names of the flow's parameters.
"""

import logging
import os
import signal
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tubeflow import cli_options as options
from tubeflow import flows, retrieval_commands
from tubeflow.errors import TubeflowError
from tubeflow.flows import DEFAULT_STORE
from tubeflow.logging_config import configure_logging

app = typer.Typer(
    help="Find who does what, where and when in collections of video. Start with `tubeflow demo`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback()
def _initialize_logging() -> None:
    configure_logging(logging.INFO)


def _register_command(*examples: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a command under the first word of its examples, which its help text lists."""
    example_lines = "\n".join(f"  tubeflow {example}" for example in examples)
    register = app.command(examples[0].split()[0], epilog=f"\b\nExamples:\n{example_lines}")

    def register_with_locations(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            command(**{name: _parse_locations(name, value) for name, value in arguments.items()})

        return register(run_command)

    return register_with_locations


def _parse_locations(name: str, value: Any) -> Any:
    """Convert the arguments that take URLs to locations, and reject a URL in any other path."""
    from tubeflow.storage.filesystem import parse_location, require_local_path

    if name == "paths":
        return [parse_location(path) if path else path for path in value]
    if not isinstance(value, Path):
        return value
    return parse_location(value) if name in ("store", "data") else require_local_path(value, name)


@_register_command("demo")
def run_demo(store: options.StoreDirectory = Path("tubeflow-demo")) -> None:
    """Run the whole pipeline on a bundled clip."""
    from tubeflow.demo import get_demo_video_path, print_demo_results

    summary = _run_flow("detect", paths=[get_demo_video_path()], store=store, replace=False)
    print_demo_results(store, summary.report)


@_register_command(
    "detect videos/",
    "detect a.mp4 b.mov --store results --model models/mine",
    'detect videos/ --labels "riding a bicycle,walking" --store street',
    "detect street.mp4 --person-boxes tracks.csv",
    "detect videos/ --set link=paper    # links again, and computes nothing else",
)
def run_detect(
    paths: options.Paths,
    store: options.StoreDirectory = DEFAULT_STORE,
    model: options.Model = None,
    labels: options.TextLabels = None,
    person_boxes: Annotated[
        str | None,
        Option(
            metavar="FILE", help='Your own person detections or tracks. "" restores the model\'s.'
        ),
    ] = None,
    settings: options.SettingOverrides = None,
    keep_cues: options.KeepCues = None,
    replace: options.Replace = False,
    prune: options.Prune = False,
    workers: options.WorkerCount = None,
    scheduler: options.SchedulerAddress = None,
) -> None:
    """Find the action tubes of videos that are new or changed."""
    parameters = locals().copy()
    from tubeflow.storage.store import Store
    from tubeflow.tasks.config.box_sources import resolve_box_file
    from tubeflow.tasks.config.labels import RequestedLabels
    from tubeflow.tasks.config.run_config import RunConfig

    _validate_paths(paths)
    resolve_box_file(person_boxes)
    RunConfig.load_for_store(
        Store.open_existing(store), model, settings or [], replace=replace,
        requested_labels=RequestedLabels.parse_labels(labels),
    )  # fmt: skip
    _run_flow("detect", **parameters)


@_register_command(
    "reprocess",
    'reprocess --labels "juggling,walking" --replace    # decodes nothing',
    "reprocess --replace    # after an upgrade",
)
def run_reprocess(
    store: options.StoreDirectory = DEFAULT_STORE,
    model: options.Model = None,
    labels: options.TextLabels = None,
    settings: options.SettingOverrides = None,
    replace: options.Replace = False,
    prune: options.Prune = False,
    workers: options.WorkerCount = None,
    scheduler: options.SchedulerAddress = None,
) -> None:
    """Bring a store up to date with its videos and directories."""
    parameters = locals().copy()
    from tubeflow.storage.store import Store
    from tubeflow.tasks.config.labels import RequestedLabels
    from tubeflow.tasks.config.run_config import RunConfig

    RunConfig.load_for_store(
        Store(store), model, settings or [], replace=replace,
        requested_labels=RequestedLabels.parse_labels(labels),
    )  # fmt: skip
    _run_flow("reprocess", **parameters)


@_register_command(
    "stream rtsp://192.0.2.1/live --store door", "stream camera:0", "stream clip.mp4"
)
def run_stream(
    source: Annotated[
        str, Argument(metavar="URL|DEVICE", help="An RTSP or HTTP URL, camera:DEVICE, or a video.")
    ],
    store: Annotated[
        Path | None, Option(metavar="DIR|URL", help="Commit finished tubes to this store.")
    ] = None,
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The source's name in the store.")
    ] = "stream",
    model: options.Model = None,
    labels: options.TextLabels = None,
    settings: options.SettingOverrides = None,
    max_lag: Annotated[
        float, Option(metavar="S", help="Drop a frame that has waited this long. inf drops none.")
    ] = 1.0,
) -> None:
    """Print the tube events of a live source as JSON lines, until Ctrl-C."""
    from tubeflow.stream_command import print_stream_events

    print_stream_events(
        source, store=store, name=name, model=model, labels=labels, settings=settings or [],
        max_lag_s=max_lag,
    )  # fmt: skip


@_register_command(
    "evaluate jhmdb --data data/jhmdb",
    "evaluate ucf101 --data data/ucf101 --available-only",
    "evaluate hmdb51 --data data/hmdb51 --model 'models/hmdb51-{split}' --all-splits",
    "evaluate ucf101 --data data/ucf101 --tubes tubes.csv --protocol act",
    "evaluate ava --data data/ava --detections predictions.csv",
)
def run_evaluate(
    dataset: options.DatasetName,
    data: options.DataDirectory,
    store: options.StoreDirectory = DEFAULT_STORE,
    split: options.Split = 1,
    protocol: Annotated[str, Option(metavar="NAME", help="ojla, act or multisports.")] = "ojla",
    available_only: options.AvailableOnly = False,
    model: options.Model = None,
    text_only: Annotated[
        bool, Option("--text-only", help="Score every class from its name alone.")
    ] = False,
    task: Annotated[
        str | None, Option(metavar="NAME", help="detection, classification or temporal.")
    ] = None,
    all_splits: Annotated[
        bool, Option("--all-splits", help="The mean of three splits, with {split} in --model.")
    ] = False,
    tubes: Annotated[Path | None, Option(help="Score these tubes. No video is needed.")] = None,
    detections: Annotated[Path | None, Option(help="Link these boxes, and score them.")] = None,
    settings: options.SettingOverrides = None,
    keep_cues: options.KeepCues = None,
    replace: options.Replace = False,
    workers: options.WorkerCount = None,
    scheduler: options.SchedulerAddress = None,
    validation_fold: options.ValidationFold = None,
) -> None:
    """Score a model, or imported tubes, by video-AP and frame-AP."""
    parameters = locals().copy()
    from tubeflow.storage.store import Store
    from tubeflow.tasks.evaluation.benchmark import Benchmark, validate_single_source
    from tubeflow.tasks.evaluation.detection_metrics import evaluate_imported_results
    from tubeflow.tasks.evaluation.model_selection import (
        select_classification_config,
        select_detection_config,
    )

    validate_single_source(model, text_only, tubes, detections)
    requires_video_files = not (tubes or detections)
    benchmark = Benchmark.load_test_split(
        dataset, data, split, protocol, available_only, requires_video_files, validation_fold
    )
    task = benchmark.resolve_task(task, requires_video_files, text_only, all_splits)
    if task != "detection":
        select_classification_config(benchmark, task, model, settings or [])
        _run_flow("evaluate", **parameters)
    elif requires_video_files:
        existing_store = Store.open_existing(store)
        select_detection_config(
            benchmark, existing_store, model, settings or [], replace, text_only
        )
        _run_flow("evaluate", **parameters)
    else:
        evaluate_imported_results(benchmark, store, tubes, detections, settings or [])


@_register_command(
    "train ucf101 --data data/ucf101 --out models/ucf101",
    "train annotations.xml --data videos/ --out models/mine --set training.steps=1000",
    "train jhmdb --data data/jhmdb --out models/paper --preset paper",
)
def run_train(
    dataset: options.DatasetName,
    data: options.DataDirectory,
    out: Annotated[Path, Option(metavar="DIR", help="The output directory for the model.")],
    store: options.StoreDirectory = DEFAULT_STORE,
    split: options.Split = 1,
    preset: options.Preset = "default",
    available_only: options.AvailableOnly = False,
    settings: options.SettingOverrides = None,
    replace: options.Replace = False,
    workers: options.WorkerCount = None,
    scheduler: options.SchedulerAddress = None,
    validation_fold: options.ValidationFold = None,
) -> None:
    """Train a model on a data set."""
    parameters = locals().copy()
    from tubeflow.tasks.config.presets import apply_preset
    from tubeflow.tasks.evaluation.training_split import load_training_split

    apply_preset(preset, None, settings or [])  # before the data set is read, which is slower
    loaded_dataset, _ = load_training_split(
        dataset, data, split, available_only, out, replace, validation_fold
    )
    apply_preset(preset, loaded_dataset, settings or [])
    _run_flow("train", **parameters)


@_register_command(
    "ablate jhmdb --data data/jhmdb --table streams --table order",
    "ablate jhmdb --data data/jhmdb --preset paper --grid network.net=c3d,c3d-small,tsn",
)
def run_ablate(
    dataset: options.DatasetName,
    data: options.DataDirectory,
    store: options.StoreDirectory = DEFAULT_STORE,
    split: options.Split = 1,
    preset: options.Preset = "default",
    tables: Annotated[
        list[str] | None,
        Option(
            "--table",
            metavar="NAME",
            help="streams, order, links, fusion, length, granularity or truth.",
        ),
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="An axis of a custom table. May be repeated."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME|DIR", help="The person detector for preset default.")
    ] = None,
    available_only: options.AvailableOnly = False,
    settings: options.SettingOverrides = None,
    workers: options.WorkerCount = None,
    scheduler: options.SchedulerAddress = None,
    validation_fold: options.ValidationFold = None,
    test: Annotated[
        bool, Option("--test", help="Score the test videos, instead of validation fold 1.")
    ] = False,
) -> None:
    """Train a chain for each row of the paper's tables, and compare their accuracy."""
    parameters = locals().copy()
    from tubeflow.tasks.evaluation.ablation_plan import AblationPlan

    AblationPlan.build_plan(
        dataset, data, split, preset, tables or [], grid or [], model, available_only,
        settings or [], validation_fold, test,
    )  # fmt: skip
    _run_flow("ablate", **parameters)


@_register_command(
    "link boxes.csv --fps 30 --store linked", "link det/det.txt --set link.labels=one"
)
def run_link(
    detections: Annotated[Path, Argument(help="Parquet, CSV, MOT text, or a YOWO directory.")],
    store: options.StoreDirectory = DEFAULT_STORE,
    fps: Annotated[
        float | None,
        Option(metavar="N", min=0.001, help="The frame rate. By default the file's, or else 25."),
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B", help="The names of the file's classes, in order.")
    ] = None,
    settings: options.SettingOverrides = None,
    replace: options.Replace = False,
) -> None:
    """Link any detector's boxes into tubes."""
    from tubeflow.tasks.inference.file_linking import link_file

    labels = [name.strip() for name in classes.split(",")] if classes else None
    link_file(detections, store, labels, fps, settings or [], replace)


@_register_command(
    "extract videos/ --size 256",
    "extract videos/ --denseflow flow/ --bound 20 --set flow=opencv",
)
def run_extract(
    paths: options.Paths,
    store: options.StoreDirectory = DEFAULT_STORE,
    size: Annotated[
        int | None,
        Option(
            metavar="N", help="The shorter side. By default 240; with --denseflow, the video's."
        ),
    ] = None,
    denseflow: Annotated[
        Path | None, Option(metavar="DIR", help="Write flow here as denseflow's JPEGs instead.")
    ] = None,
    bound: Annotated[int, Option(metavar="N", help="The JPEGs' largest motion, in pixels.")] = 32,
    settings: options.SettingOverrides = None,
    replace: options.Replace = False,
    workers: options.WorkerCount = None,
    scheduler: options.SchedulerAddress = None,
) -> None:
    """Compute only optical flow and body parts."""
    parameters = locals().copy()
    from tubeflow.tasks.config.settings import Settings

    _validate_paths(paths)
    Settings.parse_overrides(settings or [])
    _run_flow("extract", **parameters)


@_register_command(
    "render", "render a.mp4 --flow --parts", "render --clips --label golf --min-score 0.5"
)
def run_render(
    videos: options.StoredVideos = None,
    store: options.StoreDirectory = DEFAULT_STORE,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default STORE/renders.")] = None,
    labels: options.LabelFilter = None,
    min_score: Annotated[
        float | None, Option(metavar="S", help="By default half of each video's best score.")
    ] = None,
    flow: Annotated[bool, Option("--flow", help="Show the optical flow alongside.")] = False,
    parts: Annotated[bool, Option("--parts", help="Show the body parts alongside.")] = False,
    clips: Annotated[bool, Option("--clips", help="Cut out one clip for each tube.")] = False,
) -> None:
    """Draw stored tubes on their videos, as MP4."""
    from tubeflow.storage.store.queries import open_snapshot
    from tubeflow.tasks.reporting.video_rendering import render_videos

    for path in render_videos(
        open_snapshot(store, videos), out, videos=videos or (), labels=labels or (),
        min_score=min_score, cues=["flow"] * flow + ["parts"] * parts, clips=clips,
    ):  # fmt: skip
        print(path)


@_register_command(
    "export tubes.csv --min-score 0.3", "export cvat/ a.mp4 b.mp4", "export tracks/ --format mot"
)
def run_export(
    out: Annotated[
        Path,
        Argument(help="A .csv, .parquet, CVAT .xml or MOT .txt file, or a directory."),
    ],
    videos: options.StoredVideos = None,
    store: options.StoreDirectory = DEFAULT_STORE,
    labels: options.LabelFilter = None,
    min_score: Annotated[float, Option(metavar="S", help="Omit tubes with a lower score.")] = 0.0,
    replace: options.Replace = False,
    format_name: Annotated[
        str | None,
        Option(
            "--format",
            metavar="NAME",
            help="csv, parquet, cvat, mot, ava or fiftyone. By default from the suffix, or cvat.",
        ),
    ] = None,
    label_map: Annotated[
        Path | None, Option(metavar="FILE", help="For ava, the .pbtxt file with the class IDs.")
    ] = None,
) -> None:
    """Write stored results for a spreadsheet, CVAT, FiftyOne or an evaluator."""
    from tubeflow.storage.exports.exporters import export_tubes
    from tubeflow.storage.store.queries import open_snapshot

    paths = export_tubes(
        open_snapshot(store, videos), out,
        videos=videos or (), labels=labels or (), min_score=min_score, replace=replace,
        format_name=format_name, label_map_path=label_map,
    )  # fmt: skip
    print(*paths, sep="\n")


_register_command(
    'search "riding a horse" --limit 5', "search --like yard.mp4 --at 1:15 --format csv"
)(retrieval_commands.run_search)
_register_command(
    'review --query "climbing a ladder"', "review --label climb --uncertain --limit 20"
)(retrieval_commands.run_review)
_register_command(
    "finetune examples.csv --out models/mine",
    "finetune examples.csv review.csv --out models/mine --replace",
    "finetune annotations.xml --data videos/ --out models/mine",
)(retrieval_commands.run_finetune)


@_register_command("status --store results")
def run_status(store: options.StoreDirectory = DEFAULT_STORE) -> None:
    """Show a store's done, stale and failed videos, and its disk usage."""
    from tubeflow.storage.store import Store
    from tubeflow.tasks.reporting.store_status import format_store_status

    print(format_store_status(Store(store)))


@_register_command("serve", "serve --port 4300 --deployments my-prefect.yaml")
def run_serve(
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="0 selects a free port.")
    ] = 4200,
    deployments: Annotated[
        Path | None, Option(metavar="FILE", help="A prefect.yaml to apply instead of the default.")
    ] = None,
    retention_days: Annotated[
        float,
        Option(min=0, max=36_500, metavar="N", help="Delete older tubeflow runs. 0 keeps them."),
    ] = flows.DEFAULT_RETENTION_DAYS,
) -> None:
    """Run deployments and schedules, until Ctrl-C.

    Starts a Prefect server on this machine only, unless PREFECT_API_URL names one.
    """
    from tubeflow.flows.deployments import DEFAULT_DEPLOYMENTS_PATH, serve_deployments

    serve_deployments(port, deployments or DEFAULT_DEPLOYMENTS_PATH, retention_days)


def _validate_paths(paths: list[str]) -> None:
    from tubeflow.storage.store.video_discovery import resolve_input_location

    for path in paths:
        resolve_input_location(path)


def _run_flow(flow_name: str, **parameters: Any) -> Any:
    from tubeflow.flows.runtime.command_run import run_flow_as_command

    return run_flow_as_command(flow_name, parameters)


def main() -> None:
    """Run the command in `sys.argv`.

    A TubeflowError or OSError exits with its message and status 1, unless TUBEFLOW_DEBUG is set.
    Any other exception is a bug, and propagates with its traceback.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (TubeflowError, OSError) as error:
        if os.environ.get("TUBEFLOW_DEBUG"):
            raise
        sys.exit(f"Error: {error}")
