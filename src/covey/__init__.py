"""covey post-trains language and diffusion models by reinforcement learning.

The public surface is what this module exports, the `covey` command, and the settings of a recipe. Importing it is
quick: torch loads when a run starts.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from covey.errors import RunError, UserError
from covey.version import __version__

if TYPE_CHECKING:
    from pathlib import Path

__all__ = ["RunError", "UserError", "__version__", "train"]


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    reward: Callable[..., Any] | None = None,
) -> "Path":
    """Do what `covey train` does, and return the run folder.

    Args:
        recipe: a YAML file, the name of a bundled recipe, or the settings as nested dictionaries.
        overrides: settings to change, each as `key=value`.
        reward: a plain or async function that takes the place of `reward.function`. A closure will do.

    Raises:
        UserError: the settings, data, model or reward are at fault. The message gives the fix.
        RunError: the run could not go on.
    """
    from covey.recipe import load_recipe

    resolved = load_recipe(recipe, overrides)

    from covey import commands

    return commands.train(resolved, reward)
