"""Keeps Python's collector away from the objects that live as long as the process.

Imports and compiling leave hundreds of thousands of them. A full collection visits each, and the device waits. Only the
commands do this: a program that calls `covey.train` keeps its collector as it is.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_owns_process = False


@contextmanager
def importing() -> Iterator[None]:
    """For the heavy imports of a process that exists for one run. They leave next to no garbage."""
    global _owns_process
    _owns_process = True
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settle() -> None:
    """Once everything has been loaded and compiled. Garbage goes first, since it may hold the device's memory."""
    if _owns_process:
        gc.collect()
        gc.freeze()
