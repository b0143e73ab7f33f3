"""Recording of tasks and artifacts in the current flow run. Prefect is imported only when needed.

A flow's function normally runs inside its flow run. With a deferred run it runs outside: the
flow run starts in a thread once there is work, and mirrors the function's tasks and its outcome.
The function then does not wait for Prefect, and without work it never loads it.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from contextvars import Context, ContextVar, copy_context
from functools import partial, wraps
from typing import Any

from tubeflow.flows.runtime.prefect_server import pause_garbage_collection

# Each running shard occupies a thread. Beyond this limit, tasks are recorded late.
MAX_RECORDING_THREADS = 256

_deferred_run: ContextVar["_DeferredFlowRun | None"] = ContextVar("deferred_run", default=None)


def call_with_deferred_flow_run[Result](
    function: Callable[..., Result],
    parameters: Mapping[str, Any],
    services: AbstractContextManager[object],
) -> Result:
    """Call a flow's function, and record it as a flow run if it calls `start_flow_run`.

    Args:
        function: The function of the flow, without Prefect's wrapper.
        parameters: Its keyword arguments.
        services: Entered before Prefect is imported, if it is, and exited when the run is recorded.

    Raises:
        ClusterError: The Prefect server did not start.
    """
    with ExitStack() as stack:
        run = _DeferredFlowRun(function, parameters, partial(stack.enter_context, services))
        stack.callback(_deferred_run.reset, _deferred_run.set(run))
        try:
            return _call_and_set_outcome(partial(function, **parameters), run.outcome)
        finally:
            run.wait_until_recorded()


def start_flow_run() -> None:
    """Start the flow run if it is deferred, without waiting for the server."""
    if run := _deferred_run.get():
        run.start_recording()


def run_as_task(name: str, process_shard: Callable[[], None]) -> None:
    """Call `process_shard` in this thread, and record it as the task `name`.

    Raises:
        ClusterError: The Prefect server did not start.
    """
    from tubeflow.tasks.stages.prefect_tasks import run_shard_task

    if run := _deferred_run.get():
        outcome: Future[None] = Future()
        run.submit_call(partial(run_shard_task, name, outcome.result))
        _call_and_set_outcome(process_shard, outcome)
    else:
        run_shard_task(name, process_shard)


def record_failures(failures: Mapping[str, str]) -> None:
    """Attach the error messages, by video name, to the flow run if there is one."""

    def publish() -> None:
        from tubeflow.tasks.stages.prefect_tasks import publish_failures

        publish_failures(failures)

    if run := _deferred_run.get():
        run.submit_call(publish)
    else:
        publish()


class _DeferredFlowRun:
    """A flow run, in a thread, that ends with `outcome`."""

    def __init__(
        self,
        function: Callable[..., object],
        parameters: Mapping[str, Any],
        start_services: Callable[[], object],
    ) -> None:
        self.outcome: Future[Any] = Future()
        self._function, self._parameters = function, parameters
        self._start_services = start_services
        self._executor = ThreadPoolExecutor(MAX_RECORDING_THREADS)
        self._flow_context: Future[Context] = Future()
        self._flow_call: Future[None] | None = None
        self._calls: list[Future[object]] = []

    def start_recording(self) -> None:
        if self._flow_call:
            return
        self._start_services()
        # Two threads that import the same packages can see partly initialized modules.
        with pause_garbage_collection():
            import prefect.flow_engine  # noqa: F401

            import tubeflow.tasks.stages.prefect_tasks  # noqa: F401
            from tubeflow.flows.runtime.flow_definition import define_flow

        @wraps(self._function)
        def mirror_function(*args: Any, **kwargs: Any) -> Any:
            self._flow_context.set_result(copy_context())
            self.outcome.exception()
            for call in self._calls:
                call.exception()
            return self.outcome.result()

        flow = define_flow(mirror_function)

        def run_flow() -> None:
            try:
                flow(**self._parameters)
            except BaseException as error:  # after the start, it is the caller's own exception
                if not self._flow_context.done():
                    self._flow_context.set_exception(error)

        self._flow_call = self._executor.submit(copy_context().run, run_flow)

    def submit_call(self, function: Callable[[], object]) -> None:
        """Call `function` inside the flow run once it runs. Does nothing if it was not started."""
        if self._flow_context.done():
            self._flow_context.result()  # raises if the server did not start
        if self._flow_call:
            self._calls.append(
                self._executor.submit(lambda: self._flow_context.result().copy().run(function))
            )

    def wait_until_recorded(self) -> None:
        self._executor.shutdown()
        if self._flow_call and not self.outcome.exception():
            self._flow_context.result()


def _call_and_set_outcome[Result](
    function: Callable[[], Result], outcome: Future[Result]
) -> Result:
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)
        raise
    return outcome.result()
