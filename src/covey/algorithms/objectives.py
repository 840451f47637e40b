"""What the policy and the critic minimise: a token loss, its extra terms, and a reduction."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from covey.algorithms.formula import Formula
from covey.algorithms.kl import estimate_kl
from covey.algorithms.losses import POLICY_LOSSES, Traits, value_loss
from covey.algorithms.masked import masked
from covey.algorithms.reductions import Counts, reduce
from covey.errors import UserError
from covey.recipe import Recipe
from covey.types import Column, Columns

_LOSS_ARGUMENTS = ("logprob", "old_logprob", "advantage", "mask", "weights", "entropy", "sampler_logprob")


class Loss(NamedTuple):
    """A micro-batch's share of its mini-batch's loss, and of each metric."""

    value: Tensor
    metrics: dict[str, Tensor]


def old_policy_column(recipe: Recipe) -> Column:
    """The log-probabilities that stand for the policy at the start of the step."""
    return Column.SAMPLER_LOGPROB if recipe.correction.bypass else Column.OLD_LOGPROB


class PolicyLoss:
    def __init__(self, recipe: Recipe) -> None:
        self.settings = settings = recipe.algorithm
        built_in, self.traits = POLICY_LOSSES.get(settings.loss, (None, Traits()))
        self.formula = Formula("loss", built_in, _LOSS_ARGUMENTS, settings)
        self._length = settings.reduction_length or recipe.sampling.max_response_length
        self._old = old_policy_column(recipe)
        self._distillation = recipe.distillation
        optional = {
            Column.ADVANTAGE: recipe.learns_from_rewards,
            Column.REFERENCE_LOGPROB: settings.kl_coef,
            Column.TEACHER_LOGPROB: recipe.distillation.teachers,
            Column.WEIGHT: recipe.correction.weights,
            Column.SAMPLER_LOGPROB: "sampler_logprob" in self.formula.asks_for,
        }
        self.needs = frozenset([Column.MASK, self._old, *filter(optional.get, optional)])

    @property
    def ignores_ties(self) -> bool:
        """Whether the whole of it, with any extra terms, has no gradient where the advantage is 0."""
        has_other_terms = self.settings.kl_coef or self.settings.entropy_coef or self._distillation.teachers
        return self.traits.ignores_ties and not has_other_terms

    def __call__(self, logprob: Tensor, entropy: Tensor, columns: Columns, counts: Counts) -> Loss:
        settings, mask = self.settings, columns[Column.MASK]
        # Before any arithmetic, or a NaN in the padding would reach the gradient.
        columns = {name: values if name is Column.MASK else masked(values, mask) for name, values in columns.items()}
        logprob, entropy = masked(logprob, mask), masked(entropy, mask)
        value, metrics = Loss(logprob.new_zeros(()), {})
        if Column.ADVANTAGE in self.needs:
            value, metrics = self._policy_gradient(logprob, entropy, columns[Column.ADVANTAGE], columns, counts)
        if Column.TEACHER_LOGPROB in self.needs:
            distilled = self._distilled(logprob, entropy, columns, counts)
            value = value + (self._distillation.coef if Column.ADVANTAGE in self.needs else 1) * distilled.value
            metrics |= {f"distillation/{name}": share for name, share in distilled.metrics.items()}
        if settings.kl_coef:
            kl = estimate_kl(logprob, columns[Column.REFERENCE_LOGPROB], settings.kl_estimator)
            kl = reduce(kl, mask, settings.reduction, counts, self._length)
            value, metrics["kl_loss"] = value + settings.kl_coef * kl, kl.detach()
        if settings.entropy_coef:
            value = value - settings.entropy_coef * reduce(entropy, mask, settings.reduction, counts, self._length)
        return Loss(value, metrics)

    def _policy_gradient(
        self, logprob: Tensor, entropy: Tensor, advantage: Tensor, columns: Columns, counts: Counts
    ) -> Loss:
        settings, mask = self.settings, columns[Column.MASK]
        weights = columns.get(Column.WEIGHT, torch.ones_like(logprob))
        old, sampler = columns[self._old], columns.get(Column.SAMPLER_LOGPROB)
        arguments = logprob, old, advantage, mask, weights, entropy, sampler
        result, token_metrics = self.formula(dict(zip(_LOSS_ARGUMENTS, arguments, strict=True)))

        losses = self.formula.spread(result, mask)
        if logprob.requires_grad and not losses.requires_grad:
            raise UserError(f"algorithm.loss ({settings.loss}) has no gradient. It must be computed from `logprob`.")
        if "weights" not in self.formula.asks_for:
            losses = losses * weights
        value = reduce(losses, mask, self.traits.reduction or settings.reduction, counts, self._length)
        token_metrics = {name: self.formula.spread(values, mask) for name, values in (token_metrics or {}).items()}
        return _loss(value, {"pg_loss": value}, token_metrics, mask, counts)

    def _distilled(self, logprob: Tensor, entropy: Tensor, columns: Columns, counts: Counts) -> Loss:
        settings, mask = self._distillation, columns[Column.MASK]
        kl = estimate_kl(logprob, columns[Column.TEACHER_LOGPROB], settings.estimator)
        clamped = kl.clamp(-settings.clamp, settings.clamp) if settings.clamp else kl
        if settings.as_advantage:
            value, terms = self._policy_gradient(logprob, entropy, -clamped.detach(), columns, counts)
            del terms["pg_loss"]
        else:
            losses = clamped * columns.get(Column.WEIGHT, 1)
            value, terms = reduce(losses, mask, self.settings.reduction, counts, self._length), {}
        return _loss(value, terms | {"loss": value}, {"abs_loss": kl.abs()}, mask, counts)


class ValueLoss:
    needs = frozenset([Column.MASK, Column.VALUE, Column.RETURN])

    def __init__(self, recipe: Recipe) -> None:
        self._clip = recipe.critic.clip
        self._reduction = recipe.critic.reduction or recipe.algorithm.reduction
        self._length = recipe.algorithm.reduction_length or recipe.sampling.max_response_length

    def __call__(self, value: Tensor, columns: Columns, counts: Counts) -> Loss:
        mask = columns[Column.MASK]
        value, old, returns = (masked(part, mask) for part in (value, columns[Column.VALUE], columns[Column.RETURN]))
        losses, token_metrics = value_loss(value, old, returns, self._clip)
        loss = reduce(losses, mask, self._reduction, counts, self._length)
        return _loss(loss, {"vf_loss": loss}, token_metrics, mask, counts)


def _loss(
    value: Tensor, terms: Mapping[str, Tensor], token_metrics: Mapping[str, Tensor], mask: Tensor, counts: Counts
) -> Loss:
    means = {name: reduce(v.detach().to(value.dtype), mask, "token-mean", counts) for name, v in token_metrics.items()}
    return Loss(value, means | {name: term.detach() for name, term in terms.items()})
