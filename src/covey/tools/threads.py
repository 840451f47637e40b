"""Users' code, run where it can hold up neither the engine nor the exit of the process.

The caller's event loop only awaits a future. The code runs on another loop, in a daemon thread. Once the caller stops
waiting, the code is cancelled, and a thread that still goes on is interrupted at its next line of Python.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

GRACE_SECONDS = 1.0  # for cancelled code to clean up in

Result = TypeVar("Result")


class OverdueError(Exception):
    """Unlike a `TimeoutError`, it cannot be the code's own."""


class Threads:
    def __init__(self, shares_loop: bool) -> None:
        """A shared loop lets calls share an async client, and lets one that blocks hold up the others."""
        self._shares_loop = shares_loop
        self._shared: asyncio.AbstractEventLoop | None = None

    async def run(self, work: Callable[[], Awaitable[Result]], seconds: float) -> Result:
        outcome = Future[Result]()
        if self._shares_loop:
            asyncio.run_coroutine_threadsafe(_settle(outcome, work), self._shared_loop())
        else:
            _start(partial(_run_on_own_loop, outcome, work), outcome)
        waiting = asyncio.wrap_future(outcome)
        try:
            await asyncio.wait([waiting], timeout=seconds)
            if outcome.cancel():  # which fails if it was done in time, and only this loop was too busy to see that
                raise OverdueError(f"it did not answer in {seconds:g} s")
            return await waiting
        finally:
            outcome.cancel()

    def _shared_loop(self) -> asyncio.AbstractEventLoop:
        if self._shared is None:
            self._shared = _new_loop()
            threading.Thread(target=self._shared.run_forever, name="covey-tools", daemon=True).start()
        return self._shared


async def call_either(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function or an async one, from within `Threads.run`. A plain one may start an event loop of its own."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.to_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


class _Daemons(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Python waits at exit for the threads of the stock executor."""

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        outcome = Future[Result]()

        def run() -> None:
            try:
                outcome.set_result(function(*args, **kwargs))
            except BaseException as error:
                _fail(outcome, error)

        _start(run, outcome)
        return outcome


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Daemons())
    return loop


def _run_on_own_loop(outcome: Future[Result], work: Callable[[], Awaitable[Result]]) -> None:
    try:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(_settle(outcome, work))
    except BaseException as error:  # such as too many open files
        _fail(outcome, error)


async def _settle(outcome: Future[Result], work: Callable[[], Awaitable[Result]]) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None

    def pass_on_cancelling(_: object) -> None:
        if outcome.cancelled():
            with suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(task.cancel)

    outcome.add_done_callback(pass_on_cancelling)
    try:
        if not outcome.cancelled():
            outcome.set_result(await work())
    except BaseException as error:
        _fail(outcome, error)


def _fail(outcome: Future[Any], error: BaseException) -> None:
    """A `sys.exit` in a tool must not end the loop that waits for it."""
    is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
    with suppress(InvalidStateError):  # nobody waits any more
        outcome.set_exception(error if is_ordinary else RuntimeError(f"it raised {error!r}"))


def _start(run: Callable[[], None], outcome: Future[Any]) -> None:
    thread = threading.Thread(target=run, name="covey-tool", daemon=True)

    def interrupt() -> None:
        """An endless loop would otherwise take the interpreter from the engine for the rest of the run."""
        thread.join(GRACE_SECONDS)
        if thread.is_alive() and thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))

    def watch_if_abandoned(_: object) -> None:
        if outcome.cancelled():
            threading.Thread(target=interrupt, name="covey-tool-watch", daemon=True).start()

    thread.start()
    outcome.add_done_callback(watch_if_abandoned)
