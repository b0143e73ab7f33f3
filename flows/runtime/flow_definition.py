"""The decorator of the package's flows."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from prefect import Flow, tags
from prefect.context import FlowRunContext, TaskRunContext
from prefect.settings import PREFECT_API_URL

from tubeflow.flows.runtime.prefect_server import connect_prefect_api
from tubeflow.flows.runtime.run_logging import forward_logs

#: Marks the runs, other than those of deployments, to which the retention period applies.
RUN_TAG = "tubeflow"


class _PackageFlow[**Parameters, Result](Flow[Parameters, Result]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if not (FlowRunContext.get() or TaskRunContext.get()):
                stack.enter_context(tags(RUN_TAG))
                if not PREFECT_API_URL.value():  # Prefect's own temporary server has no secret
                    stack.enter_context(connect_prefect_api())
            return super().__call__(*args, **kwargs)


def define_flow[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Flow[Parameters, Result]:
    """Make `function` a Prefect flow whose log records reach the user.

    A call outside any other run is tagged, and starts a local server if none is configured.
    """
    return _PackageFlow(forward_logs(function))
