"""Calls to an engine that works in other processes, which may be killed at any time."""

from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import Any

_SECONDS_BETWEEN_LOOKS = 0.2


class Watched:
    """Has the engine's methods, which raise `ChildProcessError` once one of its processes has ended.

    vLLM's client would wait for ever for an answer that it had already asked for, or fail on a socket that it is
    just closing.
    """

    def __init__(self, engine: Any, processes: Iterable[BaseProcess]) -> None:
        self._engine, self._processes = engine, list(processes)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._engine, name))

    def _call(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        answer: futures.Future[Any] = futures.Future()
        # Not a pool's thread, which Python would wait for at exit.
        Thread(target=_fulfil, args=(answer, partial(method, *arguments, **options)), daemon=True).start()
        while not futures.wait([answer], _SECONDS_BETWEEN_LOOKS).done:
            self._check_alive()
        if answer.exception():
            self._check_alive()
        return answer.result()

    def _check_alive(self) -> None:
        if connection.wait([process.sentinel for process in self._processes], timeout=0):
            raise ChildProcessError


def _fulfil(answer: futures.Future[Any], call: Callable[[], Any]) -> None:
    try:
        answer.set_result(call())
    except BaseException as error:  # the caller raises it
        answer.set_exception(error)
