"""Keeps NumPy's BLAS on one thread, for work that makes many short calls to it.

Its threads spin between calls and within them. On free cores they then hold up the solver's and torch's
threads, and on busy ones each call costs a time slice.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np  # noqa: F401  (it loads the BLAS that the controller must find)
from threadpoolctl import ThreadpoolController

_SETTING = threading.RLock()  # the limit is the whole process's, so it must be undone in order


@cache
def _controller() -> ThreadpoolController:
    """Finding the libraries takes milliseconds."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context, or a decorator."""
    with _SETTING, _controller().limit(limits=1):
        yield
