"""Pickled messages between a worker and its own child processes, over a socket pair.

Arrays are sent from their own memory, with one system call for a whole message. A thread of
`multiprocessing.connection` would copy them, and take the GIL again for every 200 kB.
"""

import pickle
import socket
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

# Below the system's limit on the buffers of one call, IOV_MAX.
_MAX_BUFFER_COUNT = 512


def send_message(connection: socket.socket, message: object) -> None:
    """Send a picklable object. Raises ConnectionError if the other end is closed."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    views = [memoryview(data), *(buffer.raw() for buffer in buffers)]
    header = np.array([len(views), *map(len, views)], np.int64)
    _transfer_buffers(connection.sendmsg, [header, *views])


def receive_message(connection: socket.socket) -> Any:
    """Wait for the next object. Raises ConnectionError if the other end is closed."""

    def receive_arrays(arrays: list[np.ndarray]) -> list[np.ndarray]:
        _transfer_buffers(lambda x: connection.recvmsg_into(x, 0, socket.MSG_WAITALL)[0], arrays)
        return arrays

    (count,) = receive_arrays([np.empty(1, np.int64)])
    (sizes,) = receive_arrays([np.empty(count[0], np.int64)])
    data, *buffers = receive_arrays([np.empty(size, np.uint8) for size in sizes])
    return pickle.loads(data.data, buffers=buffers)


def _transfer_buffers(transfer: Callable[[list[memoryview]], int], buffers: Iterable[Any]) -> None:
    """Call `transfer`, which returns a byte count, until it has covered every buffer."""
    views = deque(view.cast("B") for buffer in buffers if (view := memoryview(buffer)).nbytes)
    while views:
        byte_count = transfer(list(islice(views, _MAX_BUFFER_COUNT)))
        if not byte_count:
            raise ConnectionResetError("The other process closed the connection.")
        while views and byte_count >= len(views[0]):
            byte_count -= len(views.popleft())
        if byte_count:
            views[0] = views[0][byte_count:]
