"""What a tracker's client is given, and what it must do. Each module named after a tracker has one, `Tracker`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

SAMPLES_NAME = "val/generations"


@dataclass(frozen=True)
class Run:
    project: str
    name: str
    id: str  # stays the same when the run is resumed
    folder: Path  # for the trackers' own files
    config: dict[str, Any]
    history: dict[int, dict[str, float]]  # the steps that a resumed run keeps, in order


class Sample(NamedTuple):
    input: str
    output: str | Path  # text, or a picture's or a video's file
    score: float

    @property
    def is_video(self) -> bool:
        return isinstance(self.output, Path) and self.output.suffix == ".mp4"


class Client(Protocol):
    """It has a process to itself, so it may block, raise, print and change the environment."""

    location: str  # where the user will find the metrics
    warning: str | None  # why they are not going where the user expects, and what to do

    def __init__(self, run: Run) -> None: ...

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def show(self, step: int, samples: Sequence[Sample]) -> None: ...

    def close(self, succeeded: bool) -> None: ...
