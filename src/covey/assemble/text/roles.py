"""Loaded models -> the roles that the loop calls."""

import logging
from dataclasses import replace
from functools import partial

import torch

from covey import devices
from covey.algorithms.annotators import Correction, KlPenalty
from covey.algorithms.objectives import ValueLoss, old_policy_column
from covey.algorithms.schedules import schedule
from covey.algorithms.supervised import Evaluation, supervised_loss
from covey.assemble.text import passes
from covey.assemble.text.episodes import sampler_on
from covey.assemble.text.generation import build_generator
from covey.assemble.text.loading import Loaded, describe_path, load_critic, load_policy
from covey.assemble.text.outside import vllm_generator
from covey.assemble.text.preparation import Preparation
from covey.assemble.text.spec import Spec
from covey.assemble.text.teachers import load_teachers, teachers_of
from covey.protocols import Annotator, Models, PolicyLearner, Roles, Sampler, Scorer, Stateful
from covey.ranks import Place
from covey.text import models, parity
from covey.text.critic import Critic
from covey.text.engine.engine import Engine, Generator
from covey.text.examples import Examples
from covey.text.learners import SupervisedPolicy
from covey.text.packed import Packed
from covey.text.padded import Padded
from covey.text.passes import MicroBatched
from covey.text.policy import Policy, Reference
from covey.text.samples import TextSample
from covey.text.teachers import InValidation
from covey.training import memory
from covey.training.team import UNSHARDED, Team
from covey.types import Column

logger = logging.getLogger(__name__)


def build_models(spec: Spec, place: Place) -> Models[TextSample]:
    """All of them, on one device. The sampler runs on the policy's own storage."""
    recipe, device = spec.recipe, place.device
    dtype = memory.choose_dtype(recipe, device)
    on_host = place_on_host(spec.workload(dtype, passes.compiles(recipe, place, recipe.system.path == "plain")), place)
    teachers = load_teachers(spec, place, dtype, on_host.reference)
    parks_reference = on_host.reference and not recipe.lora.enabled  # an adapter's has no weights of its own
    policy, reference = load_policy(spec, device, dtype, on_host._replace(reference=parks_reference))
    logger.info(f"Training {recipe.model.path} on {describe_path(device, dtype, policy.plain)}.")
    critic = load_critic(spec, spec.critic, policy, on_host) if spec.critic else None
    sampler = None if recipe.is_supervised else sampler_on(Engine(_generator(spec, policy)), spec)
    found = models_of(spec, place, UNSHARDED, sampler, policy, reference, critic, parks_reference)
    return replace(found, teachers=teachers_of(spec, teachers, place, UNSHARDED, on_host.reference))


def _generator(spec: Spec, policy: Loaded) -> Generator:
    if spec.recipe.system.engine == "vllm":
        return vllm_generator(spec, policy.model)
    return build_generator(spec, policy, parity.vocabulary_of(spec.policy.config, spec.tokenizer.size))


def place_on_host(work: memory.Workload, place: Place) -> memory.Placement:
    free_on_host = devices.free_memory(torch.device("cpu")) // place.sharing_host
    free, free_on_host = map(min, zip(*place.ranks.gather((memory.free_for(place), free_on_host)), strict=True))
    on_host = memory.place(work, place.device, free, free_on_host)
    if any(on_host):
        each = " for each device" if place.ranks.size > 1 else ""
        logger.info(f"The host holds {on_host.describe()}: {work.offloaded_bytes(on_host) / memory.GIB:.1f} GiB{each}.")
    return on_host


def models_of(
    spec: Spec,
    place: Place,
    team: Team,
    sampler: Sampler[TextSample] | None,
    policy: Loaded | None,
    reference: Packed | Padded | None,
    critic: Loaded | None,
    parks_reference: bool = False,
) -> Models[TextSample]:
    """Call it once all of them are loaded: their passes take the memory that is left."""
    recipe, found, plan = spec.recipe, Models(sampler), None
    batched = partial(passes.micro_batched, recipe, place=place, team=team)
    if policy:
        plan = passes.plan_passes(spec, policy.runner, place, team, policy.optimizer, "Micro-batches")
        found = replace(found, policy=_policy(spec, policy, batched(policy.runner, plan=plan)))
    if reference:
        plan = plan or passes.plan_passes(spec, reference, place, team, None, "")
        frozen = batched(reference, plan=replace(plan, num_recomputed=0, keeps_logits=False))
        found = replace(found, reference=Reference(frozen, visits=place.device if parks_reference else None))
    if critic:
        plan = passes.plan_passes(spec, critic.runner, place, team, critic.optimizer, "The critic's micro-batches")
        rates, model = schedule(recipe.critic_optimizer, spec.sizes.scheduled_steps), batched(critic.runner, plan=plan)
        found = replace(found, critic=Critic(model, critic.optimizer, rates, ValueLoss(recipe), critic.files))
    return found


def compose(preparation: Preparation, models: Models[TextSample]) -> Roles[TextSample]:
    """Add the roles that hold no weights, and put the annotators in order."""
    recipe, policy = preparation.recipe, models.policy
    assert policy
    if preparation.scoring is None:
        return _supervised_roles(preparation, policy, models.reference)
    assert models.sampler
    corrects = recipe.correction.weights or recipe.correction.reject
    annotators: list[tuple[str, Annotator[TextSample]]] = []
    stateful: dict[str, Stateful] = {}
    if (recipe.kl_penalty.coef or corrects) and not recipe.correction.bypass:
        annotators.append(("old_log_prob", policy))
    if models.reference:
        annotators.append(("ref", models.reference))
    if models.teachers:
        annotators.append(("teacher", models.teachers))
    if models.critic:
        annotators.append(("values", models.critic))
    if recipe.kl_penalty.coef:
        stateful["kl_penalty"] = penalty = KlPenalty(recipe.kl_penalty, old_policy_column(recipe))
        annotators.append(("adv", penalty))
    if corrects and not recipe.correction.bypass:
        annotators.append(("adv", Correction(recipe.correction, Column.OLD_LOGPROB)))
    if recipe.learns_from_rewards:
        annotators.append(("adv", preparation.advantages))
    scorer, visitors = scorer_of(preparation), preparation.scoring.visitors()
    roles = Roles(models.sampler, scorer, annotators, policy, models.critic, stateful, visitors, models.reference)
    return replace(roles, scores_training=preparation.scores_training)


def scorer_of(preparation: Preparation) -> Scorer[TextSample]:
    assert preparation.scoring
    scorer = preparation.scoring.scorer()
    return scorer if preparation.scores_training else InValidation(scorer)


def _supervised_roles(
    spec: Spec, policy: PolicyLearner[TextSample], reference: Annotator[TextSample] | None
) -> Roles[TextSample]:
    examples = Examples(spec.tokenizer, spec.policy.skeleton, in_pairs=spec.recipe.supervised.method == "dpo")
    annotators = [("ref", reference)] if reference else []
    evaluators = [*filter(None, [reference]), policy, Evaluation(supervised_loss(spec.recipe))]
    return Roles(
        examples, examples, annotators, policy, reference=reference, evaluators=evaluators, scores_training=False
    )


def _policy(spec: Spec, loaded: Loaded, model: MicroBatched) -> Policy | SupervisedPolicy:
    recipe, correction = spec.recipe, spec.recipe.correction
    rates = schedule(recipe.optimizer, spec.sizes.scheduled_steps, steps_waited=recipe.critic.warmup_steps)
    if recipe.is_supervised:
        model.keeps_pairs = recipe.supervised.method == "dpo"
        return SupervisedPolicy(model, loaded.optimizer, rates, supervised_loss(recipe), loaded.files)
    corrects_each_update = correction.bypass and (correction.weights or correction.reject)
    return Policy(
        model,
        loaded.optimizer,
        rates,
        spec.loss,
        loaded.files,
        Correction(correction, Column.CURRENT_LOGPROB) if corrects_each_update else None,
        skips_ties=spec.loss.ignores_ties and not models.has_separate_experts(loaded.model),
    )
