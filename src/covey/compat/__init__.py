"""verl's command lines -> recipes. Its grammar and its keys appear nowhere else."""

from collections.abc import Sequence

from covey.compat import ppo
from covey.compat.translation import Translation
from covey.errors import UserError

__all__ = ["Translation", "translate"]

_TRANSLATORS = {"verl.trainer.main_ppo": ppo.translate}


def translate(module: str, arguments: Sequence[str]) -> Translation:
    """It opens no model or data file, and does not import torch."""
    if module not in _TRANSLATORS:
        raise UserError(f"covey cannot run {module}. It runs {', '.join(_TRANSLATORS)}.")
    return _TRANSLATORS[module](arguments)
