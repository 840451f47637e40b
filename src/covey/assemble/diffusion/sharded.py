"""The models of one pool. The trainer's are sharded over its ranks, and each rank's sampler has a whole one."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from covey import devices
from covey.assemble import trainers
from covey.assemble.diffusion.loading import add_adapter, check_memory, every_sigma, frozen_copy, reference_changes
from covey.assemble.diffusion.roles import Drawing, Training, announce, encoder_of, files_of, models_of
from covey.assemble.diffusion.spec import Spec, switches
from covey.assemble.diffusion.trials import Example, attention_trial, make_example, meter_for
from covey.diffusion.attention import choose_attention
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.hollow import filled, hollow_out, streaming
from covey.diffusion.samples import DiffusionSample
from covey.diffusion.sharded import ShardedDenoiser
from covey.diffusion.source import Transformer
from covey.protocols import Models
from covey.ranks import Place
from covey.training import memory, sharding
from covey.training.layers import recompute_layers
from covey.training.offload import park_on_host
from covey.training.optimizer import Optimizer, kept_masters
from covey.training.team import Team, local
from covey.training.weights import fingerprint, trained_parameters, twin

logger = logging.getLogger(__name__)

_until_exit = ExitStack()


class _Mapped(NamedTuple):
    hollow: Transformer  # adapted and specialised
    values: Mapping[str, Tensor]
    origin: str  # their fingerprint
    dtype: torch.dtype  # that it computes in


def build_models(spec: Spec, place: Place) -> Models[DiffusionSample]:
    """Every rank of the pool calls it, on the thread that will train."""
    recipe, device = spec.recipe, place.device
    has = recipe.roles_in(place.pool) - {"judge"} - ({"sampler"} if recipe.diffusion.offline else set())
    if recipe.cluster.has_workers:  # or else this process has prepared the run
        _until_exit.enter_context(switches())
    mapped = _map(spec, device, memory.choose_dtype(recipe, device))
    team = _form_team(spec, mapped, place, has)

    encoder = pipeline = None
    if "sampler" in has:
        pipeline = spec.family.load(mapped.dtype, transformer=mapped.hollow)
        encoder = encoder_of(spec, pipeline, device)
        park_on_host(encoder.models, "text encoder", device, min(place.pool_per_node, place.sharing_host))
    example = (make_example(spec, encoder) if encoder else _borrowed_example(spec, mapped, place)).to(
        device, mapped.dtype
    )
    attention = choose_attention(
        mapped.hollow, recipe.system.attention, lambda: _attention_trial(spec, mapped, example), place.ranks
    )

    training = reference = drawing = None
    if "policy" in has:
        announce(spec, device, mapped.dtype, attention)
        training = _training(spec, mapped, team, example)
    if "reference" in has:
        reference = _shard(spec, mapped, team, training and training.denoiser, reference_changes(spec, mapped.hollow))
    if pipeline and encoder:
        whole = Denoiser(spec.family, filled(mapped.hollow, mapped.values), mapped.dtype)
        explorer = Denoiser(spec.family, frozen_copy(whole.transformer), mapped.dtype) if _is_nft(spec) else None
        drawing = Drawing(whole, explorer, pipeline.vae.to(device), encoder)
    return models_of(spec, place, example, training, reference, drawing, _gathered_bytes(spec, mapped))


def _map(spec: Spec, device: torch.device, dtype: torch.dtype) -> _Mapped:
    model = spec.family.source.map_model("transformer")
    origin = fingerprint(model.parameters())
    stored, adapter = hollow_out(model, device, dtype), dict[str, Tensor]()
    if spec.recipe.lora.enabled:
        adapter, origin = add_adapter(spec, model, origin)
    with streaming(model, sharding.values_of(model, stored)):
        spec.family.specialize(model, every_sigma(spec))
    return _Mapped(model, sharding.values_of(model, stored) | adapter, origin, dtype)


def _form_team(spec: Spec, mapped: _Mapped, place: Place, has: set[str]) -> Team:
    weights = list(mapped.hollow.parameters())
    whole, trained = sum(w.nbytes for w in weights), sum(w.nbytes for w in weights if w.requires_grad)
    samplers = whole + trained * _is_nft(spec) if "sampler" in has else 0
    if has == {"sampler"}:
        check_memory(spec, samplers, memory.free_for(place), place.device)
        return Team()
    to_shard = spec.resident_bytes(mapped.dtype, mapped.hollow) if "policy" in has else whole
    num_shards = memory.choose_shards(spec.recipe.cluster, place, lambda count: samplers + to_shard // count)
    needed = samplers + to_shard // num_shards + _gathered_bytes(spec, mapped)
    check_memory(spec, needed, min(place.ranks.gather(memory.free_for(place))), place.device)
    team = Team.form(place, num_shards)
    logger.info(f"The {place.pool}'s pool has {team.describe()}.")
    return team


def _gathered_bytes(spec: Spec, mapped: _Mapped) -> int:
    blocks = [block.parameters() for block in spec.family.blocks(mapped.hollow)]
    *in_blocks, total = (sum(map(torch.numel, weights)) for weights in (*blocks, mapped.hollow.parameters()))
    return memory.gathered_bytes(max(in_blocks), total - sum(in_blocks), is_trained=not spec.recipe.lora.enabled)


def _borrowed_example(spec: Spec, mapped: _Mapped, place: Place) -> Example:
    """For a pool with no sampler. One rank loads the text encoders, and only for this."""
    if spec.recipe.diffusion.offline:
        return make_example(spec, None)
    example = None
    if place.ranks.index == 0:
        pipeline = spec.family.load(mapped.dtype, transformer=mapped.hollow)
        example = make_example(spec, encoder_of(spec, pipeline, place.device))
    example = place.ranks.first(example)
    assert example
    return example


def _attention_trial(spec: Spec, mapped: _Mapped, example: Example) -> tuple[Tensor, Tensor]:
    """Before sharding, since a backend may fail on one rank in the middle of a pass. It holds a block at a time."""
    model = twin(mapped.hollow)
    with streaming(model, mapped.values):
        recompute_layers(model, spec.family.blocks(model))
        return attention_trial(Denoiser(spec.family, model, mapped.dtype), example)


def _training(spec: Spec, mapped: _Mapped, team: Team, example: Example) -> Training:
    settings, on_host = spec.recipe.optimizer, spec.offloads_optimizer
    trainer = _shard(spec, mapped, team)
    trainer.meter = meter_for(trainer, example)
    parameters, home = trained_parameters(trainer.transformer), torch.device("cpu") if on_host else trainer.device
    masters = sharding.own_masters(trainer.transformer, mapped.values, team, home)
    masters = kept_masters(parameters, masters, mapped.dtype, settings, on_host=on_host)
    devices.drop_spare_blocks(trainer.device)
    optimizer = Optimizer(parameters, masters, settings, on_host=on_host, team=team)
    old = _shard(spec, mapped, team, trainer) if _is_nft(spec) else None
    return Training(trainer, old, files_of(spec, mapped.hollow, optimizer, mapped.origin))


def _shard(
    spec: Spec, mapped: _Mapped, team: Team, beside: Denoiser | None = None, changes: Mapping[str, Tensor] | None = None
) -> Denoiser:
    """With the one `beside` it, it shares the shards that are not trained."""
    others = beside.transformer.named_parameters() if beside else ()
    shared = {name: local(weight) for name, weight in others if not weight.requires_grad}
    values, cut = {**mapped.values, **(changes or {})}, trainers.cut_for(spec.recipe)
    return ShardedDenoiser(spec.family, twin(mapped.hollow), mapped.dtype, values, team, shared, cut)


def _is_nft(spec: Spec) -> bool:
    return spec.recipe.diffusion.method == "nft"
