"""The process that keeps a run's page fresh. It reads only the run folder, so the run does no work for it.

The run sends one message, which says how it ended, and this answers by writing the last page and exiting. What goes
back is the text of each failure.
"""

import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from covey.report import PAGE
from covey.report.page import write_page
from covey.report.reader import RunReader

PERIOD_SECONDS = 5.0
IDLE_RATIO = 30  # it rests this many times as long as it worked


def main() -> None:
    descriptor, folder, num_steps = sys.argv[1:]
    with suppress(EOFError, ConnectionError):  # the run was killed, and its folder may be another's by now
        _serve(Connection(int(descriptor)), Path(folder), int(num_steps))


def _serve(run: Connection, folder: Path, num_steps: int) -> None:
    reader, status, rest, is_stale = None, "running", PERIOD_SECONDS, False
    while status == "running":
        if run.poll(rest):
            status, is_stale = run.recv(), True
        start = time.process_time()
        try:
            reader = reader or RunReader(folder)
            is_stale |= reader.catch_up()
            if is_stale and reader.step is not None:
                write_page(folder / PAGE, [reader.as_json() | {"status": status, "numSteps": num_steps}])
            is_stale = False
        except Exception as error:  # a disk that is full now may not be next time
            run.send(str(error) or repr(error))
        rest = min(max(PERIOD_SECONDS, IDLE_RATIO * (time.process_time() - start)), 60)
