"""Everything that the loop reports goes through here, to the run folder and the console."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from covey.recipe import Recipe
from covey.run.alerts import Alerts
from covey.run.console import Console, excerpt
from covey.run.folder import RunFolder
from covey.run.summaries import training_metrics, validation_metrics
from covey.stats import Metrics
from covey.types import Draw, Group, T


class Journal:
    def __init__(self, recipe: Recipe, folder: RunFolder, console: Console, on_step: Callable[[], None]) -> None:
        self._recipe, self._folder, self._console, self._on_step = recipe, folder, console, on_step
        self._alerts = Alerts(recipe.run.max_sampler_kl)
        self._examples: dict[int, Sequence[Group[Any]]] = {}  # by step: the first validation, and the latest
        self._results: dict[str, list[float]] = {}  # each core validation metric, as the run went

    def sampling(self, draws: Sequence[Draw]) -> AbstractContextManager[Callable[[], None]]:
        return self._console.bar("validating" if draws[0].validation else "sampling", len(draws))

    def record_training(self, step: int, groups: Sequence[Group[T]]) -> Metrics:
        if self._recipe.run.dump_samples:
            self._folder.dump("samples", step, groups)
        self._alerts.check_groups(groups)
        return training_metrics(groups)

    def record_validation(self, step: int, groups: Sequence[Group[T]]) -> Metrics:
        if self._recipe.run.dump_samples:
            self._folder.dump("validation", step, groups)
        if len(self._examples) == 2:
            self._examples.popitem()
        self._examples[step] = groups[: self._recipe.validation.show]
        return validation_metrics(groups)

    def log(self, step: int, metrics: Metrics) -> None:
        if not metrics:
            return
        values = {name: stat.value for name, stat in metrics.items()}
        if step:
            values["perf/time_per_step"] = values["timing_s/step"]
            values["perf/throughput"] = values.get("perf/total_num_tokens", 0) / values["timing_s/step"]
            self._on_step()
        values = dict(sorted(values.items()))
        self._folder.append_metrics(step, values)
        self._console.show_step(step, values)
        self._alerts.check_metrics(values)
        for name, value in values.items():
            if name.startswith("val-core/"):
                self._results.setdefault(name, []).append(value)

    def summarize(self) -> None:
        """Show the same problems, and the core metrics, from the first validation and the last."""
        for groups in zip(*self._examples.values(), strict=True):
            row = groups[0].draw.row
            self._console.print(f"\n{excerpt(str(row.messages[-1].get('content')))}", style="bold")
            self._console.print(f"  expected: {excerpt(str(row.ground_truth))}")
            for step, group in zip(self._examples, groups, strict=True):
                label = "before" if step == 0 else "after" if step == max(self._examples) else f"step {step}"
                if group.samples:
                    answer = excerpt(group.samples[0].record()["output"])
                    self._console.print(f"  {label + ':':9} {answer}  (reward {group.scores[0].value:g})")
        self._console.print("")
        for name, values in self._results.items():
            self._console.print(f"{name}: " + " -> ".join(f"{value:.3f}" for value in values[:1] + values[1:][-1:]))
