"""Timing a trainer from outside, from one step's log line to the next."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import psutil

Step = dict[str, float]

_CAPPED = """
import torch
from covey.cli import main
if torch.cuda.is_available():
    torch.cuda.set_per_process_memory_fraction(min(1.0, {cap} / torch.cuda.mem_get_info()[1]))
main()
"""


def covey_command(device_bytes: float | None = None) -> list[object]:
    """Python's arguments for the `covey` command, in a process whose allocator may be capped first."""
    return ["-c", _CAPPED.format(cap=device_bytes)] if device_bytes else ["-m", "covey"]


class _HostMemory(threading.Thread):
    """Samples what a process and all its descendants hold."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.peak, self.done, self._process = 0, threading.Event(), psutil.Process(pid)

    def run(self) -> None:
        while not self.done.wait(0.5):
            with suppress(psutil.Error):  # one of them has just ended
                # Forked compilers share most of their pages, so each is charged its part. Working that out would stall
                # a process as large as the trainer, which is charged for all that it has mapped, files included.
                others = [child.memory_full_info() for child in self._process.children(recursive=True)]
                held = self._process.memory_info().rss + sum(getattr(info, "pss", 0) or info.rss for info in others)
                self.peak = max(self.peak, held)


def timed_steps(
    command: list[object],
    timeout: float,
    environment: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] = lambda line: None,
) -> Iterator[Step]:
    """Run Python with these arguments. Its other lines are shown with the seconds since the command.

    Yields each step line's metrics, with the `seconds` since the line before, the `time` by the wall's clock, and the
    most `host_bytes` so far.
    """
    started = previous = time.perf_counter()
    arguments, variables = [sys.executable, *map(str, command)], {**os.environ, **(environment or {})}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=variables) as process:
        alarm, memory = threading.Timer(timeout, process.kill), _HostMemory(process.pid)
        alarm.daemon = True
        alarm.start()
        memory.start()
        for line in process.stdout:
            now = time.perf_counter()
            if not line.startswith("step:"):
                print(f"[{now - started:6.1f}] {line}" if line.strip() else line, end="", flush=True)
                on_line(line)
                continue
            step = {key: float(value) for key, value in (field.rsplit(":", 1) for field in line.split(" - "))}
            step["seconds"], previous = now - previous, now
            yield step | {"time": time.time(), "host_bytes": memory.peak}
        alarm.cancel()
        memory.done.set()
    if process.returncode:
        cause = f", at its --timeout of {timeout:g} s" if time.perf_counter() - started >= timeout else ""
        print(f"The trainer ended with status {process.returncode}{cause}.")
