"""Making up for a sampler that is not quite the policy. `log_ratio` is the trainer's log-probability less its."""

import math
from collections.abc import Mapping

from torch import Tensor

from covey.algorithms.masked import masked, response_mean, response_sum
from covey.recipe.algorithm import CorrectionSettings


def importance_weights(log_ratio: Tensor, mask: Tensor, settings: CorrectionSettings) -> Tensor:
    by_token = settings.weights == "token"
    weights = (log_ratio if by_token else response_sum(log_ratio, mask)).clamp(-20, 20).exp()
    if settings.min_weight is None:
        weights = weights.clamp(max=settings.max_weight)
    else:
        weights = masked(weights, (weights >= settings.min_weight) & (weights <= settings.max_weight))
    if settings.normalize and (mean := weights[mask if by_token else mask.any(1)].mean()) > 1e-8:
        weights = weights / mean
    return masked(weights, mask)


def accepted(log_ratio: Tensor, mask: Tensor, tests: Mapping[str, float | tuple[float, float]]) -> Tensor:
    """The mask, without the tokens and responses that fail any test."""
    log_ratio, passing = log_ratio.clamp(-20, 20), mask
    for name, bound in tests.items():
        scope, _, estimator = name.rpartition("_")
        kl = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.expm1() - log_ratio}[estimator]
        if scope == "seq_sum":
            kl = response_sum(kl, mask)
        elif scope == "seq_mean":
            kl = response_mean(kl, mask)
        elif scope == "seq_max":
            kl = masked(kl, mask).amax(1, keepdim=True)
        low, high = bound if isinstance(bound, tuple) else (1 / bound, bound)
        passing = passing & ((kl >= math.log(low)) & (kl <= math.log(high)) if estimator == "k1" else kl <= high)
    return passing
