"""Everything that the loop reports goes through here, to the run folder, the console and the trackers."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from covey.recipe import Recipe
from covey.run.alerts import Alerts
from covey.run.console import CORE, Console, excerpt
from covey.run.folder import History, RunFolder
from covey.run.summaries import HOST_PEAK, host_peak, rates, training_metrics, validation_metrics
from covey.run.trackers import Trackers
from covey.stats import Metrics, merge
from covey.types import Draw, Group, Row, T

logger = logging.getLogger(__name__)

_OF_SCORES = re.compile(r"^reward/|critic/(score|rewards)/|^source/.*/score/mean$")


class _Shown(NamedTuple):
    """A validation problem's first response."""

    input: str
    output: str | Path
    score: float


class Journal:
    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        console: Console,
        trackers: Trackers,
        history: History,
        on_step: Callable[[], None],
    ) -> None:
        """`history` has the steps that were logged before a restart."""
        self._recipe, self._folder, self._console, self._trackers = recipe, folder, console, trackers
        self._history, self._on_step = history, on_step
        self._alerts = Alerts(recipe, history)
        self._examples: dict[int, list[tuple[Row, _Shown | None]]] = {}  # the first validation's, and the latest's
        self._results: dict[str, dict[int, float]] = {}  # each core validation metric, by step
        for step, values in history.items():
            self._note_results(step, values)

    def sampling(self, draws: Sequence[Draw]) -> AbstractContextManager[Callable[[], None]]:
        return self._console.bar("validating" if draws[0].validation else "sampling", len(draws))

    def has_validated(self, step: int) -> bool:
        return any(step in by_step for by_step in self._results.values())

    def record_training(self, step: int, groups: Sequence[Group[T]], are_scored: bool = True) -> Metrics:
        self._alerts.check_groups(groups)
        metrics = training_metrics(groups)
        return metrics if are_scored else {name: stat for name, stat in metrics.items() if not _OF_SCORES.search(name)}

    @contextmanager
    def dumping(self, step: int, groups: Sequence[Group[T]]) -> Iterator[None]:
        """The step's samples are written while the block keeps the device busy, and are whole however it ends."""
        settings = self._recipe.run
        if not (settings.samples_dir or settings.dump_samples) or step % settings.dump_every:
            yield
            return
        with ThreadPoolExecutor(1, "covey-dump") as thread:
            samples = thread.submit(self._dump, settings.samples_dir, "samples", step, groups)
            advantages = thread.submit(self._folder.dump_advantages, step, groups)
            yield
        samples.result()
        advantages.result()

    def record_validation(self, step: int, groups: Sequence[Group[T]]) -> Metrics:
        is_supervised = self._recipe.is_supervised
        metrics = merge(group.metrics for group in groups) if is_supervised else validation_metrics(groups)
        self._keep_if_it_differs(step, metrics)
        if not is_supervised:  # its responses are the data's, so there are none to show
            self._record_responses(step, groups)
        return metrics

    def log(self, step: int, metrics: Metrics) -> dict[str, float]:
        """Returns all that is now on record for the step."""
        earlier = self._history.get(step, {})
        if not metrics:
            return earlier
        values = {name: stat.value for name, stat in metrics.items()}
        if "timing_s/step" in values:
            values |= rates(values, sum(self._recipe.cluster.pool_sizes.values()))
            values[HOST_PEAK] = max(values.get(HOST_PEAK, 0), host_peak())
            self._on_step()
        values = dict(sorted(values.items()))
        if earlier:  # a resumed run's first validation joins that step's record
            self._folder.rewrite_metrics({**self._history, step: earlier | values})
        else:
            self._folder.append_metrics(step, values)
        self._alerts.check_metrics(step, values)
        self._console.show_step(step, values)
        self._trackers.log(step, values)
        self._note_results(step, values)
        return earlier | values

    def summarize(self) -> None:
        """Show the same problems, and the core metrics, from the first validation and the last."""
        for examples in zip(*self._examples.values(), strict=True):
            row = examples[0][0]
            self._console.print(f"\n{excerpt(_as_written(row.messages[-1].get('content')))}", style="bold")
            self._console.print(f"  expected: {excerpt(str(row.ground_truth))}")
            for step, (_, shown) in zip(self._examples, examples, strict=True):
                label = "before" if step == 0 else "after" if step == max(self._examples) else f"step {step}"
                if shown:
                    self._console.print(f"  {label + ':':9} {excerpt(str(shown.output))}  (reward {shown.score:g})")
        self._console.print("")
        for name, by_step in self._results.items():
            values = list(by_step.values())
            self._console.print(f"{name}: " + " -> ".join(f"{value:.3f}" for value in values[:1] + values[1:][-1:]))

    def _keep_if_it_differs(self, step: int, metrics: Metrics) -> None:
        """A resumed run validates its first step again, perhaps with another reward or other problems."""
        earlier, now = self._history.get(step, {}), {name: stat.value for name, stat in metrics.items()}
        changed = [name for name in earlier if name.startswith(CORE) and not _is_same(earlier[name], now.get(name))]
        if not changed:
            return
        folder = self._folder.set_validation_aside(step, self._dumps(self._recipe.run.validation_dir, "validation"))
        self._history[step] = {name: value for name, value in earlier.items() if not name.startswith(("val-", "val/"))}
        old = f"{changed[0]} was {earlier[changed[0]]:.3f}"
        logger.warning(f"Step {step} validates differently: {old}. That result is in {folder}.")

    def _record_responses(self, step: int, groups: Sequence[Group[T]]) -> None:
        settings = self._recipe.run
        # A reward can rise while the pictures decay, and only the pictures show it.
        if settings.validation_dir or settings.dump_samples or self._recipe.is_diffusion:
            files = self._dump(settings.validation_dir, "validation", step, groups)
        else:
            files = {}

        def first_of(group: Group[T]) -> _Shown | None:
            if not group.samples:
                return None
            record = group.samples[0].record()
            output = files[group.samples[0]] if files else record["output"]
            return _Shown(record["input"], output, group.scores[0].value)

        if len(self._examples) == 2:
            self._examples.popitem()
        self._examples[step] = [(g.draw.row, first_of(g)) for g in groups[: self._recipe.validation.show]]
        if count := settings.tracked_samples:
            # The same problems each time, from all through the files.
            picked = map(first_of, groups[:: max(1, len(groups) // count)][:count])
            self._trackers.show(step, [shown._asdict() for shown in picked if shown])

    def _dump(self, elsewhere: str | None, kind: str, step: int, groups: Sequence[Group[T]]) -> dict[T, Path]:
        return self._folder.dump(self._dumps(elsewhere, kind), step, groups)

    def _dumps(self, elsewhere: str | None, kind: str) -> Path:
        return Path(elsewhere).expanduser() if elsewhere else self._folder.path / kind

    def _note_results(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name.startswith(CORE):
                self._results.setdefault(name, {})[step] = value


def _is_same(old: float, new: float | None) -> bool:
    """Up to a GPU's rounding."""
    return new is not None and (math.isclose(old, new, rel_tol=1e-3) or (math.isnan(old) and math.isnan(new)))


def _as_written(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(str(part.get("text") or f"<{part.get('type')}>") for part in content)
    return str(content)
