import pytest
import torch

from tubeflow.networks.batch_executor import BatchQueue

TIMEOUT_S = 30


@pytest.fixture
def create_queue():
    """The function returns a queue that negates numbers, and the list of its batches."""
    queues = []

    def create(batch_size, timeout_s, max_batch_size=100):
        batches = []

        def negate_batch(key, values):
            if len(values) > max_batch_size:
                raise torch.OutOfMemoryError
            batches.append((key, values))
            return [-value for value in values]

        queues.append(BatchQueue(negate_batch, batch_size, timeout_s))
        return queues[-1], batches

    yield create
    for queue in queues:
        queue.close()


def test_full_batch_runs_without_timeout_and_excludes_other_keys(create_queue):
    queue, batches = create_queue(4, 1e6)
    first, other = queue.submit_inputs("a", [1, 2, 3]), queue.submit_inputs("b", [4])
    second = queue.submit_inputs("a", [5])
    assert (first.result(TIMEOUT_S), second.result(TIMEOUT_S)) == ([-1, -2, -3], [-5])
    assert batches == [("a", [1, 2, 3, 5])]
    queue.set_timeout(0)
    assert other.result(TIMEOUT_S) == [-4]
    assert (queue.statistics.batch_count, queue.statistics.input_count) == (2, 5)


def test_partial_batch_runs_after_timeout(create_queue):
    queue, _ = create_queue(4, 0.02)
    assert queue.submit_inputs("a", [1]).result(TIMEOUT_S) == [-1]


def test_request_larger_than_batch_size_is_split(create_queue):
    queue, batches = create_queue(2, 1e6)
    assert queue.submit_inputs("a", [1, 2, 3, 4, 5]).result(TIMEOUT_S) == [-1, -2, -3, -4, -5]
    assert [len(values) for _, values in batches] == [2, 2, 1]


def test_out_of_memory_halves_batch_size(create_queue):
    queue, _ = create_queue(8, 1e6, max_batch_size=3)
    futures = [queue.submit_inputs("a", [value]) for value in range(8)]
    assert [future.result(TIMEOUT_S) for future in futures] == [[-value] for value in range(8)]
    assert queue.executor.batch_size == 2


def test_invalid_input_fails_only_its_request(create_queue):
    queue, _ = create_queue(3, 1e6)
    first, invalid, last = (queue.submit_inputs("a", [value]) for value in (1, "text", 3))
    assert isinstance(invalid.exception(TIMEOUT_S), TypeError)
    assert (first.result(TIMEOUT_S), last.result(TIMEOUT_S)) == ([-1], [-3])
