"""Which rows each step draws. It follows from the seed and the step alone, so there is no position to keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from covey.errors import UserError
from covey.recipe import Recipe
from covey.seeds import derive_key
from covey.types import Draw, Row

Item = TypeVar("Item")


@lru_cache(maxsize=1)
def permutation(size: int, seed: int, *name: int | str) -> Sequence[int]:
    # NumPy promises that the legacy generator's stream will never change.
    return np.random.RandomState(divmod(derive_key(seed, *name), 2**32)).permutation(size).tolist()


@dataclass(frozen=True)
class Plan:
    """The batch arithmetic. Steps count from 1."""

    recipe: Recipe
    train_rows: Sequence[Row]
    validation_rows: Sequence[Row]

    def __post_init__(self) -> None:
        if not self.steps_per_epoch:
            raise UserError(
                f"train.prompts_per_step is {self.recipe.train.prompts_per_step}, but there are only "
                f"{len(self.train_rows)} training rows. Lower it, or add rows."
            )

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train_rows) // self.recipe.train.prompts_per_step

    @property
    def num_steps(self) -> int:
        return self.recipe.train.steps or self.steps_per_epoch * self.recipe.train.epochs

    @property
    def most_samples_at_once(self) -> int:
        recipe = self.recipe
        return max(recipe.train.prompts_per_step * recipe.sampling.n, len(self.validation_rows) * recipe.validation.n)

    @property
    def longest_prompt(self) -> int:
        return max(len(row.prompt_ids) for rows in (self.train_rows, self.validation_rows) for row in rows)

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompt + self.recipe.sampling.max_response_length

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch

    def draws(self, step: int) -> list[Draw]:
        recipe, size = self.recipe, self.recipe.train.prompts_per_step
        order: Sequence[int] = range(len(self.train_rows))
        if recipe.data.shuffle:
            order = permutation(len(order), recipe.seed, "epoch", self.epoch(step))
        start = (step - 1) % self.steps_per_epoch * size
        return [
            Draw((step - 1) * size + offset, self.train_rows[row], recipe.sampling.n)
            for offset, row in enumerate(order[start : start + size])
        ]

    def validation_draws(self) -> list[Draw]:
        n = self.recipe.validation.n
        return [Draw(index, row, n, validation=True) for index, row in enumerate(self.validation_rows)]

    def validates_after(self, step: int) -> bool:
        """Step 0 stands for the start of the run."""
        settings = self.recipe.validation
        if not self.validation_rows:
            return False
        if step == 0:
            return settings.before_training
        return step == self.num_steps or (settings.every is not None and step % settings.every == 0)

    def cut(self, groups: Sequence[Item]) -> list[Sequence[Item]]:
        """Mini-batches: runs of whole groups, in the order drawn. The last may be short."""
        size = self.recipe.train.prompts_per_update or len(groups)
        return [groups[start : start + size] for start in range(0, len(groups), size)]

    def describe(self) -> str:
        train, n = self.recipe.train, self.recipe.sampling.n
        counts = {
            "training rows": len(self.train_rows),
            "validation rows": len(self.validation_rows),
            "prompts per step": train.prompts_per_step,
            "samples per step": train.prompts_per_step * n,
            "updates per step": train.passes * len(self.cut(range(train.prompts_per_step))),
            "total steps": self.num_steps,
        }
        return "Plan: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()) + "."
