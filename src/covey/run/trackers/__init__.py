"""Sends a run's metrics to experiment trackers, none of which can stop, block or prompt it.

Each tracker's client runs in a process of its own. In ours, the clients would wrap stdout, set signal handlers and add
exit hooks that wait for the network, and a call that hung could not be ended.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.errors import UserError
from covey.extras import require
from covey.recipe.run import RunSettings
from covey.run.trackers.client import Run, Sample
from covey.run.trackers.relay import Relay

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 30.0


class Trackers:
    def __init__(
        self,
        settings: RunSettings,
        folder: Path,
        config: Mapping[str, Any],
        run_id: str,
        history: Mapping[int, Mapping[str, float]],
    ) -> None:
        """Start the trackers, and wait for none. A resumed run gives its old `run_id`, and the steps that it keeps."""
        kept = {step: dict(history[step]) for step in sorted(history)}
        run = Run(settings.project, settings.name, run_id, folder.absolute() / "trackers", dict(config), kept)
        self._relays: list[Relay] = []
        for name in dict.fromkeys(settings.trackers):
            try:
                if name != "file":
                    require(name, extra=name, purpose="It")
                self._relays.append(Relay(name, run))
            except (UserError, OSError) as error:
                logger.warning(f"The run goes on without the {name} tracker. {error}")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """The latest step may come again, with more metrics."""
        for relay in self._relays:
            relay.submit("log", step, dict(values))

    def show(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """Send validation samples, each with an `input`, an `output` and a `score`, before their step is logged.

        An output is text, or the absolute `Path` of a .jpg or an .mp4. The trackers read that later, so it must stay.
        """
        if not samples:
            return
        rows = [Sample(_encodable(row["input"]), _encodable(row["output"]), row["score"]) for row in samples]
        for relay in self._relays:
            relay.submit("show", step, rows)

    def close(self, succeeded: bool) -> None:
        """Give the trackers `CLOSE_SECONDS`, all together, to catch up and finish. Then end those that have not."""
        relays, self._relays = self._relays, []
        deadline = time.monotonic() + CLOSE_SECONDS
        try:
            for relay in relays:
                relay.submit("close", succeeded)
            for relay in relays:
                relay.wait(deadline)
        finally:  # a signal may cut the wait short
            for relay in relays:
                relay.kill()


def _encodable(value: Any) -> Any:
    """Half of a surrogate pair has no UTF-8 form, and would cost the whole table."""
    return value if isinstance(value, Path) else value.encode(errors="backslashreplace").decode()
