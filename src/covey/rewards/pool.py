"""Worker processes that call the reward function under a time limit.

Callers put calls on one queue and get futures. Each process has a thread here that takes calls, sends them, and waits
for the answers. The clock starts when a call is sent, so queueing and start-up never count. When it runs out the
process is killed, and the thread starts another.

An async function's calls go in batches. If a batch is lost there is no telling which call was at fault, so each of
the unanswered ones is run again, alone.

While a plain function is quick, messages cost more than calls, and that cost falls on the process that drives the
device. So the calls that were submitted together go to one worker, which makes them in turn, each on its own clock. At
the first that is slow or lost, the rest go back on the queue, one by one.
"""

import json
import logging
import os
import pickle
import queue
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

import cloudpickle
import psutil

from covey.errors import UserError
from covey.rewards.worker import Binder, Loaded, Outcome, Setup, by_keyword
from covey.run import children

logger = logging.getLogger(__name__)

START_UP_SECONDS = 300
_LONGEST_POLL_MILLISECONDS = 2**31 - 1  # over three weeks; the system refuses more


class _Job:
    """Calls that were submitted together. Any worker's thread may settle any of them."""

    def __init__(self, size: int) -> None:
        self.future: Future[list[Outcome]] = Future()
        self.outcomes: dict[int, Outcome] = {}
        self._size = size

    def settle(self, position: int, outcome: Outcome) -> None:
        self.outcomes[position] = outcome
        if len(self.outcomes) == self._size:
            with suppress(InvalidStateError):  # it was cancelled, or another thread has just done this
                self.future.set_result([self.outcomes[position] for position in range(self._size)])


class _Call(NamedTuple):
    arguments: dict[str, Any]
    job: _Job
    position: int

    @property
    def is_settled(self) -> bool:
        return self.position in self.job.outcomes


class _Process:
    def __init__(self) -> None:
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")  # never written to
        with os.fdopen(their_lifeline):
            self._process, self.connection = children.start(
                "covey.rewards.worker",
                [their_lifeline],
                {"PYTHONUNBUFFERED": "1"},
                pass_fds=[their_lifeline],
                stdout=subprocess.PIPE,
                text=True,
                errors="replace",
            )
        self._readable, self._unread = select.poll(), b""
        self._readable.register(self.connection, select.POLLIN)
        self._relay = threading.Thread(target=_relay, args=(self._process.stdout,), name="covey-output", daemon=True)
        self._relay.start()

    def start_loading(self, setup: Setup) -> None:
        with suppress(OSError):  # it has ended, which waiting for it will tell
            self.connection.send(setup)

    def wait_until_loaded(self) -> Loaded:
        try:
            if not self.connection.poll(START_UP_SECONDS):
                raise UserError(f"The reward function did not finish loading in {START_UP_SECONDS} s.")
            loaded: Loaded = self.connection.recv()
        except (EOFError, OSError):
            loaded = Loaded(f"its process ended with status {self._process.wait()}")
        if loaded.problem:
            raise UserError(f"Cannot use the reward function: {loaded.problem}.")
        return loaded

    def answers(self, deadline: float) -> list[tuple[int, Outcome, bool]]:
        """All that have come, each with its call's index and whether that was slow. Empty if none comes in time."""
        parts = [self._unread]
        while b"\n" not in parts[-1]:
            if not self._readable.poll(min(1000 * max(0, deadline - time.monotonic()), _LONGEST_POLL_MILLISECONDS)):
                return []
            parts.append(os.read(self.connection.fileno(), 2**16))
            if not parts[-1]:
                raise EOFError
        *lines, self._unread = b"".join(parts).split(b"\n")
        answers = json.loads(b"[%b]" % b",".join(lines))
        return [(index, Outcome(**fields), was_slow) for index, fields, was_slow in answers]

    def kill(self) -> int:
        children.kill(self._process)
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
        wait: bool = True,
    ) -> None:
        """Without `wait`, the workers start while the caller does other things, and then calls `wait_until_ready`."""
        self._setup = Setup(_pickle(function, options, bind), [*sys.path, os.curdir])
        self._timeout = timeout
        self._calls: queue.SimpleQueue[list[_Call] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # keeps `close` from missing a process that is being replaced
        self._closed = self._is_async = self._is_quick = False
        self._concurrency = concurrency
        self._parameters: frozenset[str] | None = None
        self._threads: list[threading.Thread] = []
        self._processes = [_Process() for _ in range(num_workers or default_num_workers())]
        try:
            for process in self._processes:
                process.start_loading(self._setup)
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self) -> None:
        """Returns once every worker has loaded the function, or raises why one could not."""
        loaded, *_ = [process.wait_until_loaded() for process in self._processes]
        self._is_async, self._parameters = loaded.is_async, loaded.parameters
        for slot in range(len(self._processes)):
            self._threads.append(threading.Thread(target=self._serve, args=(slot,), name="covey-reward", daemon=True))
            self._threads[-1].start()

    def takes(self, argument: str) -> bool:
        """Whether the function would be given it. Ask once the pool is ready."""
        return self._parameters is None or argument in self._parameters

    def submit(self, arguments: Sequence[dict[str, Any]]) -> Future[list[Outcome]]:
        """One or more calls. Cancelling the future drops those that have not been sent."""
        job = _Job(len(arguments))
        calls = [_Call(its_own, job, position) for position, its_own in enumerate(arguments)]
        for together in [calls] if self._is_quick else [[call] for call in calls]:
            self._calls.put(together)
        return job.future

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
                    if not call.is_settled:
                        with suppress(InvalidStateError):
                            call.job.future.set_exception(error)

    def _take(self) -> list[_Call] | None:
        """The next batch, or None once the pool is closed."""
        batch: list[_Call] = []
        with suppress(queue.Empty):
            while len(batch) < (self._concurrency if self._is_async else 1):
                calls = self._calls.get(block=not batch)
                if calls is None:
                    self._calls.put(None)  # for the other threads
                    return batch or None
                if not calls[0].job.future.done():
                    batch += calls
        return batch

    def _run(self, slot: int, batch: list[_Call]) -> None:
        lost = self._exchange(self._processes[slot], batch)
        left = [call for call in batch if not call.is_settled]
        if not self._is_async:
            for call in left[1:] if lost else left:  # they were never begun
                self._calls.put([call])
        if not lost:
            return
        self._is_quick = False
        self._replace(slot)
        if self._is_async and len(batch) > 1:
            for call in left:
                self._run(slot, [call])
        else:
            left[0].job.settle(left[0].position, lost)

    def _exchange(self, process: _Process, batch: list[_Call]) -> Outcome | None:
        """Settle the calls that the process answers in time. Returns why, if it is of no more use."""
        # Pickled apart, they share nothing, so a function that changes its arguments harms no other call.
        message = [pickle.dumps(call.arguments) for call in batch]
        deadline, num_left, was_slow = time.monotonic() + self._timeout, len(batch), False
        try:
            process.connection.send(message)
            while num_left and not was_slow:
                if not (answers := process.answers(deadline)):
                    return Outcome(problem=f"it ran past reward.timeout, {self._timeout:g} s")
                num_left, was_slow = num_left - len(answers), answers[-1][2]
                if not self._is_async:
                    deadline, self._is_quick = time.monotonic() + self._timeout, not was_slow
                for index, outcome, _ in answers:
                    batch[index].job.settle(batch[index].position, outcome)
        except (EOFError, OSError):
            return Outcome(problem=f"its process ended with status {process.kill()}", worth_retrying=True)
        return None

    def _replace(self, slot: int) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("The scoring pool is closed.")
            self._processes[slot].kill()
            self._processes[slot].connection.close()
            self._processes[slot] = _Process()
        self._processes[slot].start_loading(self._setup)
        self._processes[slot].wait_until_loaded()


def _pickle(function: str | Callable[..., Any], options: Mapping[str, Any], bind: Binder) -> bytes:
    try:
        return cloudpickle.dumps((function, options, bind))
    except Exception as error:  # each type refuses to be pickled in its own way
        raise UserError(
            f"Cannot send the reward function to a scoring process: {error}. "
            "Create locks, files and clients inside the function, not around it."
        ) from None


def default_num_workers() -> int:
    process = psutil.Process()
    num_cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return max(1, min(8, num_cores // 2))
