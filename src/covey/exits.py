"""How a command ends: 0 finished, 2 the user's mistake, 128 + the signal if interrupted, and 1 otherwise."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from covey.errors import RunError, UserError


@contextmanager
def exit_status() -> Iterator[None]:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _stop)
    try:
        yield
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _stop(number: int, _: FrameType | None) -> NoReturn:
    """Unwind, so that the run saves and its workers are ended."""
    sys.exit(128 + number)
