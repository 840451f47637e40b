"""TensorBoard's event files, written without torch, whose import would cost this process seconds and much memory."""

import html
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from covey.run.trackers.client import SAMPLES_NAME, Run, Sample


class Tracker:
    warning = None

    def __init__(self, run: Run) -> None:
        folder = os.environ.get("TENSORBOARD_DIR") or f"tensorboard_log/{run.project}/{run.name}"
        self.location = folder if "://" in folder else str(Path(folder).expanduser())
        self._writer = EventFileWriter(self.location)
        # A start hides what older files hold from its step on. A fresh run needs one too: readers skip the first.
        self._write(max(run.history, default=-1) + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(step, summary=Summary(value=scalars))

    def show(self, step: int, samples: Sequence[Sample]) -> None:
        """A picture can have no caption here, so its row of the table names it. A video's row gives its path."""
        rows = [Sample._fields, *(self._draw(step, number, sample) for number, sample in enumerate(samples))]
        table = [[_verbatim(str(cell)) for cell in row] for row in rows]
        self._write(step, summary=text_pb(SAMPLES_NAME, table))

    def close(self, succeeded: bool) -> None:
        self._writer.close()

    def _draw(self, step: int, number: int, sample: Sample) -> Sample:
        if isinstance(sample.output, str) or sample.is_video:
            return sample
        from PIL import Image  # which older TensorBoards do not install, and a text run does not need

        tag = f"{SAMPLES_NAME}/{number}"
        with Image.open(sample.output) as file:
            image = Summary.Image(width=file.width, height=file.height, encoded_image_string=sample.output.read_bytes())
        self._write(step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))
        return sample._replace(output=tag)

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _verbatim(text: str) -> str:
    """The text tab renders HTML even with Markdown switched off, and finds code fences even inside an HTML block."""
    return "<pre>" + html.escape(text).replace("`", "&#96;").replace("~", "&#126;") + "</pre>"
