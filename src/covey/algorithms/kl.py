"""Estimates of KL(policy ‖ reference) from the tokens that the policy drew."""

from collections.abc import Callable

from torch import Tensor

from covey.recipe.algorithm import KlEstimator


def _k3(log_ratio: Tensor) -> Tensor:
    inverse = (-log_ratio).clamp(-20, 20)
    return (inverse.expm1() - inverse).clamp(-10, 10)


_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": _k3,
    "abs": Tensor.abs,
}


def estimate_kl(logprob: Tensor, reference_logprob: Tensor, estimator: KlEstimator) -> Tensor:
    log_ratio = logprob - reference_logprob
    kl = _ESTIMATORS[estimator.removesuffix("+")](log_ratio)
    if not estimator.endswith("+"):
        return kl
    unbiased = _ESTIMATORS["k2"](log_ratio)  # its gradient is the KL's own, in expectation; the others' are not
    return kl.detach() + (unbiased - unbiased.detach())


def adapted_coefficient(coef: float, kl: float, target: float, num_responses: int, horizon: float) -> float:
    """The proportional controller of Ziegler et al. (2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return max(0.0, coef * (1 + error * num_responses / horizon))
