"""Timing a trainer from outside, from one step's log line to the next."""

import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

Step = dict[str, float]


def timed_steps(command: list[object], timeout: float) -> Iterator[Step]:
    """Run Python with these arguments. Yields each step line's metrics, with the `seconds` since the line before."""
    previous = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True) as process:
        alarm = threading.Timer(timeout, process.kill)
        alarm.daemon = True
        alarm.start()
        for line in process.stdout:
            now = time.perf_counter()
            if not line.startswith("step:"):
                print(line, end="", flush=True)
                continue
            step = {key: float(value) for key, value in (field.rsplit(":", 1) for field in line.split(" - "))}
            step["seconds"], previous = now - previous, now
            yield step
        alarm.cancel()
    if process.returncode:
        print(f"The trainer ended with status {process.returncode}.")


def median(steps: list[Step], name: str) -> float:
    """Without the first step, which warms up."""
    return statistics.median(step[name] for step in steps[1:])
