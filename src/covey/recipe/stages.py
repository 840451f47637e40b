"""The settings for the stages around RL: supervised fine-tuning, DPO and distillation."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from covey.recipe.data import Files
from covey.recipe.section import Section


class SupervisedSettings(Section):
    method: Literal["sft", "dpo"] | None = None
    """Learn from the responses in the data, and sample none: `sft` imitates them, and `dpo` prefers one of two."""
    messages_key: str = "messages"
    """For `sft`: the column that holds the conversation."""
    max_length: PositiveInt = 1024
    """Of a conversation, in tokens. `data.overlong` says what becomes of a longer one."""


class DpoSettings(Section):
    beta: PositiveFloat = 0.1
    """Scales the log-probability ratio to the reference, which is the starting model."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """Of the margin between the chosen and the rejected response."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of pairs that `sigmoid` takes to be the wrong way round."""
    average_logprobs: bool = False
    """Take a response's mean log-probability, not its sum."""


class Teacher(Section):
    path: str
    data_sources: Files = []  # the rows that it teaches. With none, those of no other teacher


class DistillationSettings(Section):
    teachers: dict[str, Teacher] = {}
    """By name, each one's `path` and, if there are several, the `data_sources` that it teaches."""
    estimator: Literal["k1", "k2", "k3", "abs"] = "k3"
    """Of each sampled token's KL from the policy to its teacher."""
    clamp: PositiveFloat | None = None
    """That KL is kept within this distance of 0."""
    as_advantage: bool = False
    """Give the policy loss the negated KL as an advantage, and do not descend the KL itself. It needs `k1`."""
    use_rewards: bool = True
    """Add the usual policy loss, from the rewards."""
    coef: NonNegativeFloat = 1.0
    """Weight of the distillation loss beside that."""

    def teacher_of(self, data_source: str) -> str | None:
        named = (name for name, teacher in self.teachers.items() if data_source in teacher.data_sources)
        return next(named, next((name for name, teacher in self.teachers.items() if not teacher.data_sources), None))

    @model_validator(mode="after")
    def _can_teach(self) -> Self:
        sources = [source for teacher in self.teachers.values() for source in set(teacher.data_sources)]
        if shared := [source for source in sources if sources.count(source) > 1]:
            raise ValueError(f"two teachers have {shared[0]!r} among their data_sources, and a row can have only one")
        if sum(not teacher.data_sources for teacher in self.teachers.values()) > 1:
            raise ValueError("all teachers but one need data_sources, to say which rows they teach")
        if self.teachers and self.estimator == "k1" and not self.as_advantage:
            raise ValueError("k1's own gradient ignores the teacher; set distillation.as_advantage=true, or use k3")
        return self
