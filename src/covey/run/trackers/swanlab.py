"""SwanLab. It keeps the first value that a metric had at a step, so a step that is run again does not change."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import swanlab

from covey.run.trackers.client import SAMPLES_NAME, Run, Sample


class Tracker:
    def __init__(self, run: Run) -> None:
        settings = swanlab.Settings()  # from the environment and SwanLab's own files
        keyless = not os.environ.get("SWANLAB_MODE") and settings.mode == "online" and not settings.api_key
        chose_folder = "log_dir" in settings.model_fields_set or os.environ.get("SWANLAB_LOGDIR")
        folder: Path = settings.log_dir if chose_folder else run.folder / "swanlab"
        self._run = swanlab.init(
            project=re.sub(r"[^0-9a-zA-Z_+.-]", "_", run.project),
            name=run.name,
            id=settings.run.id or run.id,
            resume="allow",
            config=run.config,
            log_dir=str(folder),
            mode="offline" if keyless else settings.mode,
            settings=swanlab.Settings(interactive=False, terminal=swanlab.Settings.Terminal(proxy_type="none")),
        )
        self.location: str = self._run.url if self._run.mode == "online" else str(folder)
        self.warning: str | None = None
        if self._run.mode != settings.mode:  # SwanLab also goes offline by itself
            self.warning = (
                f"The swanlab tracker {'has no API key' if keyless else 'cannot connect'}, so it logs offline. To "
                f"upload the run later: swanlab login && swanlab sync {shlex.quote(str(folder))}/run-*-{self._run.id}"
            )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(values, step=step)

    def show(self, step: int, samples: Sequence[Sample]) -> None:
        self._run.log({SAMPLES_NAME: [_media(sample) for sample in samples]}, step=step)

    def close(self, succeeded: bool) -> None:
        self._run.finish("success" if succeeded else "aborted")


def _media(sample: Sample) -> Any:
    score = f"score {sample.score:g}"
    if isinstance(sample.output, str):
        return swanlab.Text(f"{sample.input}\n\n{sample.output}", caption=score)
    kind = swanlab.Video if sample.is_video else swanlab.Image
    return kind(str(sample.output), caption=f"{score}: {sample.input}")
