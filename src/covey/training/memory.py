"""Sizing the work to the memory that is there. It changes the speed, and never the result."""

from dataclasses import dataclass

import torch

from covey import devices
from covey.recipe import Recipe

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


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    recompute: bool

    def describe(self) -> str:
        recompute = ", with activations recomputed" if self.recompute else ""
        return f"Micro-batches hold up to {self.micro_batch_tokens:,} tokens{recompute}."


def resident_bytes(footprint: Footprint, recipe: Recipe, dtype: torch.dtype) -> int:
    """What stays allocated all through the run: the policy, its optimiser's state and the reference."""
    num_models = 2 if recipe.algorithm.kl_coef else 1
    has_masters = recipe.optimizer.master_weights and dtype != torch.float32
    state = 4 * 4 if has_masters else 3 * dtype.itemsize
    return footprint.num_parameters * (num_models * dtype.itemsize + state)


def least_bytes(footprint: Footprint, recipe: Recipe, dtype: torch.dtype, longest_sequence: int) -> int:
    """What training needs at the least: one sequence at a time, with recomputation."""
    activations = longest_sequence * footprint.bytes_per_recomputed_token
    return resident_bytes(footprint, recipe, dtype) + activations + WORKSPACE_BYTES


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
