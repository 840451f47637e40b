"""A recipe -> its sampler and its scorer alone. No optimiser, reference, critic or teacher is loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from covey import devices
from covey.assemble import Preparation, judged_by
from covey.assemble.text import roles as text_roles
from covey.assemble.text import sampling as text_sampling
from covey.assemble.text.preparation import Preparation as TextPreparation
from covey.assemble.text.spec import Spec as TextSpec
from covey.data.order import Sizes
from covey.protocols import Models, Sampler, Scorer
from covey.ranks import Place
from covey.recipe import Recipe
from covey.recipe.cluster import ClusterSettings
from covey.recipe.system import SystemSettings
from covey.run.storage import Checkpoint
from covey.text import models
from covey.training import trials
from covey.types import Draw

ONLY_FOR_TRAINING = (
    *("algorithm", "kl_penalty", "correction", "optimizer", "critic", "critic_optimizer", "train", "checkpoint", "run"),
    *("supervised", "dpo", "distillation", "nft"),
)


class Sampling(NamedTuple):
    sampler: Sampler[Any]
    scorer: Scorer[Any]


def without_training(recipe: Recipe) -> Recipe:
    """One that validates as this does, and needs none of the files that only its training reads."""
    changes = {
        "validation": {"only": True},
        "diffusion": {"offline": False},
        "system": {name: SystemSettings.model_fields[name].default for name in ("trainer", "trainer_kernels")},
        "sampling": {"n": max(2, recipe.sampling.n)},
        # Which towers a model is loaded with, and so what its checkpoints hold, goes by the training rows' media too.
        "data": {} if _may_read_media(recipe) else {"train_files": [], "weights": []},
    }
    sections = {name: Recipe.model_fields[name].default for name in ONLY_FOR_TRAINING}
    sections |= {name: getattr(recipe, name).model_copy(update=its) for name, its in changes.items()}
    sections["train"] = sections["train"].model_copy(update={"prompts_per_step": 1})
    return recipe.model_copy(update=sections)


def _may_read_media(recipe: Recipe) -> bool:
    return not recipe.is_diffusion and models.is_multimodal(models.load_config(models.Source.of_policy(recipe)))


@contextmanager
def sampling(preparation: Preparation, draws: Sequence[Draw], checkpoint: Checkpoint | None) -> Iterator[Sampling]:
    """Here or on workers, with room for these draws. Without a checkpoint, the weights are those of a run's start."""
    has_workers, longest = preparation.recipe.cluster.has_workers, max(draws, key=lambda d: len(d.row.prompt_ids))
    recipe = preparation.recipe.model_copy(update={"cluster": _without_trainers(preparation.recipe.cluster)})
    sizes = replace(preparation.sizes, most_samples_at_once=sum(draw.n for draw in draws), longest_row=longest.row)
    preparation = replace(preparation, recipe=recipe, sizes=sizes)
    scorer = text_roles.scorer_of(preparation) if isinstance(preparation, TextPreparation) else preparation.scorer
    if not has_workers:
        yield Sampling(_build_here(preparation, checkpoint), scorer)
        return
    from covey.cluster.models import settle_on
    from covey.cluster.sampling import samplers_on
    from covey.cluster.workers import Workers

    with Workers.start(recipe.cluster, recipe.system.device) as workers:
        settle_on(workers, recipe)
        sampler = samplers_on(workers, partial(_build_on_worker, recipe, sizes, checkpoint))
        with judged_by(workers, preparation, scorer) as judged:
            yield Sampling(sampler, judged)


def _without_trainers(cluster: ClusterSettings) -> ClusterSettings:
    """The sampler's devices become the main pool, and a judge keeps its own."""
    pools = {role: size for role, size in cluster.pools.items() if role == "judge"}
    nodes = None if "sampler" in cluster.pools else cluster.nodes
    placed = {"devices": cluster.devices_of("sampler"), "nodes": nodes, "pools": pools}
    return cluster.model_copy(update=placed | {"sequence_parallel": 1, "shards": None})


def _build_here(preparation: Preparation, checkpoint: Checkpoint | None) -> Sampler[Any]:
    """Models that score are loaded last, into the memory that is left."""
    here = Place(devices.choose(preparation.recipe.system.device))
    trials.settle(preparation.recipe, here.device)
    if isinstance(preparation, TextPreparation):
        sampler = text_sampling.build_models(preparation, here, checkpoint).sampler
        assert sampler
        assert preparation.scoring
        preparation.scoring.load(here)
        return sampler
    from covey.assemble.diffusion.judging import start_judge
    from covey.assemble.diffusion.sampling import build_sampler

    drawing = build_sampler(preparation, here, checkpoint)
    if preparation.judge:
        start_judge(preparation, preparation.judge, drawing.encoder_bytes, here.device)
    return drawing


def _build_on_worker(recipe: Recipe, sizes: Sizes, checkpoint: Checkpoint | None, place: Place) -> Models[Any]:
    if not recipe.is_diffusion:
        return text_sampling.build_models(TextSpec.read(recipe, sizes), place, checkpoint)
    from covey.assemble.diffusion.sampling import build_on_worker
    from covey.assemble.diffusion.spec import Spec

    return build_on_worker(Spec.read(recipe, sizes), place, checkpoint)
