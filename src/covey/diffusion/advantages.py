"""The role that turns a step's scores into one advantage for each image."""

import torch
from torch import Tensor

from covey.algorithms.flow import flow_advantages
from covey.diffusion.samples import DiffusionGroup, DiffusionGroups
from covey.stats import Metrics, Stat, merge
from covey.types import Column

_TAKEN_NAMES = ("score", "rewards", "advantages", "returns")  # under `critic/`


class Advantages:
    def __init__(self, normalize: bool, global_std: bool) -> None:
        self._normalize, self._global_std = normalize, global_std

    def annotate(self, groups: DiffusionGroups) -> list[DiffusionGroup]:
        rewards = [torch.tensor([score.value for score in group.scores], dtype=torch.float64) for group in groups]
        width = groups[0].columns[Column.MASK].shape[1]
        advantages = flow_advantages(rewards, width, self._normalize, self._global_std)
        annotated = []
        for group, its_rewards, advantage in zip(groups, rewards, advantages, strict=True):
            column = advantage.float()[:, None].expand(-1, width)
            group = group.with_columns({Column.ADVANTAGE: column, Column.RETURN: column})
            annotated.append(group.with_metrics(_reward_metrics(group, its_rewards)) if group.scores else group)
        return annotated


def _reward_metrics(group: DiffusionGroup, rewards: Tensor) -> Metrics:
    deviation = (rewards - rewards[0]).std(correction=0).item()
    spread = {"std_mean": deviation, "zero_std_ratio": float(deviation == 0), "group_size": len(rewards)}
    extras = (
        {f"critic/{name}/mean": Stat(value)}
        for score in group.scores
        for name, value in score.details.items()
        if isinstance(value, float) and name not in _TAKEN_NAMES
    )
    return merge([{f"critic/rewards/{name}": Stat(value) for name, value in spread.items()}, *extras])
