import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tubeflow.tasks.stages.socket_messages import receive_message, send_message


@pytest.mark.parametrize("timeout_s", [None, 30], ids=["whole transfers", "partial transfers"])
def test_arrays_of_any_size_layout_and_count_round_trip(timeout_s):
    large = np.random.default_rng(0).random((1000, 500))
    arrays = [large, large[::3, ::2], large.T, np.empty((0, 4)), *large, *large]
    sender, receiver = socket.socketpair()
    with sender, receiver, ThreadPoolExecutor(1) as pool:
        sender.settimeout(timeout_s)
        receiver.settimeout(timeout_s)
        pool.submit(send_message, sender, ("name", arrays))
        name, received = receive_message(receiver)
    assert name == "name"
    for actual, expected in zip(received, arrays, strict=True):
        assert np.array_equal(actual, expected) and actual.flags.writeable


def test_closed_connection_raises_connection_error():
    sender, receiver = socket.socketpair()
    sender.close()
    with receiver, pytest.raises(ConnectionError):
        receive_message(receiver)
