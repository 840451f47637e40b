"""Weights & Biases.

W&B numbers the rows of a run, and drops a row whose number goes back, as a resumed run's steps do. So the charts are
drawn against a metric, and a row's number is its step only for as long as the steps rise.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from covey.run.trackers.client import SAMPLES_NAME, Run, Sample

_AXIS = "training/global_step"


class Tracker:
    def __init__(self, run: Run) -> None:
        keyless = _lacks_key()
        self._run = wandb.init(
            project=re.sub(r"[/\\#?%:]", "_", run.project),
            name=run.name,
            id=os.environ.get("WANDB_RUN_ID") or run.id,
            resume="allow",
            config=run.config,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            mode="offline" if keyless else None,
            settings=wandb.Settings(console="off", x_stats_pid=os.getppid()),  # measure the trainer, not this process
        )
        self._run.define_metric(_AXIS)
        self._run.define_metric("*", step_metric=_AXIS)

        # Offline, there is no server to say how many rows the run has.
        self._counter = run.folder / "wandb-next-row"
        saved = self._counter.read_text() if self._counter.exists() else ""
        self._next_row: int = max(self._run.step, int(saved or 0))

        folder = Path(self._run.settings.wandb_dir)
        self.location: str = self._run.url or str(folder)
        self.warning: str | None = None
        if keyless:
            self.warning = (
                "The wandb tracker has no API key, so it logs offline. To upload the run later: "
                f"wandb login && wandb sync {shlex.quote(str(folder))}/offline-run-*-{self._run.id}"
            )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._add(step, values, ends_row=True)

    def show(self, step: int, samples: Sequence[Sample]) -> None:
        rows = [[step, sample.input, _cell(sample), sample.score] for sample in samples]
        table = wandb.Table(columns=["step", *Sample._fields], data=rows)
        self._add(step, {SAMPLES_NAME: table}, ends_row=False)

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)

    def _add(self, step: int, data: Mapping[str, Any], ends_row: bool) -> None:
        row = max(step, self._next_row)
        self._next_row = row + 1 if ends_row else row
        self._counter.write_text(str(row + 1))
        self._run.log({**data, _AXIS: step}, step=row, commit=ends_row)


def _cell(sample: Sample) -> Any:
    if isinstance(sample.output, str):
        return sample.output
    return wandb.Video(sample.output) if sample.is_video else wandb.Image(sample.output)


def _lacks_key() -> bool:
    """Whether W&B would go online only by default, and finds no credentials. This connects to nothing."""
    chose_mode = os.environ.get("WANDB_MODE") or wandb.setup().settings.mode != "online"  # as `wandb offline` does
    return not chose_mode and not wandb.login(prompt=False, verify=False)
