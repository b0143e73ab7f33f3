"""A child process of a GPU worker. Each of its threads runs one video at a time.

A thread receives `(stage, job, solves_flow, heartbeat_interval_s)` on its own socket. It then
sends any number of `("progress", count)` and `("request", arguments)`, and waits for the reply to
each request. Last, it sends `("result", value)`, or `("error", exception)` to stop the run.
"""

import math
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from tubeflow.storage.download_cache import download_heartbeat
from tubeflow.tasks.stages.context import FATAL_ERRORS, Stage, WorkerContext
from tubeflow.tasks.stages.socket_messages import receive_message, send_message

_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class VideoProcess:
    """The worker's handle on one child. The child exits when the worker does, however that ends.

    Attributes:
        connections: The socket of each of the child's threads.
        start_time: The `time.monotonic()` at which the child was started.
        is_ready: Whether it has finished its imports, and sent a message.
        has_stalled: Whether it was killed because one of its videos made no progress.
    """

    def __init__(self, thread_count: int) -> None:
        self.connections, child_ends = zip(
            *(socket.socketpair() for _ in range(thread_count)), strict=True
        )
        self.start_time, self.is_ready, self.has_stalled = time.monotonic(), False, False
        with ExitStack() as stack:
            descriptors = [stack.enter_context(end).fileno() for end in child_ends]
            # Dask's workers are daemonic, so multiprocessing refuses to start their children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # On Ctrl-C, only the command reacts.
            )

    @property
    def is_alive(self) -> bool:
        """Whether the child is running."""
        return self._process.poll() is None

    def kill(self) -> None:
        """End the child. Every wait on `connections` then raises ConnectionError."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """End the child, and close the sockets, which no thread may be using."""
        self.kill()
        for resource in filter(None, (*self.connections, self._process.stdin)):
            resource.close()


def _run_job(
    connection: socket.socket,
    stage: Stage[Any, Any],
    job: object,
    solves_flow: bool,
    heartbeat_interval_s: float,
) -> object:
    from tubeflow.tasks.inference.network_server import connect_components

    unreported_count, last_heartbeat_time = 0, -math.inf

    def report_progress(increment: int) -> None:
        nonlocal unreported_count, last_heartbeat_time
        unreported_count += increment
        if time.monotonic() - last_heartbeat_time > heartbeat_interval_s:
            send_message(connection, ("progress", unreported_count))
            unreported_count, last_heartbeat_time = 0, time.monotonic()

    def send_request(*arguments: object) -> object:
        send_message(connection, ("request", arguments))
        reply = receive_message(connection)
        if isinstance(reply, Exception):
            raise reply
        return reply

    connect = partial(connect_components, send_request=send_request, solves_flow=solves_flow)
    download_heartbeat.set(lambda: report_progress(0))
    (result,) = stage.run_jobs([job], WorkerContext(1, False, report_progress, connect))
    send_message(connection, ("progress", unreported_count))
    return result


def _serve_jobs(connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):
        while True:
            try:
                reply = "result", _run_job(connection, *receive_message(connection))
            except FATAL_ERRORS as error:
                reply = "error", error
            send_message(connection, reply)


if __name__ == "__main__":
    from tubeflow.tasks.stages.detection import import_pipeline

    import_pipeline()
    for descriptor in sys.argv[1:]:
        threading.Thread(target=_serve_jobs, args=[socket.socket(fileno=int(descriptor))]).start()
    sys.stdin.read()  # returns when the worker has exited
    os._exit(0)
