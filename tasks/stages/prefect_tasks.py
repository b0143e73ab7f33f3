"""Prefect tasks and artifacts. They run in the flow's process: workers never contact Prefect."""

from collections.abc import Callable, Mapping
from typing import Any

from prefect import task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE

MAX_ARTIFACT_ROWS = 1_000


@task(name="shard", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def run_shard_task(name: str, process_shard: Callable[[], None]) -> None:
    """Process one shard, from its submission to a worker to the commit of its results."""
    process_shard()


def publish_table(key: str, description: str, rows: list[dict[str, Any]]) -> None:
    """Attach the first `MAX_ARTIFACT_ROWS` of `rows` to the flow run, as the artifact `key`."""
    create_table_artifact(rows[:MAX_ARTIFACT_ROWS], key=key, description=description)


def publish_failures(failures: Mapping[str, str]) -> None:
    """Attach the error messages, by video name, to the flow run as the artifact `failed-videos`."""
    if failures:
        rows = [{"video": video_name, "error": error} for video_name, error in failures.items()]
        publish_table("failed-videos", f"Failed videos: {len(rows)}", rows)
