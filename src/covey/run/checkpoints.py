"""When a run saves, and what it keeps.

A save runs in a thread of its own, straight from the roles' tensors, while the next step samples. Those tensors change
only inside `updating`, which first waits for that thread. The roles' small state changes earlier in a step, so it is
copied as each step's updates end. So at any moment outside `updating`, the last finished step can be saved.
"""

import logging
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from covey.errors import RunError, UserError, WorkerError
from covey.protocols import Learner, Stateful
from covey.recipe import Recipe
from covey.run import storage
from covey.run.console import CORE
from covey.run.folder import as_json
from covey.run.interrupts import Interrupts
from covey.run.shelf import BEST, Shelf
from covey.stats import Metrics, in_phase, timed

logger = logging.getLogger(__name__)


class Checkpoints:
    def __init__(
        self,
        recipe: Recipe,
        shelf: Shelf,
        learners: Mapping[str, Learner[Any]],
        others: Mapping[str, Stateful],
        interrupts: Interrupts,
        steps_per_epoch: int = 0,
    ) -> None:
        every, self.interrupts = recipe.checkpoint.every, interrupts
        self._every = every if isinstance(every, int) else steps_per_epoch if every == "epoch" else None
        self._recipe, self._settings, self._shelf = recipe, recipe.checkpoint, shelf
        self._learners, self._roles = learners, {**learners, **others}
        self._mark(step=0)
        self._started_step = 0  # the last that was restored, or whose save was begun
        self._scores: dict[int, float] = {}  # by step, of the metric that picks the best
        self._idle = threading.Event()
        self._idle.set()
        self._failure: RunError | None = None

    def restore(self, checkpoint: storage.Checkpoint) -> None:
        for name in self._roles.keys() & checkpoint.roles.keys():
            if name in self._learners:
                self._learners[name].load(checkpoint.path / name)
            self._roles[name].restore(checkpoint.roles[name]["values"])
        self._mark(checkpoint.step)
        self._started_step = checkpoint.step

    def recall(self, history: Mapping[int, Mapping[str, float]]) -> None:
        """Take note of the steps that were logged before a restart."""
        if best := self._settings.best:
            self._scores = {step: _merit(best, values) for step, values in history.items() if best in values}

    @contextmanager
    def updating(self, step: int, metrics: list[Metrics]) -> Iterator[None]:
        if not self._idle.is_set():
            with timed("save_checkpoint", metrics):
                self._idle.wait()
        self.wait()
        with self.interrupts.held():
            yield
            self._mark(step)

    def offer(self, values: Mapping[str, float]) -> None:
        """Start saving the last step if it is due, or if these, its metrics, make it the best so far."""
        every, best, is_best = self._every, self._settings.best, False
        if best and best in values:
            merit = _merit(best, values)
            is_best = all(merit > self._scores[step] for step in self._shelf.steps() if step in self._scores)
            self._scores[self.step] = merit
        elif best and (names := [name for name in values if name.startswith(CORE)]):
            raise UserError(f"checkpoint.best is {best}, which validation did not log. It logged {', '.join(names)}.")
        if self.step == self._started_step:
            self._prune()  # an earlier run may have been killed before it could
        elif is_best or (every and self.step % every == 0):
            with in_phase("save_checkpoint"):
                self._start()

    def finish(self) -> None:
        """A run that has checkpoints ends with one, so that the same command does not take it up again."""
        if self._settings.every or self._started_step:
            self.save_now()

    def save_now(self) -> None:
        """Save the last finished step, unless it is saved already, or the next has made only some of its updates."""
        self.wait()
        if self.step > self._started_step and self._num_updates == self._count_updates():
            self._start()
            self.wait()

    def wait(self) -> None:
        self._idle.wait()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _mark(self, step: int) -> None:
        """Note that this step is the last finished one, and what the roles hold after it."""
        self._states = {name: role.state() for name, role in self._roles.items()}
        self.step, self._num_updates = step, self._count_updates()

    def _count_updates(self) -> int:
        return sum(learner.num_updates for learner in self._learners.values())

    def _start(self) -> None:
        if not all(learner.is_finite() for learner in self._learners.values()):
            raise RunError(f"The weights are not finite after step {self.step}, and were not saved. Lower the rate.")
        with self.interrupts.held():
            self._started_step = self.step
            self._idle.clear()
            threading.Thread(target=self._save, args=(self.step,), name="covey-checkpoint", daemon=True).start()

    def _save(self, step: int) -> None:
        partial = self._shelf.partial_path(step)
        try:
            for name, learner in self._learners.items():
                learner.save(partial / name)
            storage.seal(partial, step, as_json(self._recipe), self._states)
            self._shelf.commit(step)
            logger.info(f"Saved {self._shelf.path(step)}.")
            self._prune()
        except Exception as error:  # each library that writes has its own error for a full disk
            shutil.rmtree(partial, ignore_errors=True)
            cannot = RunError(
                f"Cannot save step {step} in {self._shelf.folder}: {error}. The earlier checkpoints are untouched. "
                "Make room or fix that, then run the same command."
            )
            self._failure = error if isinstance(error, WorkerError) else cannot
        finally:
            self._idle.set()

    def _prune(self) -> None:
        if self._recipe.validation.only:
            return
        steps = self._shelf.steps()
        scored = [step for step in steps if step in self._scores]
        # A run that is resumed without the setting must not delete what an earlier one kept.
        best = max(scored, key=self._scores.__getitem__, default=self._shelf.pointed_at(BEST))
        if best in steps:
            self._shelf.point(BEST, best)
        else:
            (self._shelf.folder / BEST).unlink(missing_ok=True)
        for step in steps[: -self._settings.keep] if self._settings.keep else ():
            if step != best:
                self._shelf.delete(step)


def _merit(name: str, values: Mapping[str, float]) -> float:
    return -values[name] if name.endswith("/loss") else values[name]
