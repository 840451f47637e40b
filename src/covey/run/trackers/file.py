"""A file of JSON lines, one for each step, where verl's `file` logger puts it."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.run.trackers.client import Run, Sample


class Tracker:
    warning = None

    def __init__(self, run: Run) -> None:
        root = os.environ.get("VERL_FILE_LOGGER_ROOT") or "."
        path = Path(os.environ.get("VERL_FILE_LOGGER_PATH") or f"{root}/{run.project}/{run.name}.jsonl").expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        self.location = str(path)
        self._samples = _earlier_samples(path, run)
        self._file = path.open("wb")
        # The last line, and where it starts: it is written again if its step gains metrics.
        self._step: int | None = None
        self._data: dict[str, float] = {}
        self._offset = 0
        for step, values in run.history.items():
            self.log(step, values)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step == self._step:
            self._file.seek(self._offset)
            self._file.truncate()
        else:
            self._step, self._data, self._offset = step, {}, self._file.tell()
        self._data |= values
        samples = {"samples": self._samples[step]} if step in self._samples else {}
        self._file.write(metrics_line(step, self._data, **samples).encode())
        self._file.flush()

    def show(self, step: int, samples: Sequence[Sample]) -> None:
        """Pictures and videos only, by their paths. A text run's lines are exactly verl's."""
        if files := [sample for sample in samples if isinstance(sample.output, Path)]:
            self._samples[step] = [
                {"input": prompt, "output": str(path), "score": _finite(score)} for prompt, path, score in files
            ]

    def close(self, succeeded: bool) -> None:
        self._file.close()


def metrics_line(step: int, values: Mapping[str, float], **more: Any) -> str:
    """The run folder's metrics.jsonl has the same lines."""
    return json.dumps({"step": step, "data": {name: _finite(value) for name, value in values.items()}, **more}) + "\n"


def _earlier_samples(path: Path, run: Run) -> dict[int, Any]:
    """Those of the steps that a resumed run keeps. Its history holds only metrics."""
    samples = {}
    for line in path.read_bytes().splitlines() if run.history and path.is_file() else []:
        with suppress(ValueError, KeyError, TypeError):  # most lines have none, and the last may be cut short
            record = json.loads(line)
            if record["step"] in run.history:
                samples[record["step"]] = record["samples"]
    return samples


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN
