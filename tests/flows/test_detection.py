import json
import shutil
import sys
from functools import partial

import pandas as pd
import pytest

from tubeflow import flows
from tubeflow.errors import ConfigurationError, StoreError, TubeflowError
from tubeflow.networks.loading.model_card import read_card
from tubeflow.storage.store import Store
from tubeflow.tasks.reporting.store_status import group_records_by_state
from tubeflow.tasks.summary import VideosFailed


@pytest.fixture
def run_detect(prefect_api_url, external_cluster, store_directory):
    return partial(flows.detect, store=store_directory, scheduler=external_cluster.address)


@pytest.fixture
def run_reprocess(prefect_api_url, external_cluster, store_directory):
    return partial(flows.reprocess, store=store_directory, scheduler=external_cluster.address)


@pytest.fixture
def initial_tables(
    run_detect, video_directory, store_directory, short_clip_settings, read_result_tables
):
    """The tables after a first run on the video directory."""
    summary = run_detect(video_directory, model="jhmdb", settings=short_clip_settings)
    assert get_counts(summary) == (2, 0, 0)
    rows = read_result_tables(store_directory)
    assert set(rows["tubes"].video) == {"a/clip.avi", "b/clip.avi"}
    return rows


def get_counts(summary):
    return summary.computed, summary.linked, summary.unchanged


def are_tables_equal(actual, expected):
    return all(actual[name].equals(expected[name]) for name in expected)


def count_states(store_directory):
    return {
        state: len(records)
        for state, records in group_records_by_state(Store(store_directory)).items()
        if records
    }


def read_cue_mtimes(store_directory):
    return {path.name: path.stat().st_mtime_ns for path in store_directory.glob("cues/*/*.h5")}


def test_each_change_recomputes_only_stale_stages(
    initial_tables,
    run_detect,
    run_reprocess,
    video_directory,
    store_directory,
    clip_paths,
    read_result_tables,
):
    assert get_counts(
        flows.detect(video_directory, store_directory, scheduler="no cluster is needed")
    ) == (0, 0, 2)

    assert get_counts(run_detect(video_directory, settings=["link.shortest_s=60"])) == (0, 2, 0)
    assert read_result_tables(store_directory)["tubes"].empty
    assert get_counts(run_detect(video_directory)) == (0, 0, 2), "the store saves its settings"
    assert get_counts(run_reprocess(settings=["link.shortest_s=0"])) == (0, 2, 0)
    assert are_tables_equal(read_result_tables(store_directory), initial_tables)

    moved_directory = video_directory.rename(video_directory.with_name("moved"))
    assert count_states(store_directory) == {"gone": 2}
    assert get_counts(run_detect(moved_directory)) == (0, 0, 2)
    assert are_tables_equal(read_result_tables(store_directory), initial_tables)
    assert all(
        path.startswith(str(moved_directory))
        for path in pd.read_parquet(store_directory / "videos").path
    )

    cue_mtimes = read_cue_mtimes(store_directory)
    shutil.copy(clip_paths[2], moved_directory / "a/clip.avi")
    shutil.copy(moved_directory / "b/clip.avi", moved_directory / "copy.avi")
    assert count_states(store_directory) == {"done": 1, "stale": 1}
    assert get_counts(run_reprocess()) == (1, 1, 1)
    boxes = dict(
        list(read_result_tables(store_directory)["boxes"].set_index("video").groupby("video"))
    )
    previous_boxes = initial_tables["boxes"].set_index("video")
    assert (boxes["copy.avi"].to_numpy() == previous_boxes.loc["b/clip.avi"].to_numpy()).all()
    assert not boxes["a/clip.avi"].equals(previous_boxes.loc["a/clip.avi"])
    assert len(read_cue_mtimes(store_directory)) == 4, "the cues of the old content are deleted"
    assert len(cue_mtimes.items() & read_cue_mtimes(store_directory).items()) == 2
    assert count_states(store_directory) == {"done": 3}


def test_swapped_files_swap_results(
    initial_tables, run_detect, video_directory, store_directory, read_result_tables
):
    (video_directory / "a").rename(video_directory / "c")
    (video_directory / "b").rename(video_directory / "a")
    (video_directory / "c").rename(video_directory / "b")
    run_detect(video_directory)
    current_boxes, previous_boxes = (
        rows["boxes"].set_index("video")
        for rows in (read_result_tables(store_directory), initial_tables)
    )
    assert (
        current_boxes.loc["a/clip.avi"].to_numpy() == previous_boxes.loc["b/clip.avi"].to_numpy()
    ).all()
    assert (
        current_boxes.loc["b/clip.avi"].to_numpy() == previous_boxes.loc["a/clip.avi"].to_numpy()
    ).all()


def test_failure_keeps_previous_rows_and_becomes_a_known_failure(
    initial_tables, run_detect, video_directory, store_directory, clip_paths, read_result_tables
):
    (video_directory / "a/clip.avi").write_text("no longer a video")
    shutil.copy(clip_paths[2], video_directory / "new.avi")
    with pytest.raises(VideosFailed, match="1 video failed") as raised:
        run_detect(video_directory)
    assert get_counts(raised.value.summary) == (1, 0, 1)
    row = pd.read_parquet(store_directory / "videos").set_index("video").loc["a/clip.avi"]
    assert row.status == "failed"
    assert "cannot be decoded" in row.error
    assert (
        read_result_tables(store_directory)["boxes"]
        .query("video != 'new.avi'")
        .equals(initial_tables["boxes"])
    )

    assert list(run_detect(video_directory).known_failures) == ["a/clip.avi"]
    (video_directory / "a/clip.avi").touch()
    assert list(run_detect(video_directory).known_failures) == ["a/clip.avi"]

    shutil.copy(clip_paths[0], video_directory / "a/clip.avi")
    assert get_counts(run_detect(video_directory)) == (0, 0, 3)
    assert count_states(store_directory) == {"done": 3}


def test_file_that_could_not_be_opened_is_retried(
    run_detect, tmp_path, clip_paths, short_clip_settings
):
    (tmp_path / "link.avi").symlink_to(tmp_path / ".later")
    for _ in range(2):
        with pytest.raises(VideosFailed):
            run_detect(tmp_path, model="jhmdb", settings=short_clip_settings)
    shutil.copy(clip_paths[0], tmp_path / ".later")
    assert get_counts(run_detect(tmp_path)) == (1, 0, 0)


def test_rows_are_removed_only_with_prune(
    initial_tables,
    run_detect,
    run_reprocess,
    video_directory,
    store_directory,
    tmp_path,
    read_result_tables,
):
    (video_directory / "a/clip.avi").unlink()
    run_detect(video_directory)
    run_reprocess()
    (video_directory / "b").rename(tmp_path / "b")
    with pytest.raises(TubeflowError, match="contains no video"):
        run_detect(video_directory, prune=True)
    shutil.rmtree(video_directory)
    for run_flow in (partial(run_detect, video_directory), run_reprocess):
        with pytest.raises(TubeflowError, match="There is no file or directory"):
            run_flow(prune=True)
    assert are_tables_equal(read_result_tables(store_directory), initial_tables)

    video_directory.mkdir()
    (tmp_path / "b").rename(video_directory / "renamed")
    assert run_detect(video_directory, prune=True).pruned == 1
    assert set(read_result_tables(store_directory)["tubes"].video) == {"b/clip.avi"}
    assert len(read_cue_mtimes(store_directory)) == 2


def test_prune_does_not_match_a_root_by_string_prefix(
    run_detect, run_reprocess, tmp_path, clip_paths, short_clip_settings
):
    for name, clip_path in zip(
        ("cam1/a.avi", "cam10/b.avi", "cam10/c.avi"), clip_paths, strict=False
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(clip_path, tmp_path / name)
    run_detect([tmp_path / "cam1", tmp_path / "cam10"], model="jhmdb", settings=short_clip_settings)
    run_detect((tmp_path / "cam1").rename(tmp_path / "moved"))
    (tmp_path / "cam10/c.avi").unlink()
    summary = run_reprocess(prune=True)
    assert (summary.unchanged, summary.pruned) == (2, 1)


def test_missing_decord_stops_a_local_run_before_any_work(
    prefect_api_url, video_directory, store_directory, monkeypatch
):
    monkeypatch.setitem(sys.modules, "decord", None)
    with pytest.raises(ConfigurationError, match="decord"):
        flows.detect(video_directory, store_directory, settings=["decoder=decord"])
    assert not Store(store_directory).records
    assert "set" not in Store(store_directory).settings


def test_missing_decord_on_external_workers_stops_the_run_before_any_work(
    run_detect, external_cluster, video_directory, store_directory
):
    external_cluster.client.run(lambda: sys.modules.update(decord=None))
    try:
        with pytest.raises(ConfigurationError, match=r"Worker tcp://\S+: .*decord"):
            run_detect(video_directory, settings=["decoder=decord"])
    finally:
        external_cluster.client.run(lambda: sys.modules.pop("decord"))
    assert not Store(store_directory).records


def test_another_model_requires_replace_and_reuses_the_embeddings(
    initial_tables, run_detect, video_directory, store_directory, tmp_path
):
    model_directory = shutil.copytree(read_card("jhmdb").directory, tmp_path / "mine")
    card = json.loads((model_directory / "card.json").read_text())
    card |= {"name": "mine", "labels": [label.upper() for label in card["labels"]]}
    (model_directory / "card.json").write_text(json.dumps(card))
    with pytest.raises(TubeflowError, match=r"results of the model jhmdb\. Add --replace"):
        run_detect(video_directory, model=str(model_directory))

    cue_mtimes = read_cue_mtimes(store_directory)
    summary = run_detect(video_directory / "a/clip.avi", model=str(model_directory), replace=True)
    assert (summary.computed, summary.rescored) == (0, 1)
    assert count_states(store_directory) == {"done": 1, "stale": 1}
    summary = run_detect(video_directory)
    assert (summary.rescored, summary.unchanged) == (1, 1), "the store saves its model"
    assert read_cue_mtimes(store_directory) == cue_mtimes
    tubes = pd.read_parquet(store_directory / "tubes").sort_values(["video", "tube_id"])
    assert list(tubes.label) == list(initial_tables["tubes"].label.str.upper())


def test_concurrent_run_on_a_store_is_rejected(run_detect, video_directory, store_directory):
    with (
        Store.open_for_writing(store_directory),
        pytest.raises(StoreError, match="Another run is using"),
    ):
        run_detect(video_directory)


def test_detect_runs_as_a_subflow(initial_tables, run_detect, video_directory):
    from prefect import flow

    @flow
    def read_tubes():
        return pd.read_parquet(run_detect([str(video_directory)]).store / "tubes")

    assert len(read_tubes()) == len(initial_tables["tubes"])


def test_store_saves_its_labels(
    prefect_api_url, external_cluster, video_directory, store_directory, short_clip_settings
):
    run_detect = partial(
        flows.detect,
        video_directory,
        store_directory,
        model="jhmdb",
        settings=short_clip_settings,
        scheduler=external_cluster.address,
    )
    run_detect(labels="swimming, riding a bicycle")
    assert set(pd.read_parquet(store_directory / "tubes").label) == {"riding a bicycle"}
    assert run_detect().unchanged == 2
    for other_labels in ("walking", ""):
        with pytest.raises(TubeflowError, match="results for other labels"):
            run_detect(labels=other_labels)
    assert run_detect(labels="", replace=True).rescored == 2
    assert len(pd.read_parquet(store_directory / "videos").labels[0]) == 21
