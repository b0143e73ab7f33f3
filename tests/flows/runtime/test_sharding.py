import heapq

from hypothesis import given, settings
from hypothesis import strategies as st

from tubeflow.flows.runtime.sharding import (
    MAX_CONCURRENT_SHARD_FRAMES,
    split_into_concurrent_shards,
    split_into_shards,
)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3000), max_size=200), st.integers(1, 16), st.integers(1, 2000))
def test_shards_contain_each_job_once_and_respect_max_weight(weights, worker_count, max_weight):
    shards = split_into_shards(weights, worker_count, max_weight)
    assert sorted(index for shard in shards for index in shard) == list(range(len(weights)))
    for shard in shards:
        assert len(shard) == 1 or sum(weights[index] for index in shard) <= max_weight


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=200), st.integers(1, 8))
def test_workers_finish_within_one_job_of_each_other(weights, worker_count):
    finish_times = [0] * worker_count
    for shard in split_into_shards(weights, worker_count, 1000):
        heapq.heapreplace(finish_times, finish_times[0] + sum(weights[index] for index in shard))
    assert max(finish_times) - min(finish_times) <= max(weights)


def test_jobs_before_the_tail_keep_their_order():
    weights = [100 + index * 37 % 200 for index in range(5000)]
    order = [index for shard in split_into_shards(weights, 4, 1000) for index in shard]
    assert order[:4900] == list(range(4900))


def test_many_short_clips_produce_few_shards():
    assert len(split_into_shards([34] * 268, 2, 1000)) < 30


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=300), st.integers(1, 8))
def test_concurrent_shards_contain_each_job_once_and_are_balanced(weights, worker_count):
    shards = split_into_concurrent_shards(weights, worker_count)
    assert sorted(index for shard in shards for index in shard) == list(range(len(weights)))
    totals = [sum(weights[index] for index in shard) for shard in shards]
    assert len(shards) >= min(worker_count, len(weights))
    assert min(totals) > 0 and max(totals) - min(totals) <= max(weights)


def test_concurrent_shards_hold_many_videos_of_any_length():
    assert list(map(len, split_into_concurrent_shards([100_000] * 128, 2))) == [32] * 4
    shards = split_into_concurrent_shards([40] * 20_000, 2)
    assert len(shards) == 6 and 40 * max(map(len, shards)) <= MAX_CONCURRENT_SHARD_FRAMES
