"""Batched inference: batches that fit in memory, and batches that several callers share."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass
class BatchExecutor:
    """Splits inputs into batches. Each out-of-memory error halves `batch_size` permanently."""

    batch_size: int

    def map_batches[Output](
        self, run_batch: Callable[[slice], Iterable[Output]], input_count: int
    ) -> list[Output]:
        """Return one output per input, in order.

        Args:
            run_batch: Computes one output for each input in a slice.
            input_count: The total number of inputs.

        Raises:
            torch.OutOfMemoryError: A batch of one input does not fit in memory.
        """
        outputs: list[Output] = []
        while len(outputs) < input_count:
            try:
                outputs.extend(run_batch(slice(len(outputs), len(outputs) + self.batch_size)))
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size = max(self.batch_size // 2, 1)
        return outputs


@dataclass
class BatchStatistics:
    """The totals of the batches that a `BatchQueue` has run."""

    batch_count: int = 0
    input_count: int = 0
    seconds: float = 0.0


@dataclass
class _Request:
    inputs: Sequence[Any]
    future: Future[list[Any]] = field(default_factory=Future)
    submit_time: float = field(default_factory=time.monotonic)


class BatchQueue[Key: Hashable, Input, Output]:
    """Runs one network, on a thread of its own, on batches of the inputs of many callers.

    Args:
        run_batch: Computes one output for each of the inputs that share a key.
        batch_size: The number of inputs at which a batch starts. Out-of-memory errors halve it.
        timeout_s: The time after which an input no longer waits for a full batch.
    """

    def __init__(
        self,
        run_batch: Callable[[Key, list[Input]], Iterable[Output]],
        batch_size: int,
        timeout_s: float,
    ) -> None:
        self.executor, self.statistics = BatchExecutor(batch_size), BatchStatistics()
        self._run_batch, self._timeout_s = run_batch, timeout_s
        self._requests: dict[Key, list[_Request]] = {}
        self._state_changed = threading.Condition()
        self._is_closed = False
        threading.Thread(target=self._process_requests, daemon=True).start()

    def submit_inputs(self, key: Key, inputs: Sequence[Input]) -> Future[list[Output]]:
        """Queue inputs. Only those with equal keys, such as their shape, share a batch.

        Returns:
            The outputs in order, or the exception that these inputs raise when they run alone.
        """
        request = _Request(inputs)
        with self._state_changed:
            requests = self._requests.setdefault(key, [])
            requests.append(request)
            if len(requests) == 1 or self._is_full(requests):
                self._state_changed.notify()
        return request.future

    def set_timeout(self, timeout_s: float) -> None:
        """Change `timeout_s`, for the queued inputs too."""
        with self._state_changed:
            self._timeout_s = timeout_s
            self._state_changed.notify()

    def close(self) -> None:
        """Stop the thread once the queued inputs have run."""
        self._is_closed = True
        self.set_timeout(0)

    def _is_full(self, requests: list[_Request]) -> bool:
        return sum(len(request.inputs) for request in requests) >= self.executor.batch_size

    def _process_requests(self) -> None:
        while batch := self._wait_for_batch():
            self._run_requests(*batch)

    def _wait_for_batch(self) -> tuple[Key, list[_Request]] | None:
        with self._state_changed:
            while self._requests or not self._is_closed:
                remaining_s = None
                # The newest key comes first, so `remaining_s` ends as that of the oldest request.
                ready_keys = []
                for key in sorted(self._requests, key=lambda x: -self._requests[x][0].submit_time):
                    requests = self._requests[key]
                    remaining_s = requests[0].submit_time + self._timeout_s - time.monotonic()
                    if remaining_s <= 0 or self._is_full(requests):
                        ready_keys.append(key)
                if ready_keys:
                    return ready_keys[-1], self._pop_requests(ready_keys[-1])
                self._state_changed.wait(remaining_s)
        return None

    def _pop_requests(self, key: Key) -> list[_Request]:
        """Remove the oldest requests that fit in one batch, and at least one."""
        requests = self._requests.pop(key)
        totals = accumulate(len(request.inputs) for request in requests)
        count = max(sum(total <= self.executor.batch_size for total in totals), 1)
        if requests[count:]:
            self._requests[key] = requests[count:]
        return requests[:count]

    def _run_requests(self, key: Key, requests: list[_Request]) -> None:
        inputs = [value for request in requests for value in request.inputs]

        def run_rows(rows: slice) -> list[Output]:
            start_time = time.perf_counter()
            outputs = list(self._run_batch(key, inputs[rows]))
            self.statistics.batch_count += 1
            self.statistics.input_count += len(outputs)
            self.statistics.seconds += time.perf_counter() - start_time
            return outputs

        try:
            outputs = iter(self.executor.map_batches(run_rows, len(inputs)))
        except Exception as error:
            if len(requests) == 1:
                requests[0].future.set_exception(error)
        else:
            for request in requests:
                request.future.set_result(list(islice(outputs, len(request.inputs))))
        for request in requests:
            if not request.future.done():  # One caller's inputs must not fail the others'.
                self._run_requests(key, [request])


@contextmanager
def enter_inference_mode(device: torch.device) -> Iterator[None]:
    """Disable gradients and, on a GPU, enable mixed precision."""
    with torch.inference_mode(), torch.autocast("cuda") if device.type == "cuda" else nullcontext():
        yield


def stack_arrays(arrays: Sequence[NDArray]) -> Tensor:
    """Stack arrays of equal shape into one CPU tensor."""
    return torch.from_numpy(np.stack(arrays))
