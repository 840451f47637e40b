"""Whether a run's models can be divided as it asks, and the memory that a pool's roles take."""

import math
from dataclasses import replace

import torch

from covey.assemble.text.replica import replica_bytes
from covey.assemble.text.spec import Blueprint, Spec
from covey.errors import UserError
from covey.text import models
from covey.text.parity import PlainPath
from covey.training.memory import Footprint, Workload


def check_pools(spec: Spec) -> None:
    """What the models' configs rule out, before any worker is started."""
    recipe = spec.recipe
    blueprints = {
        "policy": [spec.policy],
        "reference": [spec.policy],
        "critic": [spec.critic] if spec.critic else [],
        "teachers": list(spec.teachers.values()),
    }
    for pool, size in recipe.cluster.pool_sizes.items():
        for role in sorted(recipe.roles_in(pool) & blueprints.keys()):
            for blueprint in blueprints[role]:
                _check_shardable(blueprint, size, recipe.cluster.sequence_parallel)
    if recipe.cluster.sequence_parallel > 1 and recipe.system.path == "plain":
        raise UserError("system.path=plain cannot split sequences. Unset it, or cluster.sequence_parallel.")


def _check_shardable(blueprint: Blueprint, num_ranks: int, ways: int) -> None:
    what = blueprint.source.section
    if num_ranks > 1 and models.has_separate_experts(blueprint.skeleton):
        raise UserError(
            f"This {what} keeps each expert in a module of its own, so ranks would have gradients for different "
            "weights. Use Transformers' own class for it, whose experts are fused, or one device."
        )
    if ways > 1 and (num_heads := blueprint.config.get_text_config().num_attention_heads) % ways:
        raise UserError(f"cluster.sequence_parallel ({ways}) must divide this {what}'s {num_heads} attention heads.")


def pool_workload(
    spec: Spec, pool: str, dtype: torch.dtype, plain: PlainPath | None = None, compiled: bool = False
) -> Workload:
    """Before it is sharded."""
    has, work = spec.recipe.roles_in(pool), spec.workload(dtype, compiled)
    return replace(
        work,
        policy=work.policy if "policy" in has else Footprint(0, 0, 0),
        critic=work.critic if "critic" in has else None,
        longest_sequence=math.ceil(work.longest_sequence / spec.recipe.cluster.sequence_parallel),
        num_in_reference=work.policy.num_parameters if "reference" in has else 0,
        sampler_bytes=replica_bytes(spec, dtype, plain) if "sampler" in has else 0,
        num_in_teachers=work.num_in_teachers if "teachers" in has else (),
    )
