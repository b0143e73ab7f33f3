"""Numba decorators for the linker. All functions except the entry points also run as plain Python.

Numba invalidates its cache only when the file of a cached function, ``kernel.py``, changes.
Touch that file after editing a module that it calls.
"""

from numba import njit
from numba.extending import register_jitable

jit_entry_point = njit(cache=True, nogil=True, error_model="numpy")
"""For functions called from Python."""

jit_nonallocating = register_jitable(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
"""For functions called from compiled code that allocate no arrays. Disables reference counting."""

jit_allocating = register_jitable(error_model="numpy", no_cfunc_wrapper=True)
"""For functions called from compiled code that allocate arrays."""
