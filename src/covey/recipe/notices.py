"""Settings that are valid, but do nothing or not what their user is likely to want."""

from collections.abc import Collection, Iterable, Iterator

from covey.recipe.section import Section
from covey.recipe.settings import Recipe

_GROUP_BASELINES = ("grpo", "rloo", "opo", "gpg", "gdpo", "reinforce_plus_plus_baseline")
_FORMULA_SETTINGS = (
    *("normalize_by_std", "gamma", "lam", "output_weights"),
    *("clip_low", "clip_high", "dual_clip", "tau_pos", "tau_neg"),
)


def notices(recipe: Recipe, has_own_reward: bool, formula_arguments: Collection[str]) -> Iterator[str]:
    """`formula_arguments` are those that the advantage estimator or the loss takes."""
    yield from _doubtful(recipe)
    for keys, reason in _unused(recipe, has_own_reward, formula_arguments):
        if keys:
            yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect, because {reason}."


def _doubtful(recipe: Recipe) -> Iterator[str]:
    validation, train, algorithm, correction = recipe.validation, recipe.train, recipe.algorithm, recipe.correction
    if algorithm.advantage in _GROUP_BASELINES and recipe.sampling.n == 1:
        yield (
            f"With sampling.n=1, {algorithm.advantage.upper()} has no group baseline: each advantage is just the "
            "reward. Set it to 4 or more."
        )
    elif recipe.sampling.top_k == 1:
        yield "With sampling.top_k=1, a group's responses are all the same, so there is nothing to learn from."
    if not (recipe.saves or validation.only):
        yield "This run will not save the model or any checkpoint. To keep its work, set checkpoint.every."
    if train.prompts_per_update and train.prompts_per_update > train.prompts_per_step:
        yield f"train.prompts_per_update is more than a step has, so each update takes all {train.prompts_per_step}."
    if not (recipe.data.val_files or recipe.data.task) and (validation.every or validation.show):
        yield "The validation settings have no effect, because data.val_files is not set."
    if validation.temperature == 0 and (validation.n > 1 or validation.top_k or validation.top_p < 1):
        yield "validation.n, top_k and top_p have no effect on the answers, because validation.temperature is 0."
    if recipe.critic.warmup_steps and not recipe.has_critic:
        yield f"There is no critic to warm up, so the first {recipe.critic.warmup_steps} steps train nothing."
    if correction.bypass and correction.weights and algorithm.loss != "gpg":
        yield "With correction.bypass, the ratio corrects for the sampler already, and correction.weights does again."


def _unused(recipe: Recipe, has_own_reward: bool, arguments: Collection[str]) -> Iterator[tuple[list[str], str]]:
    def changed(section: str, names: Iterable[str] = (), but: Collection[str] = ()) -> list[str]:
        settings: Section = getattr(recipe, section)
        fields = type(settings).model_fields
        differing = [name for name in names or fields if getattr(settings, name) != fields[name].default]
        return [f"{section}.{name}" for name in differing if name not in but]

    algorithm, reward = recipe.algorithm, recipe.reward
    unread = changed("algorithm", _FORMULA_SETTINGS, but=arguments)
    unread += [f"algorithm.options.{name}" for name in algorithm.options if name not in arguments]
    yield unread, f"the advantage is {algorithm.advantage} and the loss is {algorithm.loss}"
    if recipe.train.steps:
        yield changed("train", ["epochs"]), "train.steps is set"
    if not recipe.train.filter_by:
        yield changed("train", ["max_filter_rounds"]), "train.filter_by is not set"
    if has_own_reward:
        yield changed("reward", ["gsm8k_rule", "math_rule"]), "your reward function replaces the built-in rules"
    else:
        yield changed("reward", ["options"]), "reward.function is not set"
    if not reward.overlong_tokens:
        yield changed("reward", ["overlong_penalty", "overlong_limit"]), "reward.overlong_tokens is 0"
    if not algorithm.kl_coef:
        yield changed("algorithm", ["kl_estimator"]), "algorithm.kl_coef is 0"
    if "seq-mean-token-sum-norm" not in (algorithm.reduction, recipe.critic.reduction):
        yield changed("algorithm", ["reduction_length"]), f"algorithm.reduction is {algorithm.reduction}"
    if not recipe.kl_penalty.coef:
        yield changed("kl_penalty"), "kl_penalty.coef is 0"
    elif not recipe.kl_penalty.target:
        yield changed("kl_penalty", ["horizon"]), "kl_penalty.target is not set"
    if algorithm.advantage == "gdpo":
        unseen = changed("kl_penalty", ["coef"]) + changed("reward", ["overlong_tokens"])
        yield unseen, "gdpo reads only the outputs in algorithm.output_weights"
    if not recipe.correction.weights:
        yield changed("correction", ["max_weight", "min_weight", "normalize"]), "correction.weights is not set"
    if not recipe.has_critic:
        yield changed("critic", but=["enabled", "warmup_steps"]) + changed("critic_optimizer"), "there is no critic"
    for section in ("optimizer", "critic_optimizer")[: 1 + recipe.has_critic]:
        if getattr(recipe, section).schedule == "constant":
            yield changed(section, ["min_lr_ratio", "cycles"]), f"{section}.schedule is constant"
        if getattr(recipe, section).warmup_steps:
            yield changed(section, ["warmup_ratio"]), f"{section}.warmup_steps is set"
    if not recipe.lora.enabled:
        yield changed("lora"), "lora.rank is 0"
    elif recipe.lora.adapter:
        yield changed("lora", ["rank", "alpha", "targets", "exclude"]), "lora.adapter brings its own"
    if not recipe.run.trackers:
        yield changed("run", ["tracked_samples"]), "run.trackers is empty"
