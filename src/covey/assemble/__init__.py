"""A recipe -> roles. This is the one place that picks implementations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

from covey import extras
from covey.assemble.text import preparation as text_preparation
from covey.assemble.text import roles as text_roles
from covey.protocols import Roles
from covey.recipe import Recipe

if TYPE_CHECKING:  # Diffusers is an extra
    from covey.assemble.diffusion import preparation as diffusion_preparation

__all__ = ["Preparation", "build_roles", "prepare"]

Preparation: TypeAlias = "text_preparation.Preparation | diffusion_preparation.Preparation"


def prepare(recipe: Recipe, reward: Callable[..., Any] | None = None) -> AbstractContextManager[Preparation]:
    """All of a run that can be had, and checked, without weights or an accelerator."""
    if not recipe.is_diffusion:
        return text_preparation.prepare(recipe, reward)
    extras.require_diffusion()
    from covey.assemble.diffusion.preparation import prepare as prepare_diffusion

    return prepare_diffusion(recipe, reward)


def build_roles(preparation: Preparation) -> Roles[Any]:
    if isinstance(preparation, text_preparation.Preparation):
        return text_roles.build_roles(preparation)
    from covey.assemble.diffusion.roles import build_roles as build_for_diffusion

    return build_for_diffusion(preparation)
