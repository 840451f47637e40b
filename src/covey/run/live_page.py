"""Keeps report.html fresh while a run goes, from another process. Nothing that befalls that one can harm the run."""

import logging
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from covey.report import PAGE
from covey.run import children

logger = logging.getLogger(__name__)

LAST_PAGE_SECONDS = 30.0


@contextmanager
def live_page(folder: Path, num_steps: int) -> Iterator[None]:
    """The folder must already be as the run will go on from it."""
    try:
        process, connection = children.start(
            "covey.report.worker", [folder.absolute(), num_steps], {}, stdout=subprocess.DEVNULL
        )
    except OSError as error:
        _warn(folder, str(error))
        yield
        return
    listener = threading.Thread(target=_listen, args=(process, connection, folder), name="covey-page", daemon=True)
    listener.start()
    logger.info(f"To follow the run, open {folder / PAGE}.")
    status = "stopped"
    try:
        yield
        status = "finished"
    finally:
        try:
            with suppress(OSError):  # it has died, which the listener has told of
                connection.send(status)
            listener.join(LAST_PAGE_SECONDS)
        finally:
            children.kill(process)
        listener.join(1)  # a process that waits on a dead file system outlives even that
        if not listener.is_alive():
            connection.close()


def _listen(process: "subprocess.Popen[bytes]", connection: Connection, folder: Path) -> None:
    """Tell of the first failure, and return when the process has ended."""
    has_warned = False
    with suppress(EOFError, OSError):
        while True:
            cause = connection.recv()
            if not has_warned:
                _warn(folder, cause)
            has_warned = True
    if (code := process.wait()) and not has_warned:
        _warn(folder, f"its process ended with status {code}")


def _warn(folder: Path, cause: str) -> None:
    logger.warning(
        f"Cannot write {folder / PAGE}: {cause.rstrip('.')}. The run is not affected, and `covey report` can write it."
    )
