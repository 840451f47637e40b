"""Putting the transformer on the device, with the instances of it that the roles need."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from covey import devices
from covey.assemble.diffusion.preparation import Preparation
from covey.diffusion.nft import trained_sigmas
from covey.diffusion.saving import ModelFiles
from covey.diffusion.source import Pipeline, Transformer
from covey.errors import UserError
from covey.seeds import derive_key
from covey.training import lora, memory
from covey.training.optimizer import kept_masters
from covey.training.weights import fingerprint, trained_parameters, twin

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    pipeline: Pipeline  # its other components are on the host
    transformer: Transformer
    masters: Mapping[str, Tensor]
    files: ModelFiles


def load(preparation: Preparation, device: torch.device, dtype: torch.dtype) -> Loaded:
    recipe, family = preparation.recipe, preparation.family
    _check_memory(preparation, device, dtype)
    pipeline = family.load(dtype)
    transformer = pipeline.transformer.to(device)
    origin = fingerprint(transformer.parameters())
    if recipe.lora.enabled:
        masters = lora.add_adapter(transformer, recipe.lora, derive_key(recipe.seed, "adapter"), preparation.adapter)
        origin += f"+{fingerprint(masters.values())}" if recipe.lora.adapter else ""
    else:  # loading may have rounded them
        exact = transformer if dtype == torch.float32 else family.source.load_model("transformer", torch.float32)
        masters = {name: weight.detach().to(device) for name, weight in exact.named_parameters()}
    masters = kept_masters(trained_parameters(transformer), masters, dtype, recipe.optimizer)
    family.specialize(transformer, _every_sigma(preparation))
    is_adapter, in_checkpoints = recipe.lora.enabled, recipe.checkpoint.export
    files = ModelFiles(family.source, twin(transformer, masters), masters, origin, is_adapter, in_checkpoints)
    return Loaded(pipeline, transformer, masters, files)


def frozen_copy(transformer: Transformer, without_adapter: bool = False) -> Transformer:
    """It shares whatever is not trained. An adapter is zeroed, not removed, so that both run the same kernels."""
    weights = trained_parameters(transformer)
    if without_adapter and (other := next((n for n in weights if ".lora_A." not in n and ".lora_B." not in n), None)):
        raise UserError(f"lora.adapter also trains {other}, so covey cannot turn it off. Set lora.reference=start.")
    return twin(
        transformer, {n: torch.zeros_like(w) if without_adapter else w.detach().clone() for n, w in weights.items()}
    )


def _check_memory(preparation: Preparation, device: torch.device, dtype: torch.dtype) -> None:
    needed = preparation.resident_bytes(dtype) + memory.WORKSPACE_BYTES
    if needed > (free := devices.free_memory(device)):
        raise UserError(
            f"Training this transformer needs at least {needed / memory.GIB:.1f} GiB, but only "
            f"{free / memory.GIB:.1f} GiB is free ({devices.describe(device)}). Use a smaller model"
            + ("." if preparation.recipe.lora.enabled else ", or train an adapter with lora.rank=64.")
        )


def _every_sigma(preparation: Preparation) -> Tensor:
    recipe, family = preparation.recipe, preparation.family
    if recipe.diffusion.offline:
        return family.scheduler.sigmas
    training = family.sigmas(recipe.denoising)
    renoised = {"nft": [trained_sigmas(training)], "dpo": [family.scheduler.sigmas]}.get(str(recipe.diffusion.method))
    return torch.cat([training, family.sigmas(recipe.val_denoising.over(recipe.denoising)), *(renoised or [])])
