"""The roles that turn a step's scores into advantages. They run in the order of this file, and need no model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.algorithms.advantages import ESTIMATORS
from covey.algorithms.corrections import accepted, importance_weights
from covey.algorithms.formula import Formula
from covey.algorithms.kl import adapted_coefficient, estimate_kl
from covey.algorithms.masked import masked, response_mean
from covey.recipe.algorithm import AlgorithmSettings, CorrectionSettings, KlPenaltySettings
from covey.stats import Stat
from covey.types import Column, Group, State, T, chosen, stack, unstack

_ESTIMATOR_ARGUMENTS = ("rewards", "mask", "groups", "values", "baseline", "outputs")


class KlPenalty:
    def __init__(self, settings: KlPenaltySettings, policy: Column) -> None:
        self._settings, self._policy = settings, policy
        self._coef = settings.coef

    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        settings, mask = self._settings, stack(groups, Column.MASK)
        if not len(mask) or Column.PENALTY in groups[0].columns:
            return list(groups)
        policy, reference = (stack(groups, name).double() for name in (self._policy, Column.REFERENCE_LOGPROB))
        kl = masked(estimate_kl(policy, reference, settings.estimator), mask)
        mean = response_mean(kl, mask).mean().item()
        metrics = {"actor/reward_kl_penalty": Stat(mean), "actor/reward_kl_penalty_coeff": Stat(self._coef)}
        groups = [group.with_metrics(metrics) for group in unstack(groups, {Column.PENALTY: self._coef * kl})]
        if settings.target:
            self._coef = adapted_coefficient(self._coef, mean, settings.target, len(mask), settings.horizon)
        return groups

    def state(self) -> State:
        return State({"first_coef": self._settings.coef, "coef": self._coef})

    def restore(self, values: Mapping[str, Any]) -> None:
        if self._settings.target and values["first_coef"] == self._settings.coef:  # or else the user has set a new one
            self._coef = values["coef"]


class Correction:
    def __init__(self, settings: CorrectionSettings, trainer: Column) -> None:
        self._settings, self._trainer = settings, trainer

    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        settings, mask = self._settings, stack(groups, Column.MASK)
        if not mask.any() or (Column.REJECTED if settings.reject else Column.WEIGHT) in groups[0].columns:
            return list(groups)
        log_ratio = stack(groups, self._trainer).double() - stack(groups, Column.SAMPLER_LOGPROB)
        columns, metrics = {}, {}
        if settings.weights:
            columns[Column.WEIGHT] = weights = importance_weights(log_ratio, mask, settings).float()
            metrics["rollout_corr/rollout_is_mean"] = Stat(weights.sum().item(), int(mask.sum()))
        if settings.reject:
            kept = accepted(log_ratio, mask, settings.reject)
            columns |= {Column.MASK: kept, Column.REJECTED: mask & ~kept}
            metrics["rollout_corr/rollout_rs_masked_fraction"] = Stat(int((mask & ~kept).sum()), int(mask.sum()))
        first, *rest = unstack(groups, columns)
        return [first.with_metrics(metrics), *rest]


class Advantages:
    def __init__(self, settings: AlgorithmSettings) -> None:
        self.formula = Formula("advantage", ESTIMATORS.get(settings.advantage), _ESTIMATOR_ARGUMENTS, settings)

    def annotate(self, groups: Sequence[Group[T]]) -> list[Group[T]]:
        mask = stack(groups, Column.MASK)
        if not mask.count_nonzero():
            return unstack(groups, dict.fromkeys((Column.ADVANTAGE, Column.RETURN), torch.zeros(mask.shape)))
        first, second = self.formula(self._arguments(groups, mask))
        advantages = masked(self.formula.spread(first, mask, torch.float32), mask)
        returns = advantages if second is None else masked(self.formula.spread(second, mask, torch.float32), mask)
        return unstack(groups, {Column.ADVANTAGE: advantages, Column.RETURN: returns})

    def _arguments(self, groups: Sequence[Group[T]], mask: Tensor) -> dict[str, Any]:
        scores = [score for group in groups for score in group.scores]
        labels = torch.arange(len(groups)).repeat_interleave(torch.tensor([len(group.scores) for group in groups]))
        # The score goes on the last token that is trained on, or estimators that sum over those would never see it.
        ends = mask
        if Column.REJECTED in groups[0].columns:
            ends = torch.where(mask.any(1, keepdim=True), mask, chosen(groups))
        last = torch.from_numpy(mask.shape[1] - 1 - ends.flip(1).numpy().argmax(1, keepdims=True))
        rewards = torch.zeros(mask.shape, dtype=torch.float64)
        rewards.scatter_(1, last, _column([score.value for score in scores])[:, None])
        if Column.PENALTY in groups[0].columns:
            rewards -= stack(groups, Column.PENALTY)

        arguments: dict[str, Any] = {"rewards": rewards, "mask": mask, "groups": labels}
        if "values" in self.formula.asks_for:
            arguments["values"] = masked(stack(groups, Column.VALUE).double(), mask)
        if "baseline" in self.formula.asks_for:
            arguments["baseline"] = _column([group.baseline for group in groups for _ in group.scores])
        if "outputs" in self.formula.asks_for:
            outputs = {name: [score.details.get(name) for score in scores] for name in scores[0].details}
            numeric = {name: values for name, values in outputs.items() if all(isinstance(v, float) for v in values)}
            arguments["outputs"] = {name: _column(values) for name, values in numeric.items()}
        return arguments


def _column(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
