"""A tracker's process: it starts one client, then answers the run's calls until it is closed or the run is gone.

Every call is made under an alarm that has no handler, so the kernel ends a client that hangs, even if the run has died.
"""

import importlib
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NamedTuple

from covey.run.trackers.client import Client


class Reply(NamedTuple):
    location: str | None = None
    warning: str | None = None
    problem: str | None = None
    is_last: bool = False


def main() -> None:
    connection, name, stall_seconds = Connection(int(sys.argv[1])), sys.argv[2], int(sys.argv[3])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to the whole job, whose last step is to come
    run = connection.recv()
    signal.alarm(stall_seconds)
    try:
        client: Client = importlib.import_module(f"{__package__}.{name}").Tracker(run)
    except Exception as error:
        connection.send(Reply(problem=f"could not start ({_record(error)})", is_last=True))
        return

    reply = Reply(client.location, client.warning)
    while not reply.is_last:
        signal.alarm(0)
        try:
            connection.send(reply)
            method, arguments = connection.recv()
        except (EOFError, OSError):  # the run was killed; the client may still hold steps that it has not written
            signal.alarm(stall_seconds)
            client.close(succeeded=False)
            return
        signal.alarm(stall_seconds)
        reply = Reply(is_last=method == "close")
        try:
            getattr(client, method)(*arguments)
        except Exception as error:  # later calls are still tried: a server may come back
            reply = reply._replace(problem=f"failed, and may miss some steps ({_record(error)})")
    connection.send(reply)


def _record(error: Exception) -> str:
    """Put the traceback in this process's output, and return one line for the console."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
