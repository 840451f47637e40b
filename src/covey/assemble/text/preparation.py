"""All of a text run that can be had, and checked, without weights or an accelerator."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.algorithms.annotators import Advantages
from covey.algorithms.objectives import PolicyLoss
from covey.assemble.text.datasets import read_rows
from covey.assemble.text.episodes import check_template, with_episodes
from covey.assemble.text.pools import check_pools, pool_workload
from covey.assemble.text.scoring import Scoring, prepare_scoring
from covey.assemble.text.spec import Blueprint, Spec, read_blueprints, read_teachers
from covey.assemble.text.supervised import plan_examples, read_examples, report_example
from covey.assemble.text.teachers import check_teachers
from covey.assemble.text.template_checks import check_roles
from covey.backends.veomni import support as veomni_support
from covey.backends.vllm import support as vllm_support
from covey.data.order import MediaKinds, Plan
from covey.data.rows import Dataset, encode_dataset
from covey.errors import UserError
from covey.recipe import Recipe
from covey.recipe.notices import text_notices
from covey.rewards.checks import check_rules_apply
from covey.run.console import excerpt
from covey.text import models
from covey.text.tokenizer import Tokenizer
from covey.training import memory
from covey.training.memory import Placement
from covey.types import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preparation(Spec):
    plan: Plan
    scoring: Scoring | None  # None in a supervised run
    scores_training: bool

    @property
    def memory_advice(self) -> str:
        offload = "or set system.offload_optimizer=true and system.offload_reference=true."
        if self.recipe.is_supervised:
            return f"Lower supervised.max_length or system.micro_batch_tokens, {offload}"
        return (
            "In sampling or validation, lower system.cache_tokens or system.max_sequences. In any other phase, lower "
            f"sampling.max_response_length or system.micro_batch_tokens, {offload}"
        )

    def render(self, row: Row) -> str:
        """Its prompt, as the model sees it."""
        return self.tokenizer.decode_prompt(row.prompt_ids.tolist(), verbatim=True)

    def report(self) -> None:
        """What `covey check` shows."""
        recipe, plan, row = self.recipe, self.plan, self.plan.train_rows[0]
        logger.info(f"The longest prompt has {plan.longest_prompt:,} tokens. The first is from {row.place}:")
        logger.info(f"  {excerpt(self.render(row), 1000)}")

        if not self.scoring:
            report_example(row, self.tokenizer)
        elif scored := plan.train_rows if self.scores_training else plan.validation_rows:
            self.scoring.report(scored[0])

        for dtype in memory.possible_dtypes(recipe):
            if recipe.cluster.has_workers:
                self._report_pools(dtype)
            else:
                self._report_memory(dtype)

    def _report_memory(self, dtype: torch.dtype) -> None:
        work = self.workload(dtype)
        count = sum(footprint.num_parameters for footprint in work.footprints)
        logger.info(
            f"Memory in {str(dtype)[6:]}: {work.resident_bytes / memory.GIB:.1f} GiB for {count:,} parameters and "
            f"their state, and about {work.least_device_bytes(Placement()) / memory.GIB:.1f} GiB in all, at the "
            "least."
        )
        if any(most := max(work.placements(), key=work.offloaded_bytes)):
            logger.info(
                f"  With a GPU, and {most.describe()} on the host: {work.least_device_bytes(most) / memory.GIB:.1f} "
                f"GiB on the GPU, and {work.host_bytes(most) / memory.GIB:.1f} GiB on the host."
            )

    def _report_pools(self, dtype: torch.dtype) -> None:
        cluster = self.recipe.cluster
        for pool, size in cluster.pool_sizes.items():
            num_shards = math.gcd(cluster.shards or size, size)
            work = pool_workload(self, pool, dtype).sharded(num_shards)
            logger.info(
                f"Memory in {str(dtype)[6:]}, on each device of the {pool}'s pool of {size}: "
                f"{work.resident_bytes / memory.GIB:.1f} GiB for weights and their state, and about "
                f"{work.least_device_bytes(Placement()) / memory.GIB:.1f} GiB in all, at the least."
            )


@contextmanager
def prepare(recipe: Recipe, reward: Callable[..., Any] | None = None) -> Iterator[Preparation]:
    """The quickest checks come first."""
    advantages, loss = Advantages(recipe.algorithm), PolicyLoss(recipe)
    if "values" in advantages.formula.asks_for and recipe.learns_from_rewards and not recipe.has_critic:
        raise UserError(f"{recipe.algorithm.advantage} takes `values`, which need a critic. Set critic.enabled=true.")
    has_own_reward = bool(reward or recipe.reward.function)
    dataset = read_examples(recipe) if recipe.is_supervised else with_episodes(recipe, read_rows(recipe))
    scores_training = _scores_training(recipe, dataset, has_own_reward)
    scored = dataset if scores_training else replace(dataset, train=[])
    with nullcontext() if recipe.is_supervised else prepare_scoring(recipe, scored, reward) as scoring:
        media = MediaKinds.of(dataset.train, dataset.validation)
        (policy, critic), teachers = read_blueprints(recipe, media), read_teachers(recipe, media.anywhere)
        if recipe.system.engine == "vllm" and not recipe.is_supervised:
            vllm_support.check(policy.skeleton)
        if recipe.system.trainer == "veomni":
            veomni_support.check_model(policy.skeleton)
        tokenizer = Tokenizer(recipe, policy.config, media.anywhere)
        plan = _plan(recipe, dataset, tokenizer, [*filter(None, (policy, critic)), *teachers.values()])
        if critic and critic.source.path != policy.source.path:
            tokenizer.check_shared_with(critic.source, critic.config)
        preparation = Preparation(
            recipe, plan.sizes, policy, critic, teachers, tokenizer, advantages, loss, plan, scoring, scores_training
        )
        check_pools(preparation)
        check_teachers(preparation, plan.train_rows)
        if scoring:
            scoring.wait_until_ready()
        if not recipe.validation.only:
            logger.info(plan.describe())
        arguments = advantages.formula.asks_for | loss.formula.asks_for
        for notice in text_notices(recipe, has_own_reward, arguments, has_media=bool(media.anywhere)):
            logger.warning(notice)
        with preparation.cleanup:
            yield preparation


def _scores_training(recipe: Recipe, dataset: Dataset, has_own_reward: bool) -> bool:
    """Distillation that learns from no rewards still logs them, if there is something to give them."""
    if recipe.is_supervised or recipe.validation.only:
        return False
    if recipe.learns_from_rewards or has_own_reward or recipe.reward_model.path:
        return True
    try:
        check_rules_apply(dataset.train, recipe.reward, recipe.sandbox)
    except UserError as obstacle:
        logger.info(f"The training responses need no reward, and get none. To log one: {obstacle}")
        return False
    return True


def _plan(recipe: Recipe, dataset: Dataset, tokenizer: Tokenizer, blueprints: list[Blueprint]) -> Plan:
    if recipe.is_supervised:
        return plan_examples(recipe, dataset, tokenizer, models.context_length(blueprints[0].config))
    check_template(recipe, dataset, tokenizer)
    dataset = encode_dataset(dataset, tokenizer.encode_prompts, recipe.data)
    check_roles([*dataset.train, *dataset.validation], tokenizer)
    plan = Plan(recipe, dataset.train, dataset.validation)
    _check_lengths(plan, blueprints)
    return plan


def _check_lengths(plan: Plan, blueprints: list[Blueprint]) -> None:
    longest, cache_tokens = plan.longest_sequence, plan.recipe.system.cache_tokens
    if longest <= plan.longest_prompt:
        raise UserError(
            f"The longest prompt has {plan.longest_prompt:,} tokens, so sampling.max_length ({longest:,}) leaves no "
            "room for a response. Raise it, or lower data.max_prompt_length."
        )
    need = f"The longest prompt has {plan.longest_prompt:,} tokens, so with its response it may reach {longest:,}"
    for blueprint in blueprints:
        if (limit := models.context_length(blueprint.config)) and longest > limit:
            what = blueprint.source.section
            raise UserError(f"{need}. The {what} trains on up to {limit:,}. Lower sampling.max_response_length.")
    if cache_tokens and longest > cache_tokens and plan.recipe.system.engine == "covey":
        raise UserError(f"{need}. system.cache_tokens is only {cache_tokens:,}; raise it.")
