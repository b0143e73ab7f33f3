"""Routing of the package's log records while a flow runs."""

import logging
import threading
from collections.abc import Callable
from functools import wraps

from prefect import get_run_logger
from prefect.context import FlowRunContext

from tubeflow.logging_config import PACKAGE_LOGGER, ConsoleHandler


class _FlowRunHandler(logging.Handler):
    """A handler that is attached to the package logger while at least one flow is running.

    In a deployment, or with Prefect's `log_prints`, records go to the run logger. Otherwise they
    go to the console, unless the caller has attached a handler to the package logger.
    """

    def __init__(self) -> None:
        super().__init__()
        self._console_handler = ConsoleHandler()
        self._attachment_lock = threading.Lock()
        self._running_flow_count = 0

    def __enter__(self) -> None:
        with self._attachment_lock:
            self._running_flow_count += 1
            if self._running_flow_count == 1:
                self._previous_state = PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate
                PACKAGE_LOGGER.setLevel(PACKAGE_LOGGER.level or logging.INFO)
                PACKAGE_LOGGER.propagate = False
                PACKAGE_LOGGER.addHandler(self)

    def __exit__(self, *exception_info: object) -> None:
        with self._attachment_lock:
            self._running_flow_count -= 1
            if self._running_flow_count == 0:
                PACKAGE_LOGGER.removeHandler(self)
                level, PACKAGE_LOGGER.propagate = self._previous_state
                PACKAGE_LOGGER.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        context = FlowRunContext.get()
        if context and (context.log_prints or getattr(context.flow_run, "deployment_id", None)):
            get_run_logger().log(record.levelno, self.format(record))
        elif PACKAGE_LOGGER.handlers == [self]:
            self._console_handler.handle(record)


_HANDLER = _FlowRunHandler()


def forward_logs[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a flow function so that the records it logs reach the user."""

    @wraps(function)
    def call_with_handler(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _HANDLER:
            return function(*args, **kwargs)

    return call_with_handler
