"""A file of JSON lines, one for each step, where verl's `file` logger puts it."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from covey.run.trackers.client import Run, Sample


class Tracker:
    warning = None

    def __init__(self, run: Run) -> None:
        root = os.environ.get("VERL_FILE_LOGGER_ROOT") or "."
        path = Path(os.environ.get("VERL_FILE_LOGGER_PATH") or f"{root}/{run.project}/{run.name}.jsonl").expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        self.location = str(path)
        self._file = path.open("wb")
        # The last line, and where it starts: it is written again if its step gains metrics.
        self._step: int | None = None
        self._data: dict[str, float | None] = {}
        self._offset = 0
        for step, values in run.history.items():
            self.log(step, values)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step == self._step:
            self._file.seek(self._offset)
            self._file.truncate()
        else:
            self._step, self._data, self._offset = step, {}, self._file.tell()
        self._data |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._file.write(json.dumps({"step": step, "data": self._data}).encode() + b"\n")
        self._file.flush()

    def show(self, step: int, samples: Sequence[Sample]) -> None:
        """The format has no place for samples."""

    def close(self, succeeded: bool) -> None:
        self._file.close()
