"""Putting the policy and the critic on the device, each on the path that the parity check allows it."""

import logging
from dataclasses import dataclass

import torch

from covey import devices
from covey.assemble.text import passes
from covey.assemble.text.checking import choose_path, in_float32
from covey.assemble.text.spec import Blueprint, Spec
from covey.recipe.model import LoraSettings
from covey.seeds import derive_key
from covey.text import models, values
from covey.text.encoders import frozen_weights
from covey.text.models import CausalModel
from covey.text.packed import Packed
from covey.text.padded import Padded
from covey.text.parity import PlainPath
from covey.text.saving import ModelFiles
from covey.training import lora
from covey.training.memory import Placement
from covey.training.offload import park
from covey.training.optimizer import Optimizer, kept_masters
from covey.training.weights import fingerprint, stored_buffers, trained_parameters, twin

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    runner: Packed | Padded
    plain: PlainPath | None  # None on the fast path
    optimizer: Optimizer
    files: ModelFiles

    @property
    def model(self) -> CausalModel:
        return self.runner.model


def load_policy(
    spec: Spec, device: torch.device, dtype: torch.dtype, on_host: Placement
) -> tuple[Loaded, Packed | Padded | None]:
    """The policy, and the reference if the run has one."""
    recipe, blueprint = spec.recipe, spec.policy
    model = models.load_model(blueprint.source, blueprint.config, dtype).to(device)
    origin = fingerprint(model.parameters())
    base = twin(model) if recipe.lora.enabled else None
    if base is None:
        masters = models.exact_weights(model, blueprint.source, blueprint.config)
    else:
        masters = lora.add_adapter(model, recipe.lora, derive_key(recipe.seed, "adapter"))
        origin += f"+{fingerprint(masters.values())}" if recipe.lora.adapter else ""
    plain = choose_path(spec, blueprint, in_float32(model, masters))

    masters = kept_masters(trained_parameters(model), masters, model.dtype, recipe.optimizer, on_host=on_host.optimizer)
    if any(on_host):
        devices.reclaim_memory(device)  # the parity check's models may still hold the device's masters
    described, runner = twin(model, masters), passes.scoring(spec, model, plain)
    reference = passes.scoring(spec, _reference(spec, model, base), plain) if recipe.has_reference else None
    if reference and on_host.reference:
        park(reference, device, leave=[weight for weight in reference.parameters() if not weight.requires_grad])
    optimizer = Optimizer(
        trained_parameters(model), masters, recipe.optimizer, on_host=on_host.optimizer, keeps_sums=False
    )
    return Loaded(runner, plain, optimizer, policy_files(spec, described, model, optimizer, origin)), reference


def load_critic(spec: Spec, blueprint: Blueprint, policy: Loaded, on_host: Placement) -> Loaded:
    recipe = spec.recipe
    model = models.load_model(blueprint.source, blueprint.config, policy.model.dtype).to(policy.model.device)
    masters = models.exact_weights(model, blueprint.source, blueprint.config)
    plain = policy.plain if spec.critic_is_like_policy else choose_path(spec, blueprint, twin(model, masters))
    origin = fingerprint(model.base_model.parameters())
    head = values.stored_head(blueprint.source, blueprint.config)
    masters |= values.with_value_head(model, head, derive_key(recipe.seed, "value head"))

    parameters, settings, section = trained_parameters(model), recipe.critic_optimizer, "critic_optimizer"
    masters = kept_masters(parameters, masters, model.dtype, settings, section, on_host.optimizer)
    if any(on_host):
        devices.reclaim_memory(model.device)
    optimizer = Optimizer(parameters, masters, settings, section, on_host=on_host.optimizer, keeps_sums=False)
    files = ModelFiles(twin(model), spec.tokenizer, optimizer, origin, stored_buffers(model))
    return Loaded(passes.valuing(model, plain), plain, optimizer, files)


def policy_files(
    spec: Spec, described: CausalModel, model: CausalModel, optimizer: Optimizer, origin: str
) -> ModelFiles:
    recipe = spec.recipe
    untrained, base = stored_buffers(model) | frozen_weights(described), None
    if recipe.lora.enabled:
        untrained, base = {}, recipe.model.path
    return ModelFiles(described, spec.tokenizer, optimizer, origin, untrained, base, recipe.checkpoint.export)


def describe_path(device: torch.device, dtype: torch.dtype, plain: PlainPath | None) -> str:
    path = "fast path" if plain is None else f"plain path, generating {plain.batching.value}"
    return f"{devices.describe(device)}, in {str(dtype)[6:]}, on the {path}"


def announce_reference(settings: LoraSettings) -> bool:
    """Say what the reference is, where there could be doubt. Returns whether it has an adapter."""
    if settings.adapter and settings.reference == "start":
        logger.info(f"The reference policy is the starting policy: the base model with {settings.adapter}.")
        return True
    if settings.adapter:
        logger.warning(
            f"The reference policy is the bare base model, so the KL term pulls away from {settings.adapter}. "
            "To measure from the starting policy, adapter included, set lora.reference=start."
        )
    elif settings.enabled:
        logger.info("The reference policy is the base model: the policy without its new adapter.")
    return False


def _reference(spec: Spec, model: CausalModel, base: CausalModel | None) -> CausalModel:
    if not announce_reference(spec.recipe.lora) and base is not None:
        return base
    # A copy's parameters still ask for gradients, which it never computes, so that it can share compiled layers.
    return twin(model, {name: weight.detach().clone() for name, weight in trained_parameters(model).items()})
