"""Compiled conversion of `LIVE_TUBE` records to Python tuples, through CPython's stable C API.

In Python, creating every field of every tube takes most of the time of `Linker.update`. Here,
consecutive tubes share the objects of their equal fields, such as the box of one track.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.core.types import ExternalFunction, float64, int32, int64, intp
from numpy.typing import NDArray

from ojla.state import LIVE_TUBE

_FIELD_COUNT = len(LIVE_TUBE.descr)
_INTEGER_FIELD_COUNT = sum(LIVE_TUBE[index].kind == "i" for index in range(_FIELD_COUNT))

# An object is its address. A result of 0 means that the call has set a Python exception.
_create_int: Any = ExternalFunction("PyLong_FromLongLong", intp(int64))
_create_float: Any = ExternalFunction("PyFloat_FromDouble", intp(float64))
_call_object: Any = ExternalFunction("PyObject_CallObject", intp(intp, intp))
# These take over the reference to the item, and release the previous item.
_set_list_item: Any = ExternalFunction("PyList_SetItem", int32(intp, intp, intp))
_set_tuple_item: Any = ExternalFunction("PyTuple_SetItem", int32(intp, intp, intp))


def convert_live_tubes[T: tuple](records: NDArray, count: int, tuple_type: type[T]) -> list[T]:
    """Return the first ``count`` of ``records``, a C-contiguous `LIVE_TUBE` array, as tuples."""
    result: list = [None] * count
    # PyTuple_SetItem requires that `arguments` holds the only reference to the tuple of fields.
    arguments = tuple_type, tuple([None] * _FIELD_COUNT)
    _fill_list(records, count, id(result), id(arguments[1]), id(tuple.__new__), id(arguments))
    return result


@njit(cache=True)  # Holds the GIL, which the C API requires.
def _fill_list(
    records: NDArray, count: int, result: int, fields: int, constructor: int, arguments: int
) -> None:
    """For each record, update the tuple ``fields`` and store ``constructor(*arguments)``."""
    integers, floats = np.frombuffer(records, np.int64), np.frombuffer(records, np.float64)
    for row in range(count):
        for column in range(_FIELD_COUNT):
            index = row * _FIELD_COUNT + column
            if row and integers[index] == integers[index - _FIELD_COUNT]:
                continue
            if column < _INTEGER_FIELD_COUNT:
                value = _create_int(integers[index])
            else:
                value = _create_float(floats[index])
            if value == 0 or _set_tuple_item(fields, column, value) != 0:
                return
        item = _call_object(constructor, arguments)
        if item == 0:
            return
        _set_list_item(result, row, item)
