"""The flow that trains and scores a grid of settings, and writes the chained paper's tables."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tubeflow.flows import DEFAULT_STORE
from tubeflow.flows.runtime.flow_definition import define_flow
from tubeflow.flows.runtime.store_run import open_store_run
from tubeflow.flows.training_data import ClusterStages, probe_examples, probe_training_examples
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.evaluation.ablation_grid import build_result_rows, write_tables
from tubeflow.tasks.evaluation.ablation_plan import AblationPlan
from tubeflow.tasks.evaluation.benchmark import format_report_suffix
from tubeflow.tasks.stages.context import PerJobStage, StageFailure
from tubeflow.tasks.stages.prefect_tasks import publish_table
from tubeflow.tasks.stages.training import Trial, run_trial
from tubeflow.tasks.summary import Summary, format_count

# The fields of `network` that change the cached classifier inputs.
_INPUT_FIELDS = {"size", "parts_size", "parts_width", "true_parts", "true_flow"}


@define_flow
def ablate(
    dataset: str,
    data: Path,
    store: Path = DEFAULT_STORE,
    split: int = 1,
    preset: str = "default",
    tables: list[str] | None = None,
    grid: list[str] | None = None,
    model: str | None = None,
    available_only: bool = False,
    settings: list[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    validation_fold: int | None = None,
    test: bool = False,
) -> Summary:
    """Train a chain for each row of some tables, and report its accuracy on validation videos.

    Args:
        dataset: A public data set's name, or a file or directory of your own annotations.
        data: The data set's directory.
        store: Where features, checkpoints and finished rows are cached, and the tables are written.
        split: The number of the data set's split.
        preset: default or paper.
        tables: Any of streams, order, links, fusion, length, granularity and truth.
        grid: KEY=A,B axes. Every combination of their values is a row of one more table.
        model: With the default preset, the model that detects the people.
        available_only: Use the videos that are on disk.
        settings: KEY=VALUE overrides for every row.
        workers: The number of local workers. By default one for each GPU or core.
        scheduler: The address of a Dask scheduler to use instead.
        validation_fold: The fold of the training videos to hold out and score. By default 1, of 5.
        test: Train on all training videos and score the test videos, for final results.

    Returns:
        A summary with the path of tables.md as `report`, and the rows in `metrics["rows"]`.

    Raises:
        VideosFailed: Some videos or rows failed. The tables are written without them.
    """
    plan = AblationPlan.build_plan(
        dataset, data, split, preset, tables or [], grid or [], model, available_only,
        settings or [], validation_fold, test,
    )  # fmt: skip
    benchmark, results = plan.benchmark, {}
    with open_store_run(store, lambda _: plan.run_config, workers, scheduler) as run:
        training_jobs = probe_training_examples(run, benchmark.dataset, plan.training_examples)
        test_jobs = probe_examples(run, benchmark.examples)
        stages = ClusterStages(run, benchmark.dataset, training_jobs, test_jobs)
        trials = _prepare_trials(plan, stages)

        def record_results(trial_results: list[tuple[Trial, Any]]) -> None:
            for trial, result in trial_results:
                if isinstance(result, StageFailure):
                    run.summary.failures[plan.get_row_name(trial.settings)] = result.message
                else:
                    results[trial.settings] = result

        # Workers need only the data set's labels, so its examples are not serialized.
        dataset_header = replace(benchmark.dataset, train=[], test=[], reserved=[])
        context = run.build_stage_context(plan.backbones)
        stage = PerJobStage(partial(run_trial, context, dataset_header, benchmark.examples), "gpu")
        step_counts = [point.training.steps * len(point.network.sampling) for point in plan.points]
        run.run_stage(
            "Training", stage, trials, record_results,
            weights=step_counts, unit="steps", one_job_per_shard=True,
        )  # fmt: skip
        run.summary.computed = len(training_jobs) + len(test_jobs)
        summary = run.finish_run()

        metadata = {"validation_fold": benchmark.validation_fold, "subset": plan.is_subset}
        name = f"ablate-{benchmark.dataset.name}-split{split}-{preset}"
        name += format_report_suffix(metadata)
        videos = format_count(len(test_jobs), "test video" if test else "validation video")
        title = f"{name}: {videos}"
        heading = f"{title}\n\nSettings: `{' '.join(settings or ['none'])}`"
        if seen_count := plan.count_detector_overlap(job.record for job in test_jobs):
            heading += (
                f"\n\nThe person detector of every row was trained on {seen_count:,} of these "
                "videos. The classifiers were not."
            )
        rows = build_result_rows(plan.tables, results)
        summary.report = write_tables(rows, heading, run.store.create_report_directory(name))
    summary.metrics = {"rows": rows}
    publish_table("ablation", title, rows)
    return summary.raise_for_failures()


def _prepare_trials(plan: AblationPlan, stages: ClusterStages) -> list[Trial]:
    """Return one trial per row. Rows with the same input settings share their cached inputs."""
    # This imports torch, which must not delay the validation of the arguments.
    from tubeflow.tasks.training.trainers import get_trainer

    inputs_by_key, trials = {}, []
    for point in plan.points:
        trainer = get_trainer(point)
        if (key := (trainer, _compute_inputs_key(point))) not in inputs_by_key:
            if trainer.uses_base_model and not plan.benchmark.validation_fold:
                test_records = [job.record for job in stages.test_jobs]
                plan.benchmark.validate_no_training_overlap(plan.run_config.card, test_records)
            inputs = trainer.cache_ablation_inputs(replace(plan.run_config, settings=point), stages)
            inputs_by_key[key] = [dict(sorted(videos.items())) for videos in inputs]
        trials.append(Trial(point, *inputs_by_key[key]))
    return trials


def _compute_inputs_key(point: Settings) -> str:
    network_fields = point.network.model_dump(include=_INPUT_FIELDS)
    return compute_cache_key(point.flow, point.people, point.parts, network_fields)
