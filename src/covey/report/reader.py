"""A run folder -> what its page shows. It reads each step once, and holds no more of a long run than of a short one."""

import json
import math
from pathlib import Path
from typing import Any

from covey.errors import UserError
from covey.report import ADVANTAGES
from covey.report.curves import MAX_POINTS, Curve
from covey.report.diagnoses import EXAMPLES, Diagnosis, Watch
from covey.report.dumps import Dumps
from covey.report.settings import as_shown, read_settings, uses_rewards

MAX_METRICS = 1000
# These have the page's main charts. The rest keep fewer points, since there are a hundred of them.
_DETAILED = ("critic/score/mean", "val-core/", "val/", "train/", "response_length/mean", "rollout_corr/k3_kl", "actor/")


class RunReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "metrics.jsonl"
        self._settings = read_settings(folder)
        self._start_over()

    def catch_up(self) -> bool:
        """Read the steps that were logged since the last call, and say if there were any."""
        try:
            with self._path.open("rb") as file:
                # A resumed run writes the file anew when it adds a validation to a step that is already there.
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._start_over()
                    file.seek(0)
                num_lines = self._num_lines
                for line in file:
                    if not self._read(line):
                        break
        except FileNotFoundError:
            return False
        except OSError as error:
            raise UserError(f"Cannot read {self._path}: {error.strerror}.") from None
        return self._num_lines > num_lines

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self._folder.resolve().name,
            "step": self.step,
            "settings": as_shown(self._settings),
            "curves": {name: curve.as_json() for name, curve in sorted(self._curves.items())},
            "hasMoreMetrics": self._has_more_metrics,
            "diagnoses": list(self._diagnoses.values()),
            "hasResponses": uses_rewards(self._settings),
            "training": self._training.as_json(),
            "validation": self._validation.as_json(),
        }

    def _start_over(self) -> None:
        self.step: int | None = None
        self._offset, self._num_lines, self._last_line = 0, 0, b""
        self._curves: dict[str, Curve] = {}
        self._has_more_metrics = False
        self._watch, self._diagnoses = Watch(self._settings), dict[str, dict[str, Any]]()
        has_pictures = bool(self._settings.get("diffusion.method"))
        self._training = Dumps(self._dump_folder("samples"), has_pictures, self._folder / ADVANTAGES)
        self._validation = Dumps(self._dump_folder("validation"), has_pictures)

    def _dump_folder(self, kind: str) -> Path:
        return Path(str(self._settings.get(f"run.{kind}_dir") or self._folder.absolute() / kind)).expanduser()

    def _read(self, line: bytes) -> bool:
        """False for a last line that is still being written, or was when its run was killed."""
        try:
            if line.strip():
                self._add(*_parse(line))
        except ValueError as error:
            if not line.endswith(b"\n"):
                return False
            raise UserError(
                f'{self._path}, line {self._num_lines + 1} is not like {{"step": 3, "data": {{"name": 0.5}}}} in '
                f"UTF-8: {error}. Mend the line, or delete it."
            ) from None
        self._offset, self._num_lines, self._last_line = self._offset + len(line), self._num_lines + 1, line
        return True

    def _add(self, step: int, values: dict[str, float]) -> None:
        if self.step is not None and step <= self.step:
            raise ValueError(f"step {step} comes after step {self.step}")
        self.step = step
        for name, value in values.items():
            if name not in self._curves:
                if len(self._curves) == MAX_METRICS:
                    self._has_more_metrics = True
                    continue
                self._curves[name] = Curve(MAX_POINTS if name.startswith(_DETAILED) else MAX_POINTS // 4)
            self._curves[name].add(step, value)
        for diagnosis in self._watch.see(step, values):
            if diagnosis.kind not in self._diagnoses:
                self._diagnoses[diagnosis.kind] = self._described(diagnosis, step)
            self._diagnoses[diagnosis.kind]["lastStep"] = step
        if uses_rewards(self._settings):
            self._training.note(step)
            if "timing_s/testing" in values:
                self._validation.note(step)

    def _described(self, diagnosis: Diagnosis, step: int) -> dict[str, Any]:
        example = self._training.example(step, EXAMPLES[diagnosis.example]) if diagnosis.example else None
        return diagnosis._asdict() | {"firstStep": step, "example": example}


def _parse(line: bytes) -> tuple[int, dict[str, float]]:
    match json.loads(line):
        case {"step": int(step), "data": dict(data)}:
            try:
                return step, {name: math.nan if value is None else value + 0.0 for name, value in data.items()}
            except (TypeError, OverflowError):
                raise ValueError("a metric is not a number") from None
    raise ValueError("it has no step, or no data")
