"""How much better each response was than the others in its group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.types import Column, Group, T


def grpo(rewards: Tensor, normalize_by_std: bool = True) -> Tensor:
    """One group's rewards, [members] -> their advantages. A lone member has a baseline of 0 and a deviation of 1."""
    if len(rewards) < 2:
        return rewards / (1 + 1e-6) if normalize_by_std else rewards
    # Measured from a member, a tie is exactly 0. From the mean it is rounding error, which dividing would blow up.
    centred = rewards - rewards[0]
    centred = centred - centred.mean()
    return centred / (centred.std() + 1e-6) if normalize_by_std else centred


@dataclass(frozen=True)
class GroupAdvantages:
    """The annotator that gives every trained position its response's GRPO advantage."""

    normalize_by_std: bool

    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        return [group if Column.ADVANTAGE in group.columns else self._fill(group) for group in groups]

    def _fill(self, group: Group[T]) -> Group[T]:
        rewards = torch.tensor([score.value for score in group.scores], dtype=torch.float64)
        advantages = grpo(rewards, self.normalize_by_std).float()
        return group.with_columns({Column.ADVANTAGE: advantages[:, None] * group.columns[Column.MASK]})
