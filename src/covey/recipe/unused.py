"""Settings that were changed from their defaults, but that this run does not read."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial

from covey.recipe.section import Section
from covey.recipe.settings import Recipe

# Under `algorithm`. Beyond the first of these, a setting is read only by an estimator or a loss that names it.
_FOR_ANY_FORMULA = ("reduction", "reduction_length", "kl_coef", "kl_estimator", "entropy_coef", "options")
_FOR_ADVANTAGES = ("advantage", "normalize_by_std", "gamma", "lam", "output_weights")

# By section. No names stand for all of them.
_ONLY_FOR_DIFFUSION = {
    **dict.fromkeys(("diffusion", "denoising", "val_denoising", "nft"), ()),
    "system": ("micro_batch_images", "sampler_images", "attention"),
}
_ONLY_FOR_TEXT = {
    **dict.fromkeys(("kl_penalty", "critic_optimizer", "media", "episode", "sandbox", "reward_model"), ()),
    **dict.fromkeys(("supervised", "dpo", "distillation"), ()),
    "model": ("tokenizer", "config_options"),
    "sampling": ("max_response_length", "max_length", "ignore_eos", "temperature", "top_k", "top_p"),
    "validation": ("temperature", "top_k", "top_p"),
    "reward": (
        *("gsm8k_rule", "math_rule", "overlong_tokens", "overlong_penalty", "overlong_limit"),
        *("add_turn_info", "keep_special_tokens"),
    ),
    "system": ("path", "graphs", "micro_batch_tokens", "cache_tokens", "max_sequences", "offload_reference"),
    "run": ("max_sampler_kl",),
}
_ONLY_FOR_SAMPLING = {
    **dict.fromkeys(("sampling", "episode", "sandbox", "reward", "reward_model", "judge"), ()),
    **dict.fromkeys(("algorithm", "kl_penalty", "correction"), ()),
    "validation": ("show", "n", "temperature", "top_k", "top_p"),
    "system": ("engine", "engine_options", "graphs", "cache_tokens", "max_sequences"),
    "cluster": ("tensor_parallel",),
    "run": ("tracked_samples", "validation_dir", "max_sampler_kl"),
}
_WINDOW_SETTINGS = ("window_range", "window_start", "window_seed", "window_every")

Unused = Iterator[tuple[list[str], str]]  # settings, and why they have no effect


def unused_for_any(recipe: Recipe) -> Unused:
    changed = partial(_changed, recipe)
    if recipe.train.steps:
        yield changed("train", ["epochs"]), "train.steps is set"
    if not recipe.cluster.has_workers:
        yield changed("cluster", ["start_seconds", "stall_seconds", "restarts"]), "a run on one device has no workers"
    if recipe.system.engine == "covey":
        yield changed("system", ["engine_options"]), "system.engine is covey"
    else:
        yield changed("system", ["cache_tokens"]), "vLLM sizes its cache by system.engine_options"
    if recipe.system.trainer == "covey":
        yield changed("system", ["trainer_kernels"]), "system.trainer is covey"
    elif recipe.is_diffusion:
        yield changed("system", ["trainer_kernels"]), "VeOmni only shards a diffusion model"
    if recipe.train.step_function:
        yield changed("train", ["filter_by", "max_filter_rounds"]), "your own step chooses its groups"
    elif not recipe.train.filter_by:
        yield changed("train", ["max_filter_rounds"]), "train.filter_by is not set"
    if not recipe.correction.weights:
        yield changed("correction", ["max_weight", "min_weight", "normalize"]), "correction.weights is not set"
    for section in ("optimizer", "critic_optimizer")[: 1 + recipe.has_critic]:
        if getattr(recipe, section).schedule == "constant":
            yield changed(section, ["min_lr_ratio", "cycles"]), f"{section}.schedule is constant"
        if getattr(recipe, section).warmup_steps:
            yield changed(section, ["warmup_ratio"]), f"{section}.warmup_steps is set"
    if not recipe.lora.enabled:
        yield changed("lora"), "lora.rank is 0"
    elif recipe.lora.adapter:
        yield (
            changed("lora", ["rank", "alpha", "targets", "exclude", "target_parameters", "init"]),
            "lora.adapter brings its own",
        )
    if not recipe.run.trackers:
        yield changed("run", ["tracked_samples"]), "run.trackers is empty"
    if recipe.judge.url:
        yield changed("judge", ["max_length", "cache_tokens"]), "judge.url is set"


def unused_for_text(recipe: Recipe, has_own_reward: bool, arguments: Collection[str], has_media: bool) -> Unused:
    changed = partial(_changed, recipe)
    yield [key for entry in _ONLY_FOR_DIFFUSION.items() for key in changed(*entry)], "diffusion.method is not set"
    if recipe.is_supervised:
        yield from _unused_for_supervised(recipe)
    else:
        yield changed("supervised") + changed("dpo"), "supervised.method is not set"
        yield from _unused_for_rl(recipe, has_own_reward, arguments)
    yield from _unused_for_teachers(recipe)
    if not has_media:
        yield changed("media"), "no row has an image, a video or a sound"
    if not (recipe.has_reference or recipe.distillation.teachers):
        yield changed("system", ["offload_reference"]), "there is no reference policy"
    elif recipe.lora.enabled and not recipe.distillation.teachers:
        yield changed("system", ["offload_reference"]), "an adapter's reference policy shares the policy's weights"
    if not recipe.has_critic:
        yield changed("critic", but=["enabled", "warmup_steps"]) + changed("critic_optimizer"), "there is no critic"


def _unused_for_supervised(recipe: Recipe) -> Unused:
    changed, method = partial(_changed, recipe), recipe.supervised.method
    sampled = [key for entry in _ONLY_FOR_SAMPLING.items() for key in changed(*entry)]
    yield sampled, f"supervised.method={method} samples and scores nothing"
    yield changed("data", ["extra_keys"]), "there is no reward to read them"
    yield changed("data", ["max_prompt_length"]), "supervised.max_length is the limit"
    if method == "sft":
        yield changed("dpo"), "supervised.method is sft"
    else:
        yield changed("supervised", ["messages_key"]), "dpo reads data.prompt_key"
        yield changed("data", ["answer_key"]), "dpo reads the columns chosen and rejected"
        if recipe.dpo.loss == "ipo":
            yield changed("dpo", ["label_smoothing"]), "dpo.loss is ipo"


def _unused_for_teachers(recipe: Recipe) -> Unused:
    changed, settings = partial(_changed, recipe), recipe.distillation
    if not settings.teachers:
        yield changed("distillation"), "distillation.teachers is empty"
    elif not settings.use_rewards:
        unread = changed("distillation", ["coef"]) + changed("algorithm", _FOR_ADVANTAGES)
        yield unread, "distillation.use_rewards is off"
        if not settings.as_advantage:
            yield changed("algorithm", but=_FOR_ANY_FORMULA + _FOR_ADVANTAGES), "the teachers' KL is the whole loss"


def _unused_for_rl(recipe: Recipe, has_own_reward: bool, arguments: Collection[str]) -> Unused:
    changed, algorithm, reward = partial(_changed, recipe), recipe.algorithm, recipe.reward
    unread = changed("algorithm", but=["advantage", "loss", *_FOR_ANY_FORMULA, *arguments])
    unread += [f"algorithm.options.{name}" for name in algorithm.options if name not in arguments]
    yield unread, f"the advantage is {algorithm.advantage} and the loss is {algorithm.loss}"
    if has_own_reward:
        yield changed("reward", ["gsm8k_rule", "math_rule"]), "your reward function replaces the built-in rules"
    elif recipe.reward_model.path:
        unread = ["gsm8k_rule", "math_rule", "options", "add_turn_info", "timeout", "retries", "workers", "concurrency"]
        yield changed("reward", unread), "reward_model.path scores, and no function does"
    else:
        yield changed("reward", ["options"]), "reward.function is not set"
    if not has_own_reward:
        yield changed("judge"), "only a reward.function of your own can ask the judge"
    if not recipe.reward_model.path:
        yield changed("reward_model"), "reward_model.path is not set"
    if not recipe.sandbox.url:
        yield changed("sandbox"), "sandbox.url is not set"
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


def unused_for_diffusion(recipe: Recipe) -> Unused:
    changed, settings, denoising = partial(_changed, recipe), recipe.diffusion, recipe.denoising
    for_text = [key for entry in _ONLY_FOR_TEXT.items() for key in changed(*entry)]
    for_text += changed("algorithm", but=["normalize_by_std", "kl_coef"])
    for_text += changed("critic", but=["enabled", "warmup_steps"])
    for_judge = ("system.path", "system.graphs") if recipe.serves_judge else ()
    yield [key for key in for_text if key not in for_judge], "this is a diffusion run"

    read = {
        "flow_grpo": ["clip", "advantage_clip", "global_std", "log_kl"],
        "grpo_guard": ["clip", "advantage_clip", "global_std", "log_kl"],
        "flow_dppo": ["dppo_threshold", "dppo_scale_kl", "global_std", "log_kl"],
        "nft": ["advantage_clip", "global_std", "log_kl"],
        "dpo": ["dpo_beta", "offline"],
    }[str(settings.method)]
    unread = changed("diffusion", but=["method", *read]) + (changed("nft") if settings.method != "nft" else [])
    if settings.method == "dpo":
        unread += changed("algorithm", ["normalize_by_std", "kl_coef"]) + changed("system", ["micro_batch_images"])
    if not settings.trains_on_steps:
        unread += changed("correction", ["weights", "reject", "bypass"])
        noisy = changed("denoising", ["sde", "window", *_WINDOW_SETTINGS]) * (not recipe.val_denoising.noise_level)
        unread += changed("denoising", ["noise_level"]) + noisy
    yield unread, f"the method is {settings.method}"

    if recipe.reward.parts:
        yield changed("reward", ["options"]), "each of reward.parts has its own"
    if settings.offline:
        sampled = changed("data", ["val_files"]) + changed("sampling", ["n"]) + changed("reward", ["function", "parts"])
        sampled += changed("train", ["max_lag"])
        yield sampled + changed("judge") + changed("val_denoising"), "diffusion.offline samples and scores nothing"
    if settings.trains_on_steps and recipe.correction.bypass:
        yield changed("correction", ["weights"]), "with correction.bypass, the ratio corrects for the sampler already"
    if settings.trains_on_steps and not denoising.window:
        yield changed("denoising", _WINDOW_SETTINGS), "denoising.window is not set"
    elif settings.trains_on_steps:
        own = {"image": [], "step": ["window_seed"], "progressive": ["window_every"]}[denoising.window_start]
        yield changed("denoising", _WINDOW_SETTINGS[2:], but=own), f"denoising.window_start is {denoising.window_start}"


def _changed(recipe: Recipe, section: str, names: Iterable[str] = (), but: Collection[str] = ()) -> list[str]:
    settings: Section = getattr(recipe, section)
    fields = type(settings).model_fields
    differing = [name for name in names or fields if getattr(settings, name) != fields[name].default]
    return [f"{section}.{name}" for name in differing if name not in but]
