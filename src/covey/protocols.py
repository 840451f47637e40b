"""The roles that the loop calls. It knows nothing else about models, modalities or where the work runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol

from covey.stats import Metrics
from covey.types import Draw, Failure, Group, Score, State, T, Weights


class Visitor(Protocol):
    """It uses the trainer's device between updates."""

    def release(self) -> None:
        """Give back working memory, to take it again when it is next needed."""


class Sampler(Visitor, Protocol[T]):
    async def sample(self, draw: Draw) -> Group[T]:
        """Called for many draws at once, and may be cancelled."""

    def pause(self) -> None:
        """Leave the device alone until the next `load`. Draws that are in flight, or come meanwhile, wait for that."""

    def load(self, weights: Weights) -> Metrics | None:
        """Draws that are in flight go on with these weights. It may have something to say of the cost."""


class Scorer(Protocol[T]):
    async def score(self, group: Group[T]) -> list[Score | Failure]: ...


class Annotator(Protocol[T]):
    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        """Fill this role's columns. Groups that have them already are left as they are."""


class Stateful(Protocol):
    def state(self) -> State: ...

    def restore(self, values: Mapping[str, Any]) -> None:
        """Go on from a saved state's values. A learner has had `load` by then."""


class Learner(Annotator[T], Stateful, Protocol[T]):
    """Owns its loss, its micro-batches and its optimiser."""

    @property
    def num_updates(self) -> int:
        """A count that goes up whenever the saved tensors change."""

    def update(self, minibatches: Sequence[Sequence[Group[T]]], step: int) -> Metrics:
        """One optimiser step for each mini-batch."""

    def is_finite(self) -> bool:
        """Whether its weights are."""

    def save(self, folder: Path) -> None:
        """Write its tensors, and what makes a model of them. Another thread may call it, between updates."""

    def load(self, folder: Path) -> None:
        """Read its tensors from its folder in a checkpoint."""


class PolicyLearner(Learner[T], Protocol[T]):
    def weights(self) -> Weights: ...

    def export(self, folder: Path) -> None:
        """Write the model as its own library loads it."""


@dataclass(frozen=True)
class Models(Generic[T]):
    """The roles that hold weights, as far as one process has them, or stands in for them."""

    sampler: Sampler[T] | None = None
    policy: PolicyLearner[T] | None = None
    reference: Annotator[T] | None = None
    critic: Learner[T] | None = None
    replica_size: int = 1  # of neighbouring ranks that are one sampler between them
    teachers: Annotator[T] | None = None


@dataclass(frozen=True)
class Roles(Generic[T]):
    sampler: Sampler[T]
    scorer: Scorer[T]
    annotators: Sequence[tuple[str, Annotator[T]]]  # run in order, each with its phase's name in `timing_s/`
    policy: PolicyLearner[T]
    critic: Learner[T] | None = None
    stateful: Mapping[str, Stateful] = field(default_factory=dict)  # those with state to save, besides the learners
    visitors: Sequence[Visitor] = ()  # besides the sampler
    reference: Annotator[T] | None = None  # it is among the annotators too
    evaluators: Sequence[Annotator[T]] = ()  # run in order on the validation groups, if scores are not what counts
    scores_training: bool = True  # or else the training groups' scores only hold a place

    def release(self) -> None:
        for visitor in (self.sampler, *self.visitors):
            visitor.release()

    @property
    def learners(self) -> dict[str, Learner[T]]:
        """By the names of their folders in a checkpoint."""
        return {"actor": self.policy, **({"critic": self.critic} if self.critic else {})}
