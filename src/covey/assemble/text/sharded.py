"""The models of one pool, each sharded over its ranks."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from covey import devices
from covey.assemble import trainers
from covey.assemble.text import passes, replica
from covey.assemble.text.checking import choose_path_for_pool
from covey.assemble.text.loading import Loaded, announce_reference, describe_path, policy_files
from covey.assemble.text.pools import pool_workload
from covey.assemble.text.roles import models_of, place_on_host
from covey.assemble.text.spec import Blueprint, Spec
from covey.assemble.text.teachers import TEMPERATURE, teachers_of
from covey.errors import UserError
from covey.protocols import Models
from covey.ranks import Place
from covey.seeds import derive_key
from covey.text import models, values
from covey.text.models import CausalModel
from covey.text.packed import Packed
from covey.text.padded import Padded
from covey.text.parity import PlainPath
from covey.text.samples import TextSample
from covey.text.saving import ModelFiles
from covey.training import lora, memory, sharding
from covey.training.optimizer import Optimizer, kept_masters
from covey.training.team import Team
from covey.training.weights import fingerprint, stored_buffers, trained_parameters, twin

logger = logging.getLogger(__name__)


def build_models(spec: Spec, place: Place) -> Models[TextSample]:
    """Every rank of the pool calls it."""
    recipe, has = spec.recipe, spec.recipe.roles_in(place.pool)
    dtype = memory.choose_dtype(recipe, place.device)
    plain = critic_plain = None
    if has & {"policy", "sampler", "reference"}:
        plain = choose_path_for_pool(spec, spec.policy, place)
    if spec.critic and "critic" in has:
        is_checked = "policy" in has and spec.critic_is_like_policy
        critic_plain = plain if is_checked else choose_path_for_pool(spec, spec.critic, place)
    teachers = spec.teachers if "teachers" in has else {}
    teacher_paths = {name: choose_path_for_pool(spec, teacher, place) for name, teacher in teachers.items()}
    replica_size = replica.tensor_parallel_size(spec, plain)
    if has == {"sampler"}:
        return Models(replica.build_sampler(spec, place, dtype, plain), replica_size=replica_size)

    work = pool_workload(spec, place.pool, dtype, plain, passes.compiles(recipe, place, plain is not None))
    num_shards = memory.choose_shards(recipe.cluster, place, lambda count: work.sharded(count).resident_bytes)
    team = Team.form(place, num_shards, recipe.cluster.sequence_parallel)
    on_host = place.ranks.first(place_on_host(work.sharded(num_shards), place))
    policy = reference = critic = sampler = None
    if "policy" in has:
        _check_splits(spec.policy, plain, team)
        with spec.policy.reading(place, dtype):
            policy = _load_policy(spec, place, team, dtype, plain, on_host.optimizer)
        logger.info(f"Training {recipe.model.path} on {describe_path(place.device, dtype, plain)}.")
    logger.info(f"The {place.pool}'s pool has {team.describe()}.")
    if "reference" in has:
        _check_splits(spec.policy, plain, team)
        with spec.policy.reading(place, dtype):
            reference = _load_frozen(spec, spec.policy, place, team, dtype, plain, on_host.reference)
    if spec.critic and "critic" in has:
        _check_splits(spec.critic, critic_plain, team)
        with spec.critic.reading(place, dtype):
            critic = _load_critic(spec, spec.critic, place, team, dtype, critic_plain, on_host.optimizer)
    runners = {}
    for name, teacher in teachers.items():
        _check_splits(teacher, teacher_paths[name], team)
        with teacher.reading(place, dtype):
            runners[name] = _load_frozen(spec, teacher, place, team, dtype, teacher_paths[name], on_host.reference)
    if "sampler" in has:
        sampler = replica.build_sampler(spec, place, dtype, plain)
    found = models_of(spec, place, team, sampler, policy, reference, critic)
    return replace(found, replica_size=replica_size, teachers=teachers_of(spec, runners, place, team))


def _check_splits(blueprint: Blueprint, plain: PlainPath | None, team: Team) -> None:
    if team.sequence.size > 1 and plain:
        raise UserError(
            f"This {blueprint.source.section} is on the plain path, which cannot split sequences. "
            "Unset cluster.sequence_parallel."
        )


def _hollow(
    spec: Spec, blueprint: Blueprint, dtype: torch.dtype, with_adapter: bool = False
) -> tuple[CausalModel, dict[str, Tensor], str]:
    """The model, the values of its weights, and their fingerprint."""
    settings, model = spec.recipe.lora, models.map_model(blueprint.source, blueprint.config, dtype)
    origin = fingerprint((model if blueprint is spec.policy else model.base_model).parameters())
    stored, adapter = sharding.hollow_out(model, dtype), {}
    if with_adapter:
        adapter = lora.add_adapter(model, settings, derive_key(spec.recipe.seed, "adapter"))
        origin += f"+{fingerprint(adapter.values())}" if settings.adapter else ""
    return model, sharding.values_of(model, stored) | adapter, origin


def _load_policy(
    spec: Spec, place: Place, team: Team, dtype: torch.dtype, plain: PlainPath | None, on_host: bool
) -> Loaded:
    model, weights, origin = _hollow(spec, spec.policy, dtype, spec.recipe.lora.enabled)
    # A whole model's file also holds the weights that are not trained.
    described = twin(model, {} if spec.recipe.lora.enabled else _frozen(model, weights))
    model = trainers.model_for(spec.recipe, model, team, place.device)
    runner = passes.scoring(spec, model, plain, team)
    optimizer = _shard_to_train(spec, runner, weights, place, team, "optimizer", on_host, trainers.cut_for(spec.recipe))
    return Loaded(runner, plain, optimizer, policy_files(spec, described, model, optimizer, origin))


def _load_frozen(
    spec: Spec,
    blueprint: Blueprint,
    place: Place,
    team: Team,
    dtype: torch.dtype,
    plain: PlainPath | None,
    on_host: bool,
) -> Packed | Padded:
    """The reference, from the policy's blueprint, or a teacher."""
    if blueprint is spec.policy:
        model, weights, _ = _hollow(spec, blueprint, dtype, with_adapter=announce_reference(spec.recipe.lora))
        model = trainers.model_for(spec.recipe, model, team, place.device)
        runner, cut = passes.scoring(spec, model, plain, team), trainers.cut_for(spec.recipe)
    else:
        model, weights, _ = _hollow(spec, blueprint, dtype)
        runner, cut = passes.scoring(spec, model, plain, team, TEMPERATURE), sharding.cut_by_dtype
    layers = models.layers_of(models.body_of(model))
    sharding.shard(runner, model, layers, weights, team, place.device, on_host, cut=cut)
    return runner


def _load_critic(
    spec: Spec,
    blueprint: Blueprint,
    place: Place,
    team: Team,
    dtype: torch.dtype,
    plain: PlainPath | None,
    on_host: bool,
) -> Loaded:
    model, weights, origin = _hollow(spec, blueprint, dtype)
    head = values.stored_head(blueprint.source, blueprint.config)
    weights |= values.with_value_head(model, head, derive_key(spec.recipe.seed, "value head"))
    described, runner = twin(model), passes.valuing(model, plain, team)
    optimizer = _shard_to_train(spec, runner, weights, place, team, "critic_optimizer", on_host)
    return Loaded(
        runner, plain, optimizer, ModelFiles(described, spec.tokenizer, optimizer, origin, stored_buffers(model))
    )


def _shard_to_train(
    spec: Spec,
    runner: Packed | Padded,
    weights: dict[str, Tensor],
    place: Place,
    team: Team,
    section: str,
    on_host: bool,
    cut: sharding.Cut = sharding.cut_by_dtype,
) -> Optimizer:
    model, settings = runner.model, getattr(spec.recipe, section)
    sharding.shard(runner, model, models.layers_of(models.body_of(model)), weights, team, place.device, cut=cut)
    parameters = trained_parameters(model)
    masters = sharding.own_masters(model, weights, team, torch.device("cpu") if on_host else place.device)
    masters = kept_masters(parameters, masters, model.dtype, settings, section, on_host)
    devices.drop_spare_blocks(place.device)
    return Optimizer(parameters, masters, settings, section, on_host=on_host, keeps_sums=False, team=team)


def _frozen(model: CausalModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weights[name] for name, parameter in model.named_parameters() if not parameter.requires_grad}
