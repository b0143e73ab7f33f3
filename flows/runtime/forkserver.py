"""A fork server that has torch and the stages imported, from which local workers are forked.

It imports while the command loads Prefect. Workers then start and exit immediately, and share
its memory. Its environment is fixed at start-up, so it suits only a short-lived command.
"""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from unittest.mock import patch

import dask.config
import psutil

#: The variables that a local worker needs before its first import. They replace Dask's defaults,
#: which release freed memory immediately and so make torch page-fault on every layer.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "DASK_LOGGING__DISTRIBUTED": "critical",
}


@contextmanager
def start_forkserver() -> Iterator[None]:
    """Make local clusters fork their workers within the block, or spawn them if that fails."""
    multiprocessing.set_forkserver_preload([f"{__package__}.forkserver_preload"])
    resource_tracker.ensure_running()
    existing_children = set(psutil.Process().children())
    # Without PYTHONSAFEPATH, a `tokenizers.py` in the working directory would shadow the library.
    environment = WORKER_ENVIRONMENT | {"PYTHONSAFEPATH": "1"} | dict(os.environ)
    # The workers inherit this mask, so on Ctrl-C only the command reacts, and stops them.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    # This fails if TMPDIR is too long for a socket path, or on a second call in one process.
    with suppress(OSError), patch.dict(os.environ, environment):
        forkserver.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    server_processes = set(psutil.Process().children()) - existing_children
    start_method = "forkserver" if server_processes else "spawn"
    try:
        with dask.config.set({"distributed.worker.multiprocessing-method": start_method}):
            yield
    finally:
        for process in server_processes:  # if no worker was needed, it may still be importing
            process.kill()
            process.wait()  # adds the workers' resource usage to the command's
