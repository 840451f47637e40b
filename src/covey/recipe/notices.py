"""Settings that are valid, but do nothing or not what their user is likely to want."""

from collections.abc import Iterator

from covey.recipe.settings import Recipe


def notices(recipe: Recipe, has_own_reward: bool) -> Iterator[str]:
    validation, train = recipe.validation, recipe.train
    if recipe.sampling.n == 1:
        yield "With sampling.n=1, GRPO has no group baseline: each advantage is just the reward. Set it to 4 or more."
    elif recipe.sampling.top_k == 1:
        yield "With sampling.top_k=1, a group's responses are all the same, so there is nothing to learn from."
    if not recipe.run.save_model:
        yield "This run will not save the model, because run.save_model is off."
    if train.prompts_per_update and train.prompts_per_update > train.prompts_per_step:
        yield f"train.prompts_per_update is more than a step has, so each update takes all {train.prompts_per_step}."
    if train.steps and train.epochs != 1:
        yield "train.epochs has no effect, because train.steps is set."
    if not (recipe.data.val_files or recipe.data.task) and (validation.every or validation.show):
        yield "The validation settings have no effect, because data.val_files is not set."
    if validation.temperature == 0 and (validation.n > 1 or validation.top_k or validation.top_p < 1):
        yield "validation.n, top_k and top_p have no effect on the answers, because validation.temperature is 0."
    if has_own_reward and recipe.reward.gsm8k_rule != "strict":
        yield "reward.gsm8k_rule has no effect, because your reward function replaces the built-in rules."
    if not has_own_reward and recipe.reward.options:
        yield "reward.options has no effect, because reward.function is not set."
