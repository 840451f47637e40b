"""The records that pass between the roles. None of them knows a modality."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from covey.stats import Metrics


@dataclass(frozen=True)
class Row:
    """One problem from the user's data."""

    place: str  # where to find it, for messages: "train.jsonl, line 5"
    messages: list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    prompt_ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))  # set once it is encoded


@dataclass(frozen=True)
class Draw:
    """A request for `n` samples of one row. Two draws of the same row are two groups."""

    index: int  # counts the run's training draws, or the validation rows, from 0
    row: Row
    n: int
    validation: bool = False


@dataclass(frozen=True)
class Score:
    value: float
    details: Mapping[str, float | str] = field(default_factory=dict)  # the reward function's other outputs


@dataclass(frozen=True)
class Failure:
    """A sample that could not be scored. It is never a reward of 0."""

    cause: str


class Column(StrEnum):
    """What a group can know about each position of each member."""

    MASK = auto()  # true where the policy chose the token, false on padding
    VERSION = auto()  # of the weights that sampled it
    SAMPLER_LOGPROB = auto()
    OLD_LOGPROB = auto()  # the trainer's, under the weights that the step began with
    REFERENCE_LOGPROB = auto()
    ENTROPY = auto()  # under the weights that the step began with
    ADVANTAGE = auto()


Columns = Mapping[Column, Tensor]  # each [members, positions], padded with zeros


class Sample(Protocol):
    """All that the loop may ask of a sample."""

    def record(self) -> dict[str, Any]:
        """Its fields in a sample dump, `input` and `output` among them."""

    def metrics(self) -> Metrics: ...


T = TypeVar("T", bound=Sample)


@dataclass(frozen=True)
class Group(Generic[T]):
    """The samples of one draw. It is the unit that is sampled, scored, packed and trained, and it lives on the host.

    A sample that was aborted or could not be scored is taken out and only counted, so no later stage can train on it
    or let it move a baseline. A group may thus be smaller than `draw.n`, or empty.
    """

    draw: Draw
    samples: Sequence[T]
    columns: Columns
    scores: Sequence[Score] = ()
    num_aborted: int = 0
    failures: Sequence[Failure] = ()

    def with_columns(self, columns: Columns) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def select(self, members: Sequence[int]) -> Self:
        return replace(
            self,
            samples=[self.samples[member] for member in members],
            columns={name: values[list(members)] for name, values in self.columns.items()},
            scores=[self.scores[member] for member in members] if self.scores else (),
        )


def stack(groups: Sequence[Group[T]], column: Column) -> Tensor:
    """One column of several groups, as [samples, widest group]."""
    parts = [group.columns[column] for group in groups]
    width = max(part.shape[1] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts])


def unstack(groups: Sequence[Group[T]], columns: Columns) -> list[Group[T]]:
    """The reverse of `stack`: hand each group its part of `columns`."""
    filled, start = [], 0
    for group in groups:
        size, width = group.columns[Column.MASK].shape
        part = {name: values[start : start + size, :width] for name, values in columns.items()}
        filled.append(group.with_columns(part))
        start += size
    return filled


@dataclass(frozen=True)
class Weights:
    """A policy on its way to a sampler. The tensors may be produced one at a time, and are read once."""

    version: int  # the number of steps that it has trained
    tensors: Iterable[tuple[str, Tensor]]  # by Hugging Face parameter name
