"""Where a recipe asks for more than the machine has."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from covey import devices
from covey.errors import RunError
from covey.recipe import Recipe
from covey.recipe.cluster import ClusterSettings
from covey.stats import phases_of

logger = logging.getLogger(__name__)

_PHASES = {
    "load": "loading the models",
    "resume": "loading the checkpoint",
    "gen": "sampling",
    "ref": "the reference's pass",
    "teacher": "a teacher's pass",
    "values": "the critic's pass",
    "old_log_prob": "the pass for old log-probabilities",
    "adv": "computing advantages",
    "update_critic": "the critic's update",
    "update_actor": "the policy's update",
    "update_weights": "handing the weights to the sampler",
    "testing": "validation",
    "save_checkpoint": "saving",
}


def for_this_machine(recipe: Recipe) -> Recipe:
    """A command that was written for eight GPUs still runs on a laptop, unless it insists on a kind of device."""
    cluster = recipe.cluster
    has_joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()  # the user's own program has
    may_be_elsewhere = has_joined or os.environ.get("RAY_ADDRESS") or (cluster.nodes or 1) > 1
    if not cluster.has_workers or recipe.system.device != "auto" or may_be_elsewhere or devices.count():
        return recipe
    train, without = recipe.train, ""
    if train.max_lag and recipe.serves_judge:  # which can no longer have a pool
        train, without = train.model_copy(update={"max_lag": 0}), ", with no lag"
    logger.warning(
        f"This run asks for {sum(cluster.pool_sizes.values())} devices, but this machine has no GPU, so it runs in one "
        f"process{without}. For that many CPU ranks, set system.device=cpu. To use a Ray cluster, set RAY_ADDRESS."
    )
    return recipe.model_copy(update={"cluster": ClusterSettings(), "train": train})


@contextmanager
def explaining_memory(advice: str, loading_advice: str) -> Iterator[None]:
    """If it runs out, say in which phase, and what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        phase = next((phase for phase in phases_of(error) if phase in _PHASES), None)
        where, amounts = f" in {_PHASES[phase]}" if phase else "", ". ".join(str(error).split(". ")[:3])
        fix = loading_advice if phase in ("load", "resume") else advice
        raise RunError(f"Memory ran out{where}. {amounts}. {fix}") from error
