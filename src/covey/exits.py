"""How a command ends: 0 finished, 2 the user's mistake, 128 + the signal if interrupted, and 1 otherwise."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from covey import broken_packages
from covey.errors import RunError, UserError, printable


@contextmanager
def exit_status() -> Iterator[None]:
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
    handlers = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
    try:
        yield
    except (UserError, RunError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception as error:
        if not (explanation := broken_packages.explain(error)):
            raise
        print(*map(printable, (f"Error: {explanation[0]}", explanation[1])), sep="\n", file=sys.stderr)
        sys.exit(2)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stop(number: int, _: FrameType | None) -> NoReturn:
    """Unwind, so that the run saves and its workers are ended."""
    sys.exit(128 + number)
