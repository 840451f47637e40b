"""The run's end of one tracker's process.

The run puts calls on a queue and goes on. A thread takes them one at a time, sends each to the process, and waits for
the reply. The run waits for that thread only when it ends, and then not for long.
"""

import logging
import queue
import signal
import threading
import time
from typing import Any, Literal

from covey.run import children
from covey.run.trackers.client import Run
from covey.run.trackers.worker import Reply

logger = logging.getLogger(__name__)

MAX_BACKLOG = 10_000
STALL_SECONDS = 300  # a little longer than MLflow goes on retrying a request
# Without these, the clients go online even when they log to disk.
_NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # read on import
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",  # SwanLab runs `pip list`
}


class Relay:
    def __init__(self, name: str, run: Run) -> None:
        self._name, self._output_path = name, run.folder / f"{name}.log"
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._first_problem = threading.Lock()  # taken once and kept, by whichever thread has one to report
        run.folder.mkdir(parents=True, exist_ok=True)
        with self._output_path.open("ab") as output:
            self._process, self._connection = children.start(
                "covey.run.trackers.worker", [name, STALL_SECONDS], _NO_TELEMETRY, stdout=output
            )
        self._thread = threading.Thread(target=self._serve, args=(run,), name=f"covey-{name}", daemon=True)
        self._thread.start()

    def submit(self, method: Literal["log", "show", "close"], *arguments: Any) -> None:
        if not self._thread.is_alive():
            return
        if method == "close" or self._calls.qsize() < MAX_BACKLOG:
            self._calls.put((method, arguments))
        else:
            self._report("is too far behind, and will miss some steps")

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._report("did not finish in time, and may have missed some steps")

    def kill(self) -> None:
        children.kill(self._process)
        self._thread.join(timeout=1)  # a process that waits on a dead file server may outlast even that signal

    def _serve(self, run: Run) -> None:
        try:
            with self._connection:
                goes_on = self._exchange(run)
                while goes_on:
                    goes_on = self._exchange(self._calls.get())
        except (EOFError, OSError):
            status = self._process.wait()
            cause = f"it hung for {STALL_SECONDS} s" if status == -signal.SIGALRM else f"it ended with status {status}"
            self._report(f"has stopped: {cause}")
        self._process.wait()

    def _exchange(self, request: object) -> bool:
        self._connection.send(request)
        reply: Reply = self._connection.recv()
        if reply.problem:
            self._report(reply.problem)
        elif reply.warning:
            logger.warning(reply.warning)
        elif reply.location:
            logger.info(f"The {self._name} tracker logs to {reply.location}")
        return not reply.is_last

    def _report(self, problem: str) -> None:
        if self._first_problem.acquire(blocking=False):
            logger.warning(
                f"The {self._name} tracker {problem}. Training and metrics.jsonl are not affected. "
                f"Its output is in {self._output_path}."
            )
