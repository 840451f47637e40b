"""Which rows each batch draws, and what each step does. It all follows from the seed and two counts."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self, TypeVar

from covey.data.mixture import Mixture, check_every_file_has_rows
from covey.errors import UserError
from covey.recipe import Recipe
from covey.seeds import stream
from covey.types import Draw, MediumKind, Row

Item = TypeVar("Item")


@lru_cache(maxsize=4)  # batches that are drawn ahead may be of the next epoch
def permutation(size: int, seed: int, *name: int | str) -> Sequence[int]:
    return stream(seed, *name).permutation(size).tolist()


def media_kinds(rows: Iterable[Row]) -> frozenset[MediumKind]:
    return frozenset(medium.kind for row in rows for medium in row.media)


class MediaKinds(NamedTuple):
    """That any row has."""

    in_training: frozenset[MediumKind] = frozenset()
    anywhere: frozenset[MediumKind] = frozenset()

    @classmethod
    def of(cls, train: Iterable[Row], validation: Iterable[Row]) -> Self:
        return cls(trained := media_kinds(train), trained | media_kinds(validation))


NO_MEDIA = MediaKinds()


@dataclass(frozen=True)
class Sizes:
    """What the models must know of the data. A worker gets this, and no files."""

    scheduled_steps: int
    longest_sequence: int
    most_samples_at_once: int
    num_validation_rows: int
    longest_row: Row | None  # of the training rows
    media: MediaKinds = NO_MEDIA


@dataclass(frozen=True)
class Plan:
    """The batch arithmetic. Steps and batches count from 1; unless groups are filtered, a step is one batch."""

    recipe: Recipe
    train_rows: Sequence[Row]
    validation_rows: Sequence[Row]

    def __post_init__(self) -> None:
        if not (self.steps_per_epoch or self.recipe.validation.only):
            raise UserError(
                f"train.prompts_per_step is {self.recipe.train.prompts_per_step}, but there are only "
                f"{len(self.train_rows)} training rows. Lower it, or add rows."
            )
        if self.recipe.data.weights and not self.recipe.validation.only:
            check_every_file_has_rows(self.train_rows, self.recipe.data)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train_rows) // self.recipe.train.prompts_per_step

    @property
    def scheduled_steps(self) -> int:
        return self.recipe.train.steps or self.steps_per_epoch * self.recipe.train.epochs

    @property
    def num_steps(self) -> int:
        max_epochs = self.recipe.train.max_epochs
        return min(self.scheduled_steps, max_epochs * self.steps_per_epoch) if max_epochs else self.scheduled_steps

    @property
    def most_samples_at_once(self) -> int:
        recipe = self.recipe
        batch = recipe.train.prompts_per_step * recipe.sampling.n
        return max(batch, len(self.validation_rows) * recipe.validation.n) + recipe.train.max_lag * batch

    @cached_property
    def longest_prompt(self) -> int:
        return max(row.prompt_ids.numel() for rows in (self.train_rows, self.validation_rows) for row in rows)

    @property
    def longest_sequence(self) -> int:
        sampling = self.recipe.sampling
        return min(self.longest_prompt + sampling.max_response_length, sampling.max_length or sys.maxsize)

    @property
    def sizes(self) -> Sizes:
        longest = max(self.train_rows, key=lambda row: row.prompt_ids.numel(), default=None)
        counts = self.scheduled_steps, self.longest_sequence, self.most_samples_at_once, len(self.validation_rows)
        return Sizes(*counts, longest, MediaKinds.of(self.train_rows, self.validation_rows))

    def steps_after(self, step: int) -> range:
        return range(0) if self.recipe.validation.only else range(step + 1, self.num_steps + 1)

    def epoch(self, batch: int) -> int:
        return (batch - 1) // self.steps_per_epoch

    def draws(self, batch: int) -> list[Draw]:
        recipe, size = self.recipe, self.recipe.train.prompts_per_step
        first = (batch - 1) * size
        rows = self._mixture.rows(first, size) if recipe.data.weights else self._rows_in_order(batch)
        return [Draw(first + offset, row, recipe.sampling.n) for offset, row in enumerate(rows)]

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self.train_rows, self.recipe.data, self.recipe.seed)

    def _rows_in_order(self, batch: int) -> list[Row]:
        recipe, size = self.recipe, self.recipe.train.prompts_per_step
        order: Sequence[int] = range(len(self.train_rows))
        if recipe.data.shuffle:
            order = permutation(len(order), recipe.seed, "epoch", self.epoch(batch))
        start = (batch - 1) % self.steps_per_epoch * size
        return [self.train_rows[row] for row in order[start : start + size]]

    def draws_ahead(self, batch: int, step: int) -> list[Draw]:
        """What may be sampled while `step`, which has drawn up to `batch`, goes on. A step takes a batch or more."""
        count = min(self.recipe.train.max_lag, self.num_steps - step)
        return [draw for later in range(batch + 1, batch + 1 + count) for draw in self.draws(later)]

    def validation_draws(self) -> list[Draw]:
        n = self.recipe.validation.n
        return [Draw(index, row, n, validation=True) for index, row in enumerate(self.validation_rows)]

    def validates_at_start(self, step: int, has_validated: bool) -> bool:
        """`step` is 0, or the one that the run resumes after, which may have been stopped in its validation."""
        settings = self.recipe.validation
        is_owed = step > 0 and self.validates_after(step) and not has_validated
        return bool(self.validation_rows) and (settings.before_training or settings.only or is_owed)

    def validates_after(self, step: int) -> bool:
        settings = self.recipe.validation
        every = self.steps_per_epoch if settings.every == "epoch" else settings.every
        is_due = (settings.after_training and step == self.num_steps) or (every and step % every == 0)
        return bool(self.validation_rows and is_due)

    def updates_policy(self, step: int) -> bool:
        return step > self.recipe.critic.warmup_steps

    def cut(self, groups: Sequence[Item], step: int, for_critic: bool = False) -> list[Sequence[Item]]:
        """The mini-batches of all the step's passes: runs of whole groups. Each pass's last may be short."""
        train = self.recipe.train
        if for_critic:
            own = self.recipe.critic.model_dump(
                include={"prompts_per_update", "passes", "reshuffle"}, exclude_none=True
            )
            train = train.model_copy(update=own)
        size, minibatches = train.prompts_per_update or len(groups), list[Sequence[Item]]()
        for number in range(train.passes):
            if train.reshuffle:
                order = stream(self.recipe.seed, "pass", step, number).permutation(len(groups))
                groups = [groups[index] for index in order]
            minibatches += [groups[start : start + size] for start in range(0, len(groups), size)]
        return minibatches

    def describe(self) -> str:
        train, n = self.recipe.train, self.recipe.sampling.n
        counts = {
            "training rows": len(self.train_rows),
            "validation rows": len(self.validation_rows),
            "prompts per step": train.prompts_per_step,
            "samples per step": train.prompts_per_step * n,
            "updates per step": len(self.cut(range(train.prompts_per_step), step=1)),
            "total steps": self.num_steps,
        }
        return "Plan: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()) + "."
