"""The flow that evaluates a model, or imported tubes, on a data set."""

from functools import partial
from pathlib import Path

from tubeflow.flows import DEFAULT_STORE
from tubeflow.flows.runtime.flow_definition import define_flow
from tubeflow.flows.runtime.location_parameter import PathOrUrl
from tubeflow.flows.runtime.store_run import StoreRun, open_store_run
from tubeflow.flows.training_data import probe_examples
from tubeflow.tasks.config.run_config import RunConfig, validate_video_names
from tubeflow.tasks.config.settings import add_keep_cues_override
from tubeflow.tasks.evaluation.benchmark import Benchmark, validate_single_source
from tubeflow.tasks.evaluation.classification_metrics import (
    build_metric_rows,
    evaluate_predictions,
    write_metrics,
)
from tubeflow.tasks.evaluation.detection_metrics import (
    build_ap_rows,
    evaluate_imported_results,
    evaluate_stored_tubes,
    format_map_table,
    validate_ground_truth,
)
from tubeflow.tasks.evaluation.key_frame_metrics import build_frame_ap_rows
from tubeflow.tasks.evaluation.model_selection import (
    select_classification_config,
    select_detection_config,
)
from tubeflow.tasks.stages.prefect_tasks import publish_table
from tubeflow.tasks.stages.training import predict_video
from tubeflow.tasks.summary import Summary


@define_flow
def evaluate(
    dataset: str,
    data: PathOrUrl,
    store: PathOrUrl = DEFAULT_STORE,
    split: int = 1,
    protocol: str = "ojla",
    available_only: bool = False,
    model: str | None = None,
    tubes: Path | None = None,
    detections: Path | None = None,
    settings: list[str] | None = None,
    keep_cues: bool | None = None,
    replace: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    text_only: bool = False,
    task: str | None = None,
    all_splits: bool = False,
    validation_fold: int | None = None,
) -> Summary:
    """Score a data set's test videos by video-AP and frame-AP, and write a report.

    Args:
        dataset: A public data set's name, or a file or directory of custom annotations.
        data: The data set's directory, or the URL of its prefix.
        store: The directory or `s3://` prefix for the results.
        split: The number of the data set's split.
        protocol: ojla, act or multisports.
        available_only: Score the videos that are on disk, and mark the report as a subset.
        model: A shipped model's name or a model directory. By default the store's, or else the
            shipped model named like the data set.
        tubes: A file of tubes to score instead. No video is needed.
        detections: A file of detections to link and score instead.
        settings: KEY=VALUE overrides, which are saved in the store.
        keep_cues: Whether to cache flow and part maps. By default the saved value, or else true.
        replace: Allow a model that differs from the store's.
        workers: The number of local workers. By default one per GPU or core.
        scheduler: The address of a Dask scheduler to use instead.
        text_only: Score every class from its name, even those that the model was trained on.
        task: detection, classification or temporal. By default detection, if the set has boxes.
        all_splits: For classification and temporal, average splits 1 to 3. `{split}` in `model`
            is replaced by the split's number.
        validation_fold: Score this fold of the training videos, from 1 to 5, instead of the test
            videos.

    Returns:
        The run's counts, its metrics, and the path of its report.

    Raises:
        VideosFailed: At least one video failed. The report counts it as missed.
        TubeflowError: An argument is invalid, or the data set, store, model or cluster is unusable.
    """
    validate_single_source(model, text_only, tubes, detections)
    setting_overrides = add_keep_cues_override(settings, keep_cues)
    requires_video_files = not (tubes or detections)

    def load_benchmark(split_number: int) -> Benchmark:
        return Benchmark.load_test_split(
            dataset, data, split_number, protocol, available_only, requires_video_files,
            validation_fold,
        )  # fmt: skip

    benchmark = load_benchmark(split)
    task = benchmark.resolve_task(task, requires_video_files, text_only, all_splits)
    if task != "detection":
        benchmarks = list(map(load_benchmark, (1, 2, 3))) if all_splits else [benchmark]
        run_configs = [
            select_classification_config(benchmark, task, model, setting_overrides)
            for benchmark in benchmarks
        ]
        with open_store_run(store, lambda _: run_configs[0], workers, scheduler) as run:
            return _classify_videos(run, task, benchmarks, run_configs).raise_for_failures()
    if requires_video_files:
        validate_ground_truth(benchmark)
        select_config = partial(
            select_detection_config,
            benchmark,
            model=model,
            setting_overrides=setting_overrides,
            replace=replace,
            text_only=text_only,
        )
        with open_store_run(store, select_config, workers, scheduler) as run:
            jobs = run.probe_videos([example.source for example in benchmark.examples])
            records = [job.record for job in jobs]
            benchmark.validate_no_training_overlap(run.run_config.card, records)
            if not replace:
                validate_video_names(run.store, records)
            run.update_videos(jobs)
            summary = run.finish_run()
            evaluate_stored_tubes(benchmark, run.store, run.run_config, summary)
    else:
        summary = evaluate_imported_results(benchmark, store, tubes, detections, setting_overrides)
    assert summary.metrics
    if benchmark.dataset.key_frame_files:
        publish_table("frame-ap", benchmark.dataset.name, build_frame_ap_rows(summary.metrics))
    else:
        description = format_map_table(summary.metrics).splitlines()[0]
        publish_table("video-ap", description, build_ap_rows(summary.metrics))
    return summary.raise_for_failures()


def _classify_videos(
    run: StoreRun, task: str, benchmarks: list[Benchmark], run_configs: list[RunConfig]
) -> Summary:
    split_metrics = []
    for benchmark, run_config in zip(benchmarks, run_configs, strict=True):
        run.run_config = run_config
        jobs = probe_examples(run, benchmark.examples)
        benchmark.validate_no_training_overlap(run_config.card, [job.record for job in jobs])
        context = run.build_stage_context()
        predictions = run.map_videos("Classifying", partial(predict_video, context), jobs)
        split_metrics.append(evaluate_predictions(benchmark, task, predictions, run_config.card))
        run.summary.computed += len(predictions)
    summary = run.finish_run()
    summary.metrics, summary.report = write_metrics(run.store, task, split_metrics)
    publish_table(task, summary.report.parent.name, build_metric_rows(summary.metrics))
    return summary
