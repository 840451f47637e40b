"""What a recipe's sections must agree on. Each check raises a ValueError that gives the fix."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.recipe.settings import Recipe


def check_agreement(recipe: "Recipe") -> None:
    for check in (_check_stages, _check_rl, _check_diffusion, _check_engine, _check_cluster):
        check(recipe)


def _check_stages(recipe: "Recipe") -> None:
    method, teachers = recipe.supervised.method, recipe.distillation.teachers
    if recipe.is_diffusion and (method or teachers):
        raise ValueError("supervised.method and distillation.teachers are for language models, not diffusion.method")
    if method and teachers:
        raise ValueError("teachers score what the policy samples, and supervised.method samples nothing; unset one")
    if method and recipe.data.task:
        raise ValueError("data.task has no responses for supervised.method to learn from; set data.train_files")
    if recipe.learns_from_rewards:
        return
    why = f"supervised.method={method}" if method else "distillation.use_rewards=false"
    of_rewards = {
        "a critic": recipe.has_critic,
        "critic.warmup_steps": recipe.critic.warmup_steps,
        "kl_penalty.coef": recipe.kl_penalty.coef,
        "train.filter_by": recipe.train.filter_by,
    }
    if given := [name for name, value in of_rewards.items() if value]:
        raise ValueError(f"a run with {why} learns from no rewards, so it cannot have {' or '.join(given)}")


def _check_rl(recipe: "Recipe") -> None:
    validates = recipe.data.val_files or recipe.data.task
    if recipe.algorithm.advantage == "gae" and not recipe.has_critic:
        raise ValueError("algorithm.advantage=gae needs a critic, but critic.enabled is off")
    if recipe.algorithm.advantage == "grpo_passk" and recipe.sampling.n < 2:
        raise ValueError("algorithm.advantage=grpo_passk compares responses, so sampling.n must be 2 or more")
    if recipe.reward.overlong_tokens > (limit := recipe.reward.overlong_limit or recipe.sampling.max_response_length):
        raise ValueError(f"reward.overlong_tokens is more than the length limit, {limit}; lower it")
    if (recipe.validation.only or recipe.checkpoint.best) and not validates:
        raise ValueError("validation.only and checkpoint.best need validation rows; set data.val_files")
    if recipe.kl_penalty.target and not recipe.kl_penalty.coef:
        raise ValueError("kl_penalty.target cannot steer a coefficient of 0; set kl_penalty.coef")


def _check_diffusion(recipe: "Recipe") -> None:
    diffusion, denoising = recipe.diffusion, recipe.denoising
    if recipe.reward.parts and (recipe.reward.function or not recipe.is_diffusion):
        raise ValueError("reward.parts is for diffusion runs, in place of reward.function; set only one of them")
    if recipe.reward.parts and not any(part.weight for part in recipe.reward.parts.values()):
        raise ValueError("every one of reward.parts has a weight of 0, so there is nothing to learn from")
    if diffusion.offline and diffusion.method != "dpo":
        raise ValueError("diffusion.offline needs diffusion.method=dpo")
    if not recipe.is_diffusion:
        return
    if recipe.has_critic or recipe.kl_penalty.coef or recipe.data.task:
        raise ValueError("a diffusion run can have no critic, kl_penalty.coef or data.task")
    if diffusion.offline and (recipe.validation.only or recipe.checkpoint.best):
        raise ValueError("diffusion.offline has no validation, which validation.only and checkpoint.best need")
    if recipe.sampling.n < 2 and not (diffusion.offline or recipe.validation.only):
        raise ValueError(f"{diffusion.method} compares a prompt's images, so sampling.n must be 2 or more")
    if not diffusion.trains_on_steps:
        return
    if not denoising.noise_level:
        raise ValueError(f"{diffusion.method} learns from noisy steps, so denoising.noise_level must be above 0")
    # The last step of `cps` has no noise, and without a window the last step is never trained.
    least = denoising.window_range[1] + (denoising.sde == "cps") if denoising.window else 2
    if denoising.steps < least:
        fix = "; raise it, or lower denoising.window_range" if denoising.window else ""
        raise ValueError(f"denoising.steps is {denoising.steps}, but the noisy steps need {least}{fix}")


def _check_engine(recipe: "Recipe") -> None:
    cluster = recipe.cluster
    if recipe.system.engine == "covey" or recipe.is_supervised:
        cluster.check_divides("tensor_parallel", "sampler")  # vLLM takes its further devices itself
    elif recipe.is_diffusion:
        raise ValueError("system.engine=vllm samples only text, not for diffusion.method; set system.engine=covey")
    elif recipe.system.trainer == "veomni":
        raise ValueError("system.engine=vllm runs only beside covey's trainer; set it, or system.trainer, to covey")
    elif cluster.has_workers or cluster.shards:
        raise ValueError(
            "system.engine=vllm runs beside a trainer on one device, so it cannot have cluster.devices above 1, "
            "cluster.pools or cluster.shards; remove them, or set system.engine=covey"
        )


def _check_cluster(recipe: "Recipe") -> None:
    cluster, diffusion = recipe.cluster, recipe.diffusion
    lacks = {
        "sampler": (diffusion.offline and "diffusion.offline samples nothing")
        or (recipe.is_supervised and "supervised.method samples nothing"),
        "critic": not recipe.has_critic and "this run has no critic",
        "reference": not (recipe.has_reference or recipe.distillation.teachers) and "this run has no reference policy",
        "judge": not recipe.serves_judge and "this run serves no judge.model or reward_model.path",
    }
    for role in cluster.pools:
        if lacks[role]:
            raise ValueError(f"cluster.pools.{role} would stand idle, because {lacks[role]}; remove it")
    if "reference" in cluster.pools and not diffusion.trains_on_steps:
        raise ValueError(f"{diffusion.method} runs its reference in the update; remove cluster.pools.reference")
    if recipe.is_diffusion and (cluster.tensor_parallel > 1 or cluster.sequence_parallel > 1):
        raise ValueError("cluster.tensor_parallel and sequence_parallel split only language models; set them to 1")
    if recipe.train.max_lag and recipe.serves_judge and "judge" not in cluster.pools and not recipe.validation.only:
        raise ValueError(
            "with train.max_lag, samples are scored during the updates, so judge.model and reward_model.path cannot "
            "share the trainer's devices; give them their own with cluster.pools.judge, or serve a judge elsewhere "
            "and set judge.url"
        )
