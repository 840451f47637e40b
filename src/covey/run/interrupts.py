"""Signals that stop a run, held back while stopping would tear its state.

Outside `held`, a signal does at once what it would have done, which is to raise on the main thread. The run then
unwinds, and saves. From the first signal a clock runs; when it runs out, or on a second signal, the process ends where
it is. Every save is atomic, so the older checkpoint then stands.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Self

logger = logging.getLogger(__name__)

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 1.0  # a scheduler signals the process, and its wrapper passes the same signal on


class Interrupts:
    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._handlers: dict[int, Any] = {}
        self._num_holds = 0
        self._pending: int | None = None
        self._first_arrival: float | None = None
        self._clock: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            wanted = [number for number in SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._arrive) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._forget()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._num_holds += 1
        try:
            yield
        finally:
            self._num_holds -= 1
            if self._pending and not self._num_holds:
                number, self._pending = self._pending, None
                self._deliver(number, None)

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        # Under Python's own handler, Ctrl-C must leave the process alive: it may be a notebook's.
        may_exit = self._handlers[number] is not signal.default_int_handler
        if self._first_arrival is not None:
            if time.monotonic() - self._first_arrival < ECHO_SECONDS:
                return
            if may_exit:
                _give_up(number, "A second signal came")
            self._pending = None
            raise KeyboardInterrupt
        self._first_arrival = time.monotonic()
        if may_exit:
            reason = f"checkpoint.grace_seconds ({self._grace_seconds:g}) ran out"
            self._clock = threading.Timer(self._grace_seconds, _give_up, (number, reason))
            self._clock.daemon = True
            self._clock.start()
        # This thread may have been stopped in a write, or with the lock that starting any but a daemon takes.
        news = f"{signal.Signals(number).name} came. Updates and saves end first, unless another signal comes."
        threading.Thread(target=logger.info, args=(news,), daemon=True).start()
        if self._num_holds:
            self._pending = number
        else:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        if not callable(handler):
            sys.exit(128 + number)
        handler(number, frame)
        self._forget()  # the program's own handler chose to let the run go on

    def _forget(self) -> None:
        if self._clock:
            self._clock.cancel()
            self._clock.join()
        self._first_arrival = self._clock = None


def _give_up(number: int, reason: str) -> None:
    show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""  # a progress bar hides it
    with suppress(OSError):
        os.write(2, f"{show_cursor}{reason}, so the run ends now. Its last complete checkpoint stands.\n".encode())
    os._exit(128 + number)
