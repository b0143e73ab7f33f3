import io
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import tubeflow
from tubeflow.errors import ConfigurationError, DatasetError, StoreError
from tubeflow.networks.classification.few_shot_head import CONTEXT_S
from tubeflow.tasks.reporting.review_results import select_search_results
from tubeflow.tasks.retrieval import collection as collection_module
from tubeflow.tasks.retrieval.collection import convert_to_float32
from tubeflow.tasks.retrieval.ranking import ScoredWindows, rank_matches


def assert_action_ranges(matches, video_indices):
    assert set(matches.video) == {f"v{index}.mp4" for index in video_indices}
    assert (matches.actor_id == 1).all()
    np.testing.assert_allclose(matches[["start_s", "stop_s"]] - [2, 4], 0, atol=CONTEXT_S)


def test_search_command_prints_ranges_and_loads_neither_torch_nor_prefect(collection):
    arguments = [
        "search",
        "climbing",
        "--limit=5",
        "--format=csv",
        "--store",
        collection.store.root,
    ]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tubeflow", *arguments],
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    matches = pd.read_csv(io.StringIO(process.stdout))
    assert_action_ranges(matches, range(5, 10))
    assert matches.score.is_monotonic_decreasing
    assert "Skipping 1 of 17 videos" in process.stderr
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "prefect", "dask"}


def test_search_by_example_omits_the_example(collection):
    matches = tubeflow.search_tracks(
        collection.store.root, like="v0", at="0:03", actor_id=1, limit=4
    )
    assert_action_ranges(matches, range(1, 5))


def test_review_of_a_search_has_the_tracks_boxes(collection):
    results = select_search_results(
        collection.store, ["ride"], 4, False, None, like="v0.mp4", at=3, actor_id=1
    )
    assert [result.label for result in results] == ["ride"] * 4
    for result in results:
        assert (result.tube.boxes == [90, 10, 130, 80]).all()
        assert abs(result.tube.start_frame - 50) < 10


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ConfigurationError, "either a description"),
        ({"text": " "}, ConfigurationError, "either a description"),
        ({"text": "a", "like": "v0.mp4", "at": 1}, ConfigurationError, "either a description"),
        ({"like": "v0.mp4"}, ConfigurationError, "--at TIME"),
        ({"text": "a", "limit": 0}, ConfigurationError, "--limit"),
        ({"like": "v99.mp4", "at": 1}, ConfigurationError, "'v99.mp4' is not one video"),
        ({"like": "old.mp4", "at": 1}, ConfigurationError, "has no embeddings"),
        ({"like": "v0.mp4", "at": "1:00"}, DatasetError, "nobody is tracked.*lasts 8.0 s"),
        ({"like": "v0.mp4", "at": 1, "actor_id": 7}, DatasetError, "has actor_id 0, 1 there"),
    ],
)
def test_search_rejects_invalid_arguments(collection, arguments, error, message):
    with pytest.raises(error, match=message):
        tubeflow.search_tracks(collection.store, **arguments)


def test_search_raises_for_store_without_embeddings(store):
    with pytest.raises(StoreError, match="reprocess --replace"):
        tubeflow.search_tracks(store, "climbing")


def test_convert_to_float32_is_exact_for_every_finite_value():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    np.testing.assert_array_equal(convert_to_float32(values), values.astype(np.float32))


def test_sample_has_the_features_of_the_whole_collection(collection, monkeypatch):
    whole = collection.sample_windows()
    monkeypatch.setattr(collection_module, "SAMPLE_SIZE", 50)
    monkeypatch.setattr("tubeflow.storage.store.Store.scan_embeddings", scan_each_video)
    sample = collection.sample_windows()
    features = dict(zip(zip(*whole[:3], strict=True), whole.features, strict=True))
    assert len(sample.features) == 50 and len(set(sample.videos)) > 10
    for *key, row in zip(*sample, strict=True):
        np.testing.assert_allclose(row, features[tuple(key)], atol=1e-5)


def scan_each_video(store, records):
    for video, embeddings in store.read_embeddings(records).items():
        yield np.full(len(embeddings), video, object), embeddings


@pytest.mark.parametrize("seed", range(10))
def test_ranking_is_disjoint_and_independent_of_blocks_and_limit(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 80, 12)
    track_indices = np.repeat(np.arange(12), lengths)
    starts = 6 * np.concatenate([np.arange(length) for length in lengths])
    windows = ScoredWindows(
        (track_indices // 3).astype(str).astype(object), track_indices % 3, starts, starts + 13,
        starts / 25, (starts + 13) / 25, random.normal(0, 4, len(starts)).astype("f4"),
    )  # fmt: skip
    matches = rank_matches([windows], 1000)
    bounds = np.unique([0, *random.integers(0, len(starts), 30), len(starts)])
    blocks = [ScoredWindows(*(x[start:stop] for x in windows)) for start, stop in pairwise(bounds)]
    assert rank_matches(blocks, 1000) == matches
    assert rank_matches(blocks, 5) == matches[:5]
    assert len({match[:2] for match in matches}) == 12 < len(matches)
    for first, second in pairwise(sorted(matches)):
        assert first.start_s < first.stop_s
        assert first[:2] != second[:2] or first.stop_s <= second.start_s
