"""Worker processes that call the reward function under a time limit.

Callers put calls on one queue and get futures. Each process has a thread here that takes calls, sends them, and waits
for the answers. The clock starts when a call is sent, so queueing and start-up never count. When it runs out the
process is killed, and the thread starts another.

An async function's calls go in batches. If a batch is lost there is no telling which call was at fault, so each of
the unanswered ones is run again, alone.
"""

import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TextIO

import cloudpickle
import psutil

from covey.errors import UserError
from covey.rewards.worker import Binder, Outcome, Setup, by_keyword

logger = logging.getLogger(__name__)

START_UP_SECONDS = 300
_ENTRY = "from covey.rewards.worker import main; main()"


class _Call(NamedTuple):
    arguments: dict[str, Any]
    future: Future[Outcome]


class _Process:
    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")  # never written to
        with theirs, os.fdopen(their_lifeline):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY, str(theirs.fileno()), str(their_lifeline)],
                pass_fds=[theirs.fileno(), their_lifeline],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C passes it by, and killing its group takes its children too
            )
        self.connection = Connection(ours.detach())
        self._setup = setup
        self._relay = threading.Thread(target=_relay, args=(self._process.stdout,), name="covey-output", daemon=True)
        self._relay.start()

    def load(self) -> bool:
        """Wait until the function is loaded. Returns whether it is async."""
        try:
            self.connection.send(self._setup)
            if not self.connection.poll(START_UP_SECONDS):
                raise UserError(f"The reward function did not finish loading in {START_UP_SECONDS} s.")
            problem, is_async = self.connection.recv()
        except (EOFError, OSError):
            problem = f"its process ended with status {self._process.wait()}"
        if problem:
            raise UserError(f"Cannot use the reward function: {problem}.")
        return is_async

    def kill(self) -> int:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # it has ended already
                os.killpg(self._process.pid, signal.SIGKILL)
        self._lifeline.close()
        self._relay.join(timeout=5)  # for its last words; but a daemon that it started may hold the pipe for ever
        return self._process.wait()


def _relay(output: TextIO) -> None:
    """Written straight to a terminal, a reward function's prints would tear the progress bars."""
    with output:
        for line in output:
            with suppress(OSError, ValueError):  # if our own output has closed, the worker's pipe must still be read
                logger.info(line.removesuffix("\n"))


class Pool:
    def __init__(
        self,
        function: str | Callable[..., Any],
        options: Mapping[str, Any],
        num_workers: int | None,
        concurrency: int,
        timeout: float,
        bind: Binder = by_keyword,
    ) -> None:
        """Returns once every worker has loaded the function, or raises why one could not."""
        self._setup = Setup(_pickle(function, options, bind), [*sys.path, os.curdir])
        self._timeout = timeout
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # keeps `close` from missing a process that is being replaced
        self._closed = False
        self._threads: list[threading.Thread] = []
        self._processes = [_Process(self._setup) for _ in range(num_workers or _default_num_workers())]
        try:
            are_async = [process.load() for process in self._processes]
        except BaseException:
            self.close()
            raise
        self._batch_size = concurrency if all(are_async) else 1
        for slot in range(len(self._processes)):
            self._threads.append(threading.Thread(target=self._serve, args=(slot,), name="covey-reward", daemon=True))
            self._threads[-1].start()

    def submit(self, arguments: dict[str, Any]) -> Future[Outcome]:
        call = _Call(arguments, Future())
        self._calls.put(call)
        return call.future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes:
                process.kill()
        self._calls.put(None)
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            process.connection.close()

    def _serve(self, slot: int) -> None:
        while (batch := self._take()) is not None:
            try:
                self._run(slot, batch)
            except Exception as error:  # nobody may be left waiting for ever
                for call in batch:
                    if not call.future.done():
                        call.future.set_exception(error)

    def _take(self) -> list[_Call] | None:
        """The next batch, or None once the pool is closed."""
        batch: list[_Call] = []
        with suppress(queue.Empty):
            while len(batch) < self._batch_size:
                call = self._calls.get(block=not batch)
                if call is None:
                    self._calls.put(None)  # for the other threads
                    return batch or None
                if call.future.set_running_or_notify_cancel():
                    batch.append(call)
        return batch

    def _run(self, slot: int, batch: list[_Call]) -> None:
        if (lost := self._exchange(self._processes[slot], batch)) is None:
            return
        self._replace(slot)
        if len(batch) == 1:
            batch[0].future.set_result(lost)
            return
        for call in batch:
            if not call.future.done():
                self._run(slot, [call])

    def _exchange(self, process: _Process, batch: list[_Call]) -> Outcome | None:
        """Settle the calls that the process answers in time. Returns why it did not answer all, if so."""
        deadline = time.monotonic() + self._timeout
        try:
            process.connection.send([call.arguments for call in batch])
            for _ in batch:
                if not process.connection.poll(max(0, deadline - time.monotonic())):
                    return Outcome(problem=f"it ran past reward.timeout, {self._timeout:g} s")
                index, outcome = process.connection.recv()
                batch[index].future.set_result(outcome)
        except (EOFError, OSError):
            return Outcome(problem=f"its process ended with status {process.kill()}", worth_retrying=True)
        return None

    def _replace(self, slot: int) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("The scoring pool is closed.")
            self._processes[slot].kill()
            self._processes[slot].connection.close()
            self._processes[slot] = _Process(self._setup)
        self._processes[slot].load()


def _pickle(function: str | Callable[..., Any], options: Mapping[str, Any], bind: Binder) -> bytes:
    try:
        return cloudpickle.dumps((function, options, bind))
    except Exception as error:  # each type refuses to be pickled in its own way
        raise UserError(
            f"Cannot send the reward function to a scoring process: {error}. "
            "Create locks, files and clients inside the function, not around it."
        ) from None


def _default_num_workers() -> int:
    process = psutil.Process()
    num_cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return max(1, min(8, num_cores // 2))
