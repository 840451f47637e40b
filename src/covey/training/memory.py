"""Sizing the work to the memory that is there. It changes the speed, and never the result."""

from dataclasses import dataclass

import torch

from covey import devices
from covey.recipe import Recipe
from covey.recipe.settings import OptimizerSettings

GIB = 2**30
WORKSPACE_BYTES = GIB  # chunks of logits, and the libraries' scratch space
USABLE_SHARE = 0.85  # the rest is left for fragmentation
# Larger micro-batches are no faster.
MOST_TOKENS_ON_ACCELERATOR, MOST_TOKENS_ON_CPU = 65_536, 4096


@dataclass(frozen=True)
class Footprint:
    """What decides a model's use of memory."""

    num_parameters: int
    bytes_per_token: int  # of activations kept for the backward pass
    bytes_per_recomputed_token: int
    num_frozen: int = 0  # of the parameters


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    recompute: bool

    def describe(self) -> str:
        recompute = ", with activations recomputed" if self.recompute else ""
        return f"up to {self.micro_batch_tokens:,} tokens{recompute}"


def choose_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    return devices.preferred_dtype(device) if recipe.system.dtype == "auto" else getattr(torch, recipe.system.dtype)


def possible_dtypes(recipe: Recipe) -> list[torch.dtype]:
    """What the run may compute in, on a device that is not known yet."""
    return [torch.bfloat16, torch.float32] if recipe.system.dtype == "auto" else [getattr(torch, recipe.system.dtype)]


def resident_bytes(policy: Footprint, critic: Footprint | None, recipe: Recipe, dtype: torch.dtype) -> int:
    """What stays allocated all through the run: the models, and their optimisers' state."""

    def in_training(footprint: Footprint, settings: OptimizerSettings) -> int:
        state = 4 * 4 if settings.master_weights and dtype != torch.float32 else 3 * dtype.itemsize
        return footprint.num_parameters * dtype.itemsize + (footprint.num_parameters - footprint.num_frozen) * state

    # The reference shares whatever the policy does not train.
    reference = (policy.num_parameters - policy.num_frozen) * dtype.itemsize if recipe.has_reference else 0
    for_critic = in_training(critic, recipe.critic_optimizer) if critic else 0
    return in_training(policy, recipe.optimizer) + reference + for_critic


def least_bytes(policy: Footprint, critic: Footprint | None, recipe: Recipe, dtype: torch.dtype, length: int) -> int:
    """What training needs at the least: one sequence of this length at a time, with recomputation."""
    activations = length * max(footprint.bytes_per_recomputed_token for footprint in (policy, critic) if footprint)
    return resident_bytes(policy, critic, recipe, dtype) + activations + WORKSPACE_BYTES


def plan_memory(
    footprint: Footprint, recipe: Recipe, device: torch.device, free_bytes: int, longest_sequence: int
) -> MemoryPlan:
    """`free_bytes` is measured with everything resident in place, and the sampler's cache released."""
    settings, usable = recipe.system, max(0, int(free_bytes * USABLE_SHARE) - WORKSPACE_BYTES)
    recompute = settings.recompute
    if recompute is None:
        recompute = usable < max(longest_sequence, settings.micro_batch_tokens or 0) * footprint.bytes_per_token
    fitting = usable // (footprint.bytes_per_recomputed_token if recompute else footprint.bytes_per_token)
    most = MOST_TOKENS_ON_ACCELERATOR if devices.is_accelerator(device) else MOST_TOKENS_ON_CPU
    return MemoryPlan(settings.micro_batch_tokens or max(longest_sequence, min(fitting, most)), recompute)
