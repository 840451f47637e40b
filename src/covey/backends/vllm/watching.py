"""Waiting on an engine that works in other processes, which may be killed at any time."""

from collections.abc import Callable, Collection
from concurrent import futures
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")

_SECONDS_BETWEEN_LOOKS = 0.2


def while_alive(processes: Collection[BaseProcess], work: Callable[[], Result]) -> Result:
    """Do the work, but raise `ChildProcessError` if one of the processes ends first.

    vLLM's client would wait for ever for an answer that it had already asked for, or fail on a socket that it is
    just closing.
    """
    answer: futures.Future[Result] = futures.Future()
    Thread(target=_fulfil, args=(answer, work), daemon=True).start()  # Python would wait for a pool's thread at exit
    while not futures.wait([answer], _SECONDS_BETWEEN_LOOKS).done:
        _check_alive(processes)
    if answer.exception():
        _check_alive(processes)
    return answer.result()


def _fulfil(answer: futures.Future[Result], work: Callable[[], Result]) -> None:
    try:
        answer.set_result(work())
    except BaseException as error:  # the caller raises it
        answer.set_exception(error)


def _check_alive(processes: Collection[BaseProcess]) -> None:
    if connection.wait([process.sentinel for process in processes], timeout=0):
        raise ChildProcessError
