"""The console output and the signal handling of `tubeflow stream`."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tubeflow.flows.streaming import open_stream_run
from tubeflow.tasks.inference.tube_events import TubeEvent


def print_stream_events(source: str, **options: Any) -> None:
    """Write each event to standard output as a JSON line, and all other output to standard error.

    SIGINT, SIGTERM and a closed standard output end the open tubes, and then the run.
    The arguments are those of `open_stream_run`.
    """
    output = sys.stdout

    def print_event(event: TubeEvent) -> None:
        try:
            print(json.dumps(event.to_dict()), file=output, flush=True)
        except BrokenPipeError:
            with Path(os.devnull).open("w") as null_device:
                os.dup2(null_device.fileno(), output.fileno())
            run.request_stop()

    with (
        redirect_stdout(sys.stderr),
        open_stream_run(source, **options) as run,
        _handle_first_signal(run.request_stop),
    ):
        run.process_frames(print_event)


@contextmanager
def _handle_first_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` on the first SIGINT or SIGTERM. A second one has its previous effect."""

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def handle_signal(*arguments: object) -> None:
        restore_handlers()
        callback()

    previous_handlers = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)}
    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
