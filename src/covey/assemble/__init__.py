"""A recipe -> roles. This is the one place that picks implementations."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from covey import devices, extras
from covey.assemble.judging import judged_on
from covey.assemble.text import preparation as text_preparation
from covey.assemble.text import roles as text_roles
from covey.assemble.text.spec import Spec as TextSpec
from covey.backends.veomni import support as veomni_support
from covey.data.order import Sizes
from covey.protocols import Models, Roles, Scorer
from covey.ranks import Place
from covey.recipe import Recipe
from covey.training import trials

if TYPE_CHECKING:  # Diffusers is an extra
    from covey.assemble.diffusion import preparation as diffusion_preparation
    from covey.cluster.workers import Workers

__all__ = ["Preparation", "build_roles", "judged_by", "prepare", "running"]

Preparation: TypeAlias = "text_preparation.Preparation | diffusion_preparation.Preparation"


def prepare(recipe: Recipe, reward: Callable[..., Any] | None = None) -> AbstractContextManager[Preparation]:
    """All of a run that can be had, and checked, without weights or an accelerator."""
    if recipe.system.trainer == "veomni":
        veomni_support.check_installed()
    if not recipe.is_diffusion:
        return text_preparation.prepare(recipe, reward)
    extras.require_diffusion()
    from covey.assemble.diffusion.preparation import prepare as prepare_diffusion

    return prepare_diffusion(recipe, reward)


def build_roles(preparation: Preparation) -> Roles[Any]:
    here = Place(devices.choose(preparation.recipe.system.device))
    trials.settle(preparation.recipe, here.device)
    if isinstance(preparation, text_preparation.Preparation):
        return _compose_here(preparation, text_roles.build_models(preparation, here), here)
    from covey.assemble.diffusion.roles import build_models

    return _compose(preparation, build_models(preparation, here))


@contextmanager
def running(
    preparation: Preparation, folder: Path | None = None, environment: Mapping[str, str] | None = None
) -> Iterator[Roles[Any]]:
    """The roles, here or on workers. Those must see the run's `folder`, and get these variables."""
    recipe, build = preparation.recipe, partial(_build_sharded, preparation.recipe, preparation.plan.sizes)
    if recipe.cluster.has_workers:
        from covey.cluster.models import build_on, check_shared, settle_on
        from covey.cluster.workers import Workers

        with Workers.start(recipe.cluster, recipe.system.device, environment) as workers:
            settle_on(workers, recipe)
            if folder and recipe.saves:
                check_shared(workers, folder)
            roles = _compose(preparation, build_on(workers, build))
            with judged_by(workers, preparation, roles.scorer) as scorer:
                yield replace(roles, scorer=scorer)
    elif recipe.cluster.shards or recipe.system.trainer == "veomni":
        from covey.cluster.alone import as_only_rank

        with as_only_rank(devices.choose(recipe.system.device)) as place:
            trials.settle(recipe, place.device)
            yield _compose_here(preparation, build(place), place)
    else:
        yield build_roles(preparation)


def _build_sharded(recipe: Recipe, sizes: Sizes, place: Place) -> Models[Any]:
    """On every rank. FSDP2 is slow to import, so other runs do without it."""
    if place.pool == "judge":
        return Models()
    if recipe.is_diffusion:
        from covey.assemble.diffusion import sharded as diffusion_sharded
        from covey.assemble.diffusion.spec import Spec as DiffusionSpec

        return diffusion_sharded.build_models(DiffusionSpec.read(recipe, sizes), place)
    from covey.assemble.text import sharded as text_sharded

    return text_sharded.build_models(TextSpec.read(recipe, sizes), place)


def judged_by(workers: "Workers", preparation: Preparation, scorer: Scorer[Any]) -> AbstractContextManager[Scorer[Any]]:
    """The scorer, while these workers run any models that it asks."""
    if not isinstance(preparation, text_preparation.Preparation):
        return judged_on(workers, preparation.recipe, scorer, preparation.judge)
    if scoring := preparation.scoring:
        return judged_on(workers, preparation.recipe, scorer, scoring.judge, scoring.reward_model)
    return nullcontext(scorer)


def _compose_here(preparation: Preparation, models: Models[Any], place: Place) -> Roles[Any]:
    """Of models that are in this process. Those that score are loaded last, into the memory that is left."""
    if isinstance(preparation, text_preparation.Preparation) and preparation.scoring:
        preparation.scoring.load(place)
    return _compose(preparation, models)


def _compose(preparation: Preparation, models: Models[Any]) -> Roles[Any]:
    if isinstance(preparation, text_preparation.Preparation):
        return text_roles.compose(preparation, models)
    from covey.assemble.diffusion.roles import compose

    return compose(preparation, models)
