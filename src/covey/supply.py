"""Which groups a step trains on: the next batch of prompts or, with DAPO's filter, the next that teach something."""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic

from covey.buffer import Buffer
from covey.data.order import Plan
from covey.errors import RunError, UserError
from covey.stats import Metrics, Stat, merge, summed
from covey.types import Draw, Group, Score, State, T

logger = logging.getLogger(__name__)

Progress = Callable[[Sequence[Draw]], AbstractContextManager[Callable[[], None]]]


class Supply(Generic[T]):
    def __init__(self, plan: Plan, buffer: Buffer[T]) -> None:
        self._plan, self._buffer = plan, buffer
        self._num_batches = 0  # the whole position in the data
        rows = plan.train_rows
        some = b"".join(row.prompt_ids.numpy().tobytes() for row in rows[:: max(1, len(rows) // 1000)])
        self._rows = f"{len(rows)}:{zlib.crc32(some):08x}"  # enough to tell that they have changed

    def for_validation(self, progress: Progress) -> list[Group[T]]:
        return self._take(self._plan.validation_draws(), progress)[0]

    def for_training(self, progress: Progress) -> tuple[list[Group[T]], Metrics]:
        settings = self._plan.recipe.train
        kept: list[Group[T]] = []
        metrics = [{"training/epoch": summed(self._plan.epoch(self._num_batches + 1))}]
        for _ in range(settings.max_filter_rounds):
            self._num_batches += 1
            groups, timing = self._take(self._plan.draws(self._num_batches), progress)
            if not settings.filter_by:
                return groups, merge([*metrics, timing])
            useful = [group for group in groups if _varies(group, settings.filter_by)]
            dropped = Stat(len(groups) - len(useful), len(groups))
            metrics += [timing, {"train/num_gen_batches": summed(1), "reward/filtered_groups": dropped}]
            kept += useful
            if len(kept) >= settings.prompts_per_step:
                return kept[: settings.prompts_per_step], merge(metrics)
        raise RunError(
            f"In {settings.max_filter_rounds} batches of prompts, only {len(kept)} groups had responses that differ in "
            f"{settings.filter_by}, and a step needs {settings.prompts_per_step}. The problems are too easy or too "
            "hard for this model, or the reward never varies. To go on drawing, raise train.max_filter_rounds."
        )

    def state(self) -> State:
        return State({"num_batches": self._num_batches, "rows": self._rows})

    def restore(self, values: Mapping[str, Any]) -> None:
        self._num_batches = values["num_batches"]
        if values["rows"] != self._rows and not self._plan.recipe.validation.only:
            logger.warning(
                "The training prompts are not those that the checkpoint was trained on. The run goes on after "
                f"{self._num_batches:,} batches of the new ones, so its present epoch may skip or repeat some."
            )

    def _take(self, draws: Sequence[Draw], progress: Progress) -> tuple[list[Group[T]], Metrics]:
        with progress(draws) as on_group:
            return self._buffer.take(draws, on_group)


def _varies(group: Group[T], output: str) -> bool:
    """A group of one has nothing to tie with, and stays."""
    return len(group.scores) == 1 or len({_output(score, output) for score in group.scores}) > 1


def _output(score: Score, name: str) -> float | str:
    outputs = {"score": score.value, **score.details, "reward": score.value}
    if name not in outputs:
        raise UserError(f"train.filter_by is {name}, but the reward's outputs are {', '.join(outputs)}.")
    return outputs[name]
