"""The settings for the objective: advantages, the loss, the KL penalty and the sampler correction."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from covey.recipe.section import Section, Share

LossReduction = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+"]

ADVANTAGES = (
    "grpo",
    "gae",
    "rloo",
    "remax",
    "opo",
    "gpg",
    "gdpo",
    "grpo_passk",
    "reinforce_plus_plus",
    "reinforce_plus_plus_baseline",
)
LOSSES = ("ppo", "gspo", "cispo", "sapo", "gpg", "geo_mean")
REJECTIONS = (
    *(f"{scope}_{estimator}" for scope in ("token", "seq_sum", "seq_mean") for estimator in ("k1", "k2", "k3")),
    "seq_max_k2",
    "seq_max_k3",
)


def _built_in_or_own(names: tuple[str, ...]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names and ":" not in name:
            raise ValueError(f"should be one of {', '.join(names)}, or your own function as file.py:name")
        return name

    return AfterValidator(check)


class AlgorithmSettings(Section):
    advantage: Annotated[str, _built_in_or_own(ADVANTAGES)] = "grpo"
    """The [estimator](reference/algorithms.md#advantages), or your own as `file.py:name`. `gae` adds a critic."""
    normalize_by_std: bool = True
    """Divide advantages by their group's standard deviation. Off gives Dr. GRPO's advantages."""
    gamma: Share = 1.0
    """The discount for each token, in `gae` and `reinforce_plus_plus`."""
    lam: Share = 1.0
    """GAE's lambda."""
    output_weights: dict[str, float] = {}
    """For `gdpo`: the outputs of the reward function to learn from, each with its weight."""
    loss: Annotated[str, _built_in_or_own(LOSSES)] = "ppo"
    """The [policy loss](reference/algorithms.md#losses), or your own as `file.py:name`."""
    clip_low: NonNegativeFloat = 0.2
    """The probability ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """And at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    """Where the advantage is negative, the ratio counts for at most this."""
    tau_pos: PositiveFloat = 1.0
    """The steepness of `sapo`'s gate where the advantage is positive."""
    tau_neg: PositiveFloat = 1.05
    """And elsewhere."""
    reduction: LossReduction = "token-mean"
    """How the tokens' losses become one number."""
    reduction_length: PositiveFloat | None = None
    """What `seq-mean-token-sum-norm` divides by. By default, `sampling.max_response_length`."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL loss to the reference, which is the starting model."""
    kl_estimator: KlEstimator = "k3"
    """For the KL loss. A `+` keeps the value, and takes the gradient of `k2`."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    options: dict[str, Any] = {}
    """Extra keyword arguments for your own estimator or loss."""

    @model_validator(mode="after")
    def _gdpo_has_outputs(self) -> Self:
        if self.advantage == "gdpo" and not self.output_weights:
            raise ValueError("gdpo needs algorithm.output_weights, such as {accuracy: 1, format: 0.5}")
        return self


class KlPenaltySettings(Section):
    coef: NonNegativeFloat = 0.0
    """Take this times the KL to the reference off each token's reward. 0 is off."""
    estimator: KlEstimator = "k1"
    """Of that KL."""
    target: PositiveFloat | None = None
    """Adapt `coef` after each step, to steer a response's mean KL to this."""
    horizon: PositiveFloat = 10_000.0
    """`coef` changes by at most 20% in about this many responses."""


class CorrectionSettings(Section):
    weights: Literal["token", "sequence"] | None = None
    """Weigh losses by the trainer's probability over the sampler's, of a token or a response. Lag implies `token`."""
    max_weight: PositiveFloat = 2.0
    """Larger weights are cut down to this."""
    min_weight: PositiveFloat | None = None
    """If set, a weight below this or above `max_weight` becomes 0."""
    normalize: bool = False
    """Divide the weights by their mean."""
    reject: dict[str, PositiveFloat | tuple[PositiveFloat, PositiveFloat]] = {}
    """Leave out what fails these [tests](reference/algorithms.md#sampler-correction), each with its bound."""
    bypass: bool = False
    """Measure the loss's ratio from the sampler's log-probabilities, in place of the trainer's old ones."""

    @model_validator(mode="after")
    def _bounds_make_sense(self) -> Self:
        if self.min_weight and self.min_weight > self.max_weight:
            raise ValueError("correction.min_weight is above correction.max_weight")
        for name, bound in self.reject.items():
            if name not in REJECTIONS:
                raise ValueError(f"correction.reject has no test {name!r}; there are {', '.join(REJECTIONS)}")
            if isinstance(bound, tuple) and not name.endswith("k1"):
                raise ValueError(f"correction.reject.{name} takes one upper bound, not two")
            if name.endswith("k1") and (bound[0] > bound[1] if isinstance(bound, tuple) else bound < 1):
                raise ValueError(f"correction.reject.{name} would reject everything; give [low, high], or high >= 1")
        return self
