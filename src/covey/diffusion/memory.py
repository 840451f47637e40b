"""Sizing a diffusion run's passes to the memory that is there. It changes the speed, and never the objective."""

import math
from dataclasses import dataclass

from covey.training.memory import USABLE_SHARE, WORKSPACE_BYTES

TOKENS_PER_PASS = 8192  # enough to keep a large card busy. Beyond it, memory is better spent on recomputing less
INPUT_SHARE = 1 / 12  # of a block's activations, at most: what it still keeps if it is recomputed
BLOCKS_AT_WORK = 3  # a backward pass holds one block's activations again, and their gradients


@dataclass(frozen=True)
class PassPlan:
    batch_size: int
    num_recomputed: int  # blocks


def even_batch_size(group_size: int, most: int) -> int:
    """The least size that cuts a group into as few batches as `most` does."""
    return math.ceil(group_size / math.ceil(group_size / max(1, most)))


def plan_passes(
    bytes_per_image: float, num_blocks: int, free_bytes: int, batch_size: int, may_shrink: bool, recompute: bool | None
) -> PassPlan:
    """`bytes_per_image` is what a pass keeps for its backward with nothing recomputed. As few blocks as fit are."""
    usable = free_bytes * USABLE_SHARE - WORKSPACE_BYTES

    def needed(plan: PassPlan) -> float:
        blocks = num_blocks - plan.num_recomputed * (1 - INPUT_SHARE) + BLOCKS_AT_WORK
        return plan.batch_size * bytes_per_image * blocks / num_blocks

    counts = range(num_blocks + 1) if recompute is None else [num_blocks * recompute]
    plans = [PassPlan(size, count) for size in range(batch_size, 0, -1) for count in counts]
    plans = plans if may_shrink else plans[: len(counts)]
    return next((plan for plan in plans if needed(plan) <= usable), plans[-1])
