"""The objective of FlowGRPO, GRPO-Guard and Flow-DPPO: make the noisy steps of good images likelier.

Old log-probabilities cost no pass where that is exact. The first mini-batch meets the step's own weights, so its
update is its old pass too. If that reproduced the sampler to the last bit, the sampler's stand for the rest
of the groups that those weights drew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from covey.algorithms.corrections import accepted
from covey.algorithms.flow import Terms, flow_dppo, flow_grpo, gaussian_kl, grpo_guard, image_mean
from covey.diffusion.policy import Descent, Objective, Tally
from covey.diffusion.replay import Found, Replay, Replayed, steps_of
from covey.diffusion.sampler import trained_batch_size
from covey.diffusion.samples import DiffusionGroup, DiffusionGroups
from covey.ranks import Ranks
from covey.recipe import Recipe
from covey.stats import Metrics, Reduction, Stat, merge, summed, timed
from covey.types import Column

_Active = dict[int, DiffusionGroup]  # by draw: a step's groups that have something to teach


class PolicyGradient(Objective):
    def __init__(self, recipe: Recipe, replay: Replay, assumed_size: int | None = None) -> None:
        """A sampler in another pool cannot know the trainer's batch size, and takes it to be `assumed_size`."""
        self._settings, self._kl_coef, self._correction = recipe.diffusion, recipe.algorithm.kl_coef, recipe.correction
        self._recipe, self._replay, self._assumed_size = recipe, replay, assumed_size

    def annotate(self, groups: DiffusionGroups) -> list[DiffusionGroup]:
        found = iter(self._replay.columns([group for group in groups if not _has_old(group)]))
        return [group if _has_old(group) else _with_old(group, *next(found)) for group in groups]

    def descents(self, minibatches: Sequence[DiffusionGroups], step: int) -> Iterator[Descent]:
        # A group comes again in each pass, perhaps in another mini-batch, and keeps its old policy.
        active = {group.draw.index: group for groups in minibatches for group in groups if self._teaches(group)}
        if self._correction.bypass:
            active = {draw: _with_samplers_as_old(group) for draw, group in active.items()}
        for number, groups in enumerate(minibatches):
            if number == 0:
                yield partial(self._descend_first, groups, active, self._replay.passes.batch_size, step - 1)
            else:
                yield partial(self._descend_later, groups, active)

    def _descend_first(self, groups: DiffusionGroups, active: _Active, planned_size: int, version: int) -> Metrics:
        """This gives every active group its old policy, but only once nothing more can fail."""
        size, filled = self._replay.passes.batch_size, dict(active)
        if size != planned_size and not self._correction.bypass:  # the weights still allow a replay in the new shapes
            filled = {draw: _without_old(group) for draw, group in active.items()}
        taught = _taught(groups, filled)
        metrics = self._descend(groups, taught, found := Found(taught, self._replay.denoiser))
        seen = [_with_old(group, *columns) for group, columns in zip(taught, found.joined(), strict=True)]
        samplers_size = trained_batch_size(self._recipe, self._assumed_size or planned_size)
        metrics |= self._fill_old(filled, seen, size == samplers_size, version)
        active |= filled
        return metrics

    def _descend_later(self, groups: DiffusionGroups, active: _Active) -> Metrics:
        return self._descend(groups, _taught(groups, active))

    def _teaches(self, group: DiffusionGroup) -> bool:
        return bool(self._kl_coef or group.columns[Column.ADVANTAGE].any())

    def _fill_old(self, active: _Active, seen: DiffusionGroups, has_samplers_shapes: bool, version: int) -> Metrics:
        """Before the weights first change. `seen` has the first mini-batch's groups, as its update found them."""
        checked = [group for group in seen if _is_as_drawn(group, version)]
        trusts_sampler = has_samplers_shapes and bool(checked) and all(map(_reproduces_sampler, checked))
        active |= {group.draw.index: group for group in seen if not _has_old(active[group.draw.index])}
        lacking = [group for group in active.values() if not _has_old(group)]
        trusted = {group.draw.index: group for group in lacking if trusts_sampler and _is_as_drawn(group, version)}
        timing: list[Metrics] = []
        with timed("old_log_prob", timing):
            replayed = self.annotate([group for group in lacking if group.draw.index not in trusted])
        active |= {group.draw.index: group for group in replayed}
        measured = seen if self._correction.bypass else [group for group in active.values() if _has_old(group)]
        active |= {draw: _with_samplers_as_old(group) for draw, group in trusted.items()}
        count = summed(sum(len(group.samples) for group in replayed))
        return merge([*timing, {"perf/replayed_images": count}, *map(self._sampler_gaps, measured)])

    def _descend(self, groups: DiffusionGroups, taught: DiffusionGroups, found: Found | None = None) -> Metrics:
        """On those of a mini-batch's `groups` that are `taught`."""
        device, ranks = self._replay.denoiser.device, self._replay.denoiser.team.batch
        all_steps = torch.cat([steps_of(group) for group in groups]).to(device)  # skipped groups count too
        tally, total, deviations = Tally(ranks), torch.zeros((), device=device), []
        for replayed in self._replay.run(taught, with_gradient=True):
            losses, per_image = self._terms(taught[replayed.number], replayed, all_steps[:, replayed.place[1]])
            _back_propagate(loss := losses.sum() / all_steps.numel(), replayed, ranks)
            if found:
                found.add(replayed)
            if replayed.counts:
                total += loss.detach()
                deviations.append(_by_step(replayed.steps, (per_image["ratio"].detach() - 1).abs()))
                tally.add(per_image)
        skipped = len(all_steps) - sum(len(group.samples) for group in taught)
        constants = {"actor/kl_coef": Stat(self._kl_coef), "perf/skipped_images": summed(skipped)}
        whole_loss = {"actor/loss": Stat(ranks.sum(total).item())}
        return merge([tally.metrics(), *ranks.gather(merge(deviations)), constants, whole_loss])

    def _terms(self, group: DiffusionGroup, replayed: Replayed, all_steps: Tensor) -> Terms:
        """`all_steps` are those of the whole mini-batch, at this position."""
        settings, schedule, (_, place, steps, mean, logprob, _) = self._settings, self._replay.schedule, replayed

        def column(name: Column, default: Tensor | None = None) -> Tensor:
            return default if default is not None and name not in group.columns else group.columns[name][place].to(mean)

        log_ratio, advantage = logprob - column(Column.OLD_LOGPROB, logprob.detach()), column(Column.ADVANTAGE)
        shift = image_mean((mean - column(Column.OLD_MEAN, mean.detach())).square())
        if settings.method == "flow_dppo":
            scale = schedule.std(steps) * schedule.delta(steps).sqrt() if settings.dppo_scale_kl else shift.new_ones(1)
            losses, metrics = flow_dppo(log_ratio, gaussian_kl(shift, scale), advantage, settings.dppo_threshold)
        elif settings.method == "grpo_guard":
            sizes = schedule.std(all_steps), schedule.delta(all_steps)
            losses, metrics = grpo_guard(log_ratio, shift, advantage, *sizes, settings.clip, settings.advantage_clip)
        else:
            losses, metrics = flow_grpo(log_ratio, advantage, settings.clip, settings.advantage_clip)

        # A rejected step has no weight, and stays in the count.
        weights = column(Column.MASK) * column(Column.WEIGHT, torch.ones_like(advantage))
        if self._correction.bypass and self._correction.reject:
            kept = accepted(log_ratio.detach()[:, None], weights[:, None] > 0, self._correction.reject)[:, 0]
            weights, metrics = weights * kept, metrics | {"rejected_fraction": ~kept}
        losses = losses * weights
        if self._kl_coef:
            kl = gaussian_kl(image_mean((mean - column(Column.REFERENCE_MEAN)).square()), schedule.std(steps))
            losses, metrics = losses + self._kl_coef * kl, metrics | {"kl_loss": kl}
        return Terms(losses, metrics)

    def _sampler_gaps(self, group: DiffusionGroup) -> Metrics:
        gaps = (group.columns[Column.OLD_LOGPROB] - group.columns[Column.SAMPLER_LOGPROB]).abs().flatten().tolist()
        timesteps = (1000 * self._replay.schedule.sigmas[steps_of(group).flatten()]).long().tolist()
        name = "rollout_corr/logprob_abs_diff"
        return merge(
            {f"{name}_mean": Stat(gap), f"{name}_max": Stat(gap, 1, Reduction.MAX), f"{name}/ts_{timestep}": Stat(gap)}
            for gap, timestep in zip(gaps, timesteps, strict=True)
        )


def _taught(groups: DiffusionGroups, active: _Active) -> list[DiffusionGroup]:
    return [active[group.draw.index] for group in groups if group.draw.index in active]


def _back_propagate(loss: Tensor, replayed: Replayed, ranks: Ranks) -> None:
    """Through the model only if some rank has something to send: where the clip binds on every image, none has."""
    mean = replayed.mean
    gradient = torch.autograd.grad(loss, mean)[0] if replayed.counts else torch.zeros_like(mean)
    if ranks.any(bool(gradient.any())):
        mean.backward(gradient)


def _by_step(steps: Tensor, deviations: Tensor) -> Metrics:
    pairs = zip(steps.tolist(), deviations.tolist(), strict=True)
    return merge({f"actor/ratio_deviation/step_{step}": Stat(value, 1, Reduction.MAX)} for step, value in pairs)


def _has_old(group: DiffusionGroup) -> bool:
    return Column.OLD_LOGPROB in group.columns


def _with_old(group: DiffusionGroup, means: Tensor, logprobs: Tensor) -> DiffusionGroup:
    return group.with_columns({Column.OLD_MEAN: means, Column.OLD_LOGPROB: logprobs})


def _without_old(group: DiffusionGroup) -> DiffusionGroup:
    old = Column.OLD_MEAN, Column.OLD_LOGPROB
    return replace(group, columns={name: column for name, column in group.columns.items() if name not in old})


def _with_samplers_as_old(group: DiffusionGroup) -> DiffusionGroup:
    return _with_old(group, group.columns[Column.SAMPLER_MEAN], group.columns[Column.SAMPLER_LOGPROB])


def _is_as_drawn(group: DiffusionGroup, version: int) -> bool:
    """By these weights, and whole: with an image taken out, the others are not in the batches they were sampled in."""
    return len(group.samples) == group.draw.n and bool((group.columns[Column.VERSION] == version).all())


def _reproduces_sampler(group: DiffusionGroup) -> bool:
    pairs = (Column.OLD_MEAN, Column.SAMPLER_MEAN), (Column.OLD_LOGPROB, Column.SAMPLER_LOGPROB)
    return all(torch.equal(group.columns[ours], group.columns[samplers]) for ours, samplers in pairs)
