"""A few responses from a run's dumps. Only the start of a file is read, however many responses a step has."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from covey.report import MAX_LINES
from covey.report.pictures import thumbnail

MAX_BYTES = 2**24
MAX_STEPS, MAX_PROBLEMS, MAX_MEMBERS, MAX_OUTPUTS, MAX_CHARACTERS = 8, 8, 16, 12, 3000

Line = dict[str, Any]
_ADVANTAGE = " advantage"  # a name that no output of a reward has
_TOKENS = ("prompt_ids", "response_ids", "response_mask")
_FIELDS = {
    "input",
    "output",
    "gts",
    "score",
    "reward",
    "step",
    "uid",
    *_TOKENS,
    _ADVANTAGE,
}  # the rest are the reward's


class Dumps:
    """Of training or of validation. It shows the latest step, and a few that are evenly spread from the first on."""

    def __init__(self, folder: Path, has_pictures: bool, advantages: Path | None = None) -> None:
        """Only training has `advantages`."""
        self._folder, self._has_pictures, self._advantages = folder, has_pictures, advantages
        self._spread: list[int] = []
        self._latest: list[int] = []
        self._count, self._stride = 0, 1
        self._loaded: dict[int, list[dict[str, Any]]] = {}

    def note(self, step: int) -> None:
        """The step has been logged, so its dump is whole if it has one."""
        if not (self._folder / f"{step}.jsonl").exists():
            return
        if self._count % self._stride == 0:
            self._spread.append(step)
        if len(self._spread) == MAX_STEPS:
            self._spread, self._stride = self._spread[::2], 2 * self._stride
        self._latest, self._count = [step], self._count + 1

    def as_json(self) -> list[dict[str, Any]]:
        steps = sorted({*self._spread, *self._latest})
        self._loaded = {step: self._loaded.get(step) or self._groups(step) for step in steps}
        return [{"step": step, "groups": groups} for step, groups in self._loaded.items() if groups]

    def example(self, step: int, fits: Callable[[Mapping[str, Any]], bool]) -> dict[str, Any] | None:
        line = next(filter(fits, self._lines(step)), None)
        return self._group(step, [line]) if line else None

    def _groups(self, step: int) -> list[dict[str, Any]]:
        groups = [list(lines) for _, lines in groupby(self._lines(step), lambda line: line.get("uid"))]
        if not self._advantages:  # the same problems at every step
            return [self._group(step, lines[:1]) for lines in groups[:MAX_PROBLEMS]]
        groups.sort(key=lambda lines: all(line["score"] == lines[0]["score"] for line in lines))  # ties teach nothing
        return [self._group(step, lines) for lines in groups[: 1 if self._has_pictures else 3]]

    def _group(self, step: int, lines: list[Line]) -> dict[str, Any]:
        first = lines[0]
        return {
            "id": _text(first.get("uid")),
            "prompt": _text(first["input"]),
            "expected": None if first.get("gts") in (None, "") else _text(first["gts"]),
            "size": len(lines),
            "responses": [self._response(step, line) for line in lines[:MAX_MEMBERS]],
        }

    def _response(self, step: int, line: Line) -> dict[str, Any]:
        outputs = islice(((name, value) for name, value in line.items() if name not in _FIELDS), MAX_OUTPUTS)
        response = {
            "score": _number(line["score"]),
            "advantage": _number(line.get(_ADVANTAGE)),
            "outputs": [[_text(name), _number(v) if isinstance(v, float) else _text(v)] for name, v in outputs],
        }
        if not self._has_pictures:
            return response | {"text": _text(line["output"])}
        # The line's own path is from where the run was, and its folder may have moved since.
        return response | thumbnail(self._folder / str(step) / Path(str(line["output"])).name)

    def _lines(self, step: int) -> Iterator[Line]:
        advantages = []
        if self._advantages:
            with suppress(OSError, ValueError):  # older runs have none
                advantages = json.loads((self._advantages / f"{step}.json").read_bytes())
        with suppress(OSError), (self._folder / f"{step}.jsonl").open("rb") as file:  # users prune their dumps
            for row, text in enumerate(islice(file, MAX_LINES)):
                with suppress(ValueError):  # the line that a run was writing when it was killed
                    line = json.loads(text)
                    if isinstance(line, dict) and line.keys() >= {"input", "output", "score"}:
                        yield line | {_ADVANTAGE: advantages[row] if row < len(advantages) else None}
                if file.tell() > MAX_BYTES:
                    return


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if (excess := len(text) - MAX_CHARACTERS) <= 0:
        return text
    return f"{text[: MAX_CHARACTERS // 2]}\n[... {excess:,} characters ...]\n{text[-MAX_CHARACTERS // 2 :]}"


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
