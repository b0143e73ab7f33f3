"""A flow as a command runs it, with its services starting concurrently."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pydantic import ConfigDict, validate_call

from tubeflow import flows
from tubeflow.flows.runtime.prefect_server import (
    connect_prefect_api,
    may_have_configured_server,
    pause_garbage_collection,
    start_ephemeral_server,
)
from tubeflow.flows.runtime.run_recording import call_with_deferred_flow_run

# These often have nothing to do, and their functions can be imported without Prefect.
_DEFERRED_FLOWS = ("detect", "reprocess")


def run_flow_as_command(flow_name: str, parameters: Mapping[str, Any]) -> Any:
    """Run the flow `flow_name` of `tubeflow.flows` with `parameters`, and return its result.

    With no server configured, a `detect` or `reprocess` that needs no worker is not recorded.

    Raises:
        ClusterError: The Prefect server does not start or does not respond.
    """
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    needs_local_server = not may_have_configured_server()
    services = _start_services(needs_local_server, not parameters.get("scheduler"))
    if needs_local_server and flow_name in _DEFERRED_FLOWS:
        with pause_garbage_collection():
            from tubeflow.flows import store_update

        # Prefect converts the arguments by their annotations too.
        convert_arguments = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
        function = convert_arguments(getattr(store_update, flow_name))
        return call_with_deferred_flow_run(function, parameters, services)
    with services:
        with pause_garbage_collection():
            flow = getattr(flows, flow_name)
        with connect_prefect_api():
            return flow(**parameters)


@contextmanager
def _start_services(needs_local_server: bool, needs_local_workers: bool) -> Iterator[None]:
    """Spawn the Prefect server and the fork server, which both take seconds to import."""
    with ExitStack() as stack:
        if needs_local_server:
            start_ephemeral_server()
        if needs_local_workers:
            from tubeflow.flows.runtime.forkserver import start_forkserver

            stack.enter_context(start_forkserver())
        yield
