"""The parts of the training engine that `system.trainer` names. They serve the policy and its reference."""

import torch

from covey.recipe import Recipe
from covey.text.models import CausalModel
from covey.training import sharding
from covey.training.team import Team


def cut_for(recipe: Recipe) -> sharding.Cut:
    if recipe.system.trainer == "covey":
        return sharding.cut_by_dtype
    from covey.backends.veomni.sharding import cut

    return cut


def model_for(recipe: Recipe, stock: CausalModel, team: Team, device: torch.device) -> CausalModel:
    """The engine's class for a language model, on the same parameters."""
    if recipe.system.trainer == "covey":
        return stock
    from covey.backends.veomni.models import rebuilt

    return rebuilt(stock, recipe.lora, recipe.system.trainer_kernels, team, device)
