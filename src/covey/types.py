"""The records that pass between the roles. None of them knows a modality."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from covey.stats import Metrics

MediumKind = Literal["image", "video", "audio"]


@dataclass(frozen=True, eq=False)
class Medium:
    """An image, a video or a sound in a prompt, as the data gives it. It is decoded only when it is needed."""

    kind: MediumKind
    source: Any


@dataclass(frozen=True)
class Row:
    """One problem from the user's data."""

    place: str  # where to find it, for messages: "train.jsonl, line 5"
    messages: list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    prompt_ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))  # set once it is encoded
    others: Mapping[str, Any] = field(default_factory=dict)  # for diffusion: every column, `negative_prompt` too
    media: tuple[Medium, ...] = ()  # one for each part of the messages like {"type": "image"}, in order
    template_options: Mapping[str, Any] = field(default_factory=dict)  # its own, such as `tools`
    agent: str | None = None  # the kind of episode that it asks for
    file: int = 0  # which of `data.train_files` it is from, if they are mixed by weight


@dataclass(frozen=True)
class Draw:
    """A request for `n` samples of one row. Two draws of the same row are two groups."""

    index: int  # counts the run's training draws, or the validation rows, from 0
    row: Row
    n: int
    validation: bool = False
    greedy: bool = False


@dataclass(frozen=True)
class Score:
    value: float
    details: Mapping[str, float | str] = field(default_factory=dict)  # the reward function's named outputs


@dataclass(frozen=True)
class Failure:
    """A sample that could not be scored. It is never a reward of 0."""

    cause: str
    given: str = field(default="", compare=False)  # the arguments with which to repeat it

    def describe(self, row: Row) -> str:
        given = f" The inputs were {self.given}." if self.given else ""
        return f"The reward function failed on a response to {row.place}: {self.cause}.{given}"


class Column(StrEnum):
    """What a group can know about each position of each member."""

    MASK = auto()  # true where the policy chose the token and may learn from it; false on padding
    REJECTED = auto()  # true where it chose the token, but the sampler correction took it out of the mask
    VERSION = auto()  # of the weights that sampled it
    SAMPLER_LOGPROB = auto()
    OLD_LOGPROB = auto()  # the trainer's, under the weights that the step began with
    CURRENT_LOGPROB = auto()  # the trainer's, just before an update
    REFERENCE_LOGPROB = auto()
    TEACHER_LOGPROB = auto()  # at a temperature of 1
    ENTROPY = auto()  # under the weights that the step began with
    VALUE = auto()  # the critic's, before the token, under the weights that the step began with
    PENALTY = auto()  # the KL penalty that comes off the reward
    WEIGHT = auto()  # the sampler correction's, on the loss
    ADVANTAGE = auto()
    RETURN = auto()
    # Of a denoising step's distribution. These have a latent's dimensions after the position's.
    SAMPLER_MEAN = auto()
    OLD_MEAN = auto()
    REFERENCE_MEAN = auto()


Columns = Mapping[Column, Tensor]  # each [members, positions], padded with zeros


@runtime_checkable
class Attachment(Protocol):
    """An output that is a file, such as an image. A dump writes it, and records its path."""

    def save(self, stem: Path) -> Path:
        """The kind of file decides the suffix."""


class Sample(Protocol):
    """All that the loop may ask of a sample."""

    def record(self) -> dict[str, Any]:
        """Its fields in a sample dump, `input` and `output` among them. The output is text or an `Attachment`."""

    @classmethod
    def metrics(cls, samples: Sequence[Self]) -> Metrics:
        """Of all a step's samples at once, since there are thousands."""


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
    baseline: float | None = None  # the score of a greedy response, for estimators that ask for one
    metrics: Metrics = field(default_factory=dict)  # what annotators have to report; a step merges its groups'

    def with_metrics(self, metrics: Metrics) -> Self:
        return replace(self, metrics={**self.metrics, **metrics})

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
    shapes, dtypes = [part.shape for part in parts], {part.dtype for part in parts}
    width = max(shape[1] for shape in shapes)
    if all(shape[1] == width for shape in shapes):
        return torch.cat(parts)
    if len(dtypes) > 1 or torch.bfloat16 in dtypes:
        return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts])
    # The same in NumPy, whose small copies cost a fraction of torch's, and whose zeros cost nothing until touched.
    stacked, start = np.zeros((sum(shape[0] for shape in shapes), width), parts[0].numpy().dtype), 0
    for part, (size, its_width) in zip(parts, shapes, strict=True):
        stacked[start : start + size, :its_width] = part.numpy()
        start += size
    return torch.from_numpy(stacked)


def chosen(groups: Sequence[Group[T]]) -> Tensor:
    """The stacked mask as it was before any correction."""
    mask = stack(groups, Column.MASK)
    return mask | stack(groups, Column.REJECTED) if Column.REJECTED in groups[0].columns else mask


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


@dataclass(frozen=True)
class ShardRows:
    """Which of a sharded tensor's rows a process holds."""

    start: int
    stop: int
    total: int

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class State:
    """All that a role needs to go on after a restart."""

    values: Mapping[str, Any]  # JSON
    # By part, such as "model", then by name. They are the role's own, so loading fills them in place.
    tensors: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    origin: str = ""  # a fingerprint of what the role was built from, which a resumed one must share
    rows: Mapping[str, ShardRows] = field(default_factory=dict)  # by name, of the tensors that are sharded
