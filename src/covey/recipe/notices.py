"""Settings that are valid, but do nothing or not what their user is likely to want."""

from collections.abc import Collection, Iterator

from covey.recipe.algorithm import ADVANTAGES
from covey.recipe.settings import Recipe
from covey.recipe.unused import Unused, unused_for_any, unused_for_diffusion, unused_for_text


def text_notices(
    recipe: Recipe, has_own_reward: bool, formula_arguments: Collection[str], has_media: bool = True
) -> Iterator[str]:
    """`formula_arguments` are those that the advantage estimator or the loss takes."""
    if not recipe.is_supervised:
        yield from _doubtful_for_text(recipe, formula_arguments)
    yield from _notices(recipe, unused_for_text(recipe, has_own_reward, formula_arguments, has_media))


def diffusion_notices(recipe: Recipe) -> Iterator[str]:
    return _notices(recipe, unused_for_diffusion(recipe))


def _notices(recipe: Recipe, unused: Unused) -> Iterator[str]:
    validation, train = recipe.validation, recipe.train
    if not (recipe.saves or validation.only):
        yield "This run will not save the model or any checkpoint. To keep its work, set checkpoint.every."
    if train.prompts_per_update and train.prompts_per_update > train.prompts_per_step:
        yield f"train.prompts_per_update is more than a step has, so each update takes all {train.prompts_per_step}."
    if not (recipe.data.val_files or recipe.data.task) and (validation.every or validation.show):
        yield "The validation settings have no effect, because data.val_files is not set."
    if recipe.critic.warmup_steps and not recipe.has_critic:
        yield f"There is no critic to warm up, so the first {recipe.critic.warmup_steps} steps train nothing."
    yield from _doubtful_for_workers(recipe)
    told: set[str] = set()
    for candidates, reason in (*unused, *unused_for_any(recipe)):
        if keys := [key for key in candidates if key not in told]:
            told.update(keys)
            yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect, because {reason}."


def _doubtful_for_text(recipe: Recipe, arguments: Collection[str]) -> Iterator[str]:
    validation, algorithm, correction = recipe.validation, recipe.algorithm, recipe.correction
    has_group_baseline = algorithm.advantage in ADVANTAGES and "groups" in arguments
    if has_group_baseline and recipe.sampling.n == 1 and recipe.learns_from_rewards:
        yield (
            f"With sampling.n=1, {algorithm.advantage.upper()} has no group baseline: each advantage is just the "
            "reward. Set it to 4 or more."
        )
    elif recipe.sampling.top_k == 1 and not recipe.distillation.teachers:
        yield "With sampling.top_k=1, a group's responses are all the same, so there is nothing to learn from."
    if validation.temperature == 0 and (validation.n > 1 or validation.top_k or validation.top_p < 1):
        yield "validation.n, top_k and top_p have no effect on the answers, because validation.temperature is 0."
    has_ratio = recipe.uses_policy_loss and ("old_logprob" in arguments or "sampler_logprob" in arguments)
    if correction.bypass and correction.weights and has_ratio:
        yield "With correction.bypass, the ratio corrects for the sampler already, and correction.weights does again."
    elif correction.bypass and recipe.train.max_lag and not (correction.weights or has_ratio):
        yield (
            f"correction.bypass leaves the lag to the loss's ratio, but {algorithm.loss} takes no old_logprob, so "
            "nothing corrects for it. Set correction.weights=token."
        )


def _doubtful_for_workers(recipe: Recipe) -> Iterator[str]:
    cluster = recipe.cluster
    if not cluster.has_workers or recipe.validation.only:
        return
    if cluster.restarts and not (recipe.checkpoint.every or recipe.checkpoint.best):
        yield "With no checkpoint to go on from, each of cluster.restarts begins the run again. Set checkpoint.every."
    if "sampler" in cluster.pools and not recipe.train.max_lag:
        yield "The sampler's devices and the trainer's will take turns. For them to work at once, set train.max_lag=1."
    if recipe.run.profile_step:
        yield "run.profile_step traces only the controller: the phases, and none of the workers' operations."
