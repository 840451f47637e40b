"""Starting and ending the processes that work for a run: those that score, and those that talk to trackers."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


def start(
    module: str, arguments: Sequence[object], environment: Mapping[str, str], pass_fds: Sequence[int] = (), **pipes: Any
) -> tuple[subprocess.Popen[Any], Connection]:
    """Call the module's `main` in a fresh interpreter. Its first argument is its end of the connection."""
    entry = f"from {module} import main; main()"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", entry, *map(str, [theirs.fileno(), *arguments])],
            pass_fds=[theirs.fileno(), *pass_fds],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C passes it by, it has no terminal to ask on, and it leads a group
            **pipes,
        )
        return process, Connection(ours.detach())


def kill(process: subprocess.Popen[Any]) -> None:
    """And whatever it has started."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):  # it has just ended
            os.killpg(process.pid, signal.SIGKILL)
