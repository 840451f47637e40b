"""The typed settings of a run, and the ways to write them."""

from covey.recipe.loading import bundled_names, load_recipe
from covey.recipe.settings import Recipe

__all__ = ["Recipe", "bundled_names", "load_recipe"]
