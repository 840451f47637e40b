"""Cutting groups into the passes that one process would run, and sharing those out among a team's ranks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.diffusion.samples import DiffusionGroups, batches
from covey.training.team import Team


class Pass(NamedTuple):
    number: int  # of the group
    members: slice
    position: int
    counts: bool = True  # false if it runs only because other ranks have one to run

    def back_propagate(self, loss: Tensor) -> None:
        loss.backward(None if self.counts else torch.zeros_like(loss))


def cut(groups: DiffusionGroups, batch_size: int, num_positions: int) -> list[Pass]:
    return [
        Pass(number, members, position)
        for number, group in enumerate(groups)
        for members in batches(len(group.samples), batch_size)
        for position in range(num_positions)
    ]


def deal(team: Team, groups: DiffusionGroups, passes: Sequence[Pass], guidance: float) -> Iterator[Pass]:
    """This rank's. A guided pass may call the model twice, so the ranks must all be in one, or all be in another."""

    def num_calls(each: Pass) -> int:
        prompt = groups[each.number].samples[0].prompt
        assert prompt is not None
        return len(prompt.texts(guidance))

    kinds = [passes] if team.batch.size == 1 else [[each for each in passes if num_calls(each) == n] for n in (1, 2)]
    return (each._replace(counts=counts) for alike in kinds for each, counts in team.deal(alike))
