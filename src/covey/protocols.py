"""The roles that the loop calls. It knows nothing else about models, modalities or where the work runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol

from covey.stats import Metrics
from covey.types import Column, Draw, Failure, Group, Score, T, Weights


class Sampler(Protocol[T]):
    async def sample(self, draw: Draw) -> Group[T]:
        """Called for many draws at once, and may be cancelled."""

    def load(self, weights: Weights) -> None: ...

    def release(self) -> None:
        """Give back working memory. The next `sample` takes it again."""


class Scorer(Protocol[T]):
    async def score(self, group: Group[T]) -> list[Score | Failure]: ...


class Annotator(Protocol[T]):
    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        """Fill this role's columns. Groups that have them already are left as they are."""


class Learner(Annotator[T], Protocol[T]):
    """Owns its loss, its micro-batches and its optimiser."""

    @property
    def needs(self) -> frozenset[Column]:
        """The columns that `update` must be given."""

    def update(self, minibatches: Sequence[Sequence[Group[T]]], step: int) -> Metrics: ...

    def weights(self) -> Weights: ...

    def export(self, folder: Path) -> None:
        """Write the model as its own library loads it."""


@dataclass(frozen=True)
class Roles(Generic[T]):
    sampler: Sampler[T]
    scorer: Scorer[T]
    annotators: dict[str, Annotator[T]]  # run in order; the key names the phase in `timing_s/`
    policy: Learner[T]
