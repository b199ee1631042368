"""Numba decorators and helpers for the pixel loops, which compile once, are cached on disk and release the GIL.

Kernels cast indices to `np.uintp` in their innermost loops, which removes Numba's test for negative indices.
Numba invalidates its cache only when a kernel's own file changes. After editing a kernel that kernels in other files
call, delete `__pycache__`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

F = TypeVar("F", bound=Callable[..., Any])

BLOCK_SIZE = 16
"""The number of elements that a vectorized loop processes per iteration."""

to_int64: Any = np.int64
"""A cast for arithmetic that Numba would otherwise do in an unsigned type or in floating point."""

count_trailing_zeros: Any = trailing_zeros
"""Return the index of the lowest set bit of a word. It can be called only from a kernel."""


def jit(function: F) -> F:
    """Compile `function` as a cached kernel that releases the GIL."""
    return _compile_function(function, cache=True, nogil=True)


def jit_no_refcount(function: F) -> F:
    """Compile `function` like `jit`, but without reference counting, which makes slicing free.

    The function must not allocate or return an array.
    """
    return _compile_function(function, cache=True, nogil=True, _nrt=False)


def jit_inline(function: F) -> F:
    """Compile `function` inline in each kernel that calls it."""
    return _compile_function(function, inline="always")


def _compile_function(function: F, **options: Any) -> F:
    return cast("F", njit(fastmath=True, error_model="numpy", **options)(function))


@jit_inline
def round_up_to_block(count: int) -> int:
    """Round `count` up to a multiple of `BLOCK_SIZE`.

    A short loop is faster if it runs a whole number of vectors and masks out the extra elements.
    """
    return (count + BLOCK_SIZE - 1) & -BLOCK_SIZE
