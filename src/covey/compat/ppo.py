"""A `verl.trainer.main_ppo` command -> a recipe.

Most keys go straight to one setting, by the table. Each function here works out the settings that depend on several.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from covey.compat import grammar
from covey.compat.keys import Values
from covey.compat.ppo_keys import (
    ACTOR,
    ADDABLE,
    CORRECTION,
    ENGINES,
    ENVIRONMENT,
    MAPPED,
    MODEL,
    OPTIMIZERS,
    OTHER_DEFAULTS,
    OVERLONG,
    ROLLOUT,
    TABLES,
    kl_name,
)
from covey.compat.translation import Translation, in_verls_words
from covey.errors import UserError
from covey.recipe import load_recipe
from covey.recipe.loading import every_setting
from covey.recipe.settings import Tracker
from covey.seeds import derive_key

Settings = dict[str, Any]  # by dotted name

KEYS = {name: f"+covey.{name}" for name, _ in every_setting()} | {m.setting: key for key, m in MAPPED.items()}
_UNSPECIFIED = {
    "algorithm.adv_estimator": ("optimal_token_baseline", "tir_optimal_token_baseline"),
    f"{ACTOR}.policy_loss.loss_mode": ("clip_cov", "kl_cov", "dppo_tv", "dppo_kl", "dro"),
}
_DTYPES = {"fp32": "float32", "float32": "float32", "bf16": "bfloat16", "bfloat16": "bfloat16"}
_PROGRAM = grammar.Program(
    "ppo_trainer",
    {key: mapped.default for key, mapped in MAPPED.items()} | OTHER_DEFAULTS,
    is_set=lambda key: key in MAPPED and not key.startswith(ADDABLE),
    is_stock=lambda key, value: key in OTHER_DEFAULTS and value == OTHER_DEFAULTS[key],
    check_features=TABLES.check_features,
)


@dataclass
class _Reading:
    values: Values
    settings: Settings
    notices: list[str] = field(default_factory=list)

    def no_effect(self, patterns: Sequence[str], switch: str) -> None:
        if keys := self.values.given(*patterns):
            shown = ", ".join([keys[0], *(key.rpartition(".")[2] for key in keys[1:])])
            self.notices.append(f"{shown} {'has' if len(keys) == 1 else 'have'} no effect without {switch}.")

    def choice(self, key: str, choices: Sequence[str]) -> str:
        if (value := self.values[key]) not in choices:
            raise UserError(f"{key} is {value!r}, but covey takes only {', '.join(choices)}.")
        return value


def translate(arguments: Sequence[str]) -> Translation:
    command = grammar.parse(arguments, _PROGRAM)
    ignored = list(TABLES.ignored_keys(command))

    values = Values(command, TABLES)
    reading = _Reading(values, {m.setting: m.convert(values[key]) for key, m in MAPPED.items() if m.convert})
    for read in (_data, _model, _precision, _loss, _kl, _correction, _reward, _optimizers, _critic, _length, _run):
        read(reading)
    own = dict(_flattened(values["covey"] or {}))
    try:
        recipe = load_recipe({name: value for name, value in reading.settings.items() if name not in own} | own)
    except UserError as error:
        raise UserError(in_verls_words(str(error), KEYS)) from None
    environment = {name: str(value) for name, value in (values[ENVIRONMENT] or {}).items()}
    if environment:
        reading.notices.append(f"The launcher sets {', '.join(environment)} in the environment. A recipe does not.")
    return Translation(recipe, [*reading.notices, *ignored], KEYS, environment)


def _flattened(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _data(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    if values["data.filter_overlong_prompts"]:
        settings["data.overlong"] = "drop"
    settings["data.shuffle_val"] = bool(settings["data.shuffle"] and settings["data.max_val_rows"])
    settings["sampling.max_response_length"] = values[f"{ROLLOUT}.response_length"]
    limits = values["data.max_prompt_length"], values[f"{ROLLOUT}.prompt_length"]
    settings["data.max_prompt_length"] = min(limits) if all(isinstance(n, int) for n in limits) else limits[1]

    # verl has a seed for the data's order and one for sampling. covey has one, which must follow both.
    data_seed, sampling_seed = values["data.seed"], values[f"{ROLLOUT}.seed"]
    if data_seed is None or sampling_seed in (None, MAPPED[f"{ROLLOUT}.seed"].default):
        settings["seed"] = sampling_seed if data_seed is None else data_seed
    else:
        settings["seed"] = derive_key(data_seed, sampling_seed) % 2**31

    if values["algorithm.filter_groups.enable"]:
        metric = values["algorithm.filter_groups.metric"]
        settings["train.filter_by"] = "reward" if metric in (None, "seq_reward", "seq_final_reward") else metric
        if (rounds := values["algorithm.filter_groups.max_num_gen_batches"] or 0) > 0:
            # covey draws a step's worth of prompts at a time, so it may need more rounds for as many prompts.
            step_size, round_size = settings["train.prompts_per_step"], values["data.gen_batch_size"]
            is_larger = isinstance(round_size, int) and step_size and round_size > step_size
            settings["train.max_filter_rounds"] = rounds * round_size // step_size if is_larger else rounds
    else:
        reading.no_effect(["algorithm.filter_groups.m*"], "algorithm.filter_groups.enable=True")
        settings["train.prompts_per_step"] = values["data.gen_batch_size"] or settings["train.prompts_per_step"]


def _model(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    trusting = ("data", MODEL, "critic.model")
    settings["model.trust_remote_code"] = any(values[f"{prefix}.trust_remote_code"] for prefix in trusting)
    settings["model.config_options"] = _config_options(reading, MODEL)
    names = {"rank": "lora_rank", "alpha": "lora_alpha", "targets": "target_modules", "exclude": "exclude_modules"}
    keys = {f"lora.{ours}": f"{MODEL}.{theirs}" for ours, theirs in names.items()}
    if settings["lora.adapter"]:
        if values.given(*keys.values()):
            reading.notices.append("The adapter in lora_adapter_path brings its own rank, alpha and targets.")
    elif (values[f"{MODEL}.lora_rank"] or 0) > 0:
        settings |= {setting: values[key] for setting, key in keys.items()}
    else:
        reading.no_effect(list(keys.values())[1:], f"{MODEL}.lora_rank above 0")


def _config_options(reading: _Reading, prefix: str) -> Settings:
    options = reading.values[f"{prefix}.override_config"] or {}
    kept = {name: value for name, value in options.items() if name.lstrip("_") != "attn_implementation"}
    if kept != options:
        reading.notices.append(f"Ignored {prefix}.override_config.attn_implementation: covey picks its own attention.")
    return kept


def _precision(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    key = f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"
    key = key if values[key] else f"{ACTOR}.fsdp_config.dtype"
    settings["system.dtype"] = "float32" if _DTYPES[reading.choice(key, list(_DTYPES))] == "float32" else "auto"
    for section, engine in ENGINES.items():
        is_exact = _DTYPES[reading.choice(f"{engine}.model_dtype", list(_DTYPES))] == "float32"
        # With LoRA the key is about the frozen base, which is in bf16 anyway. The adapter's masters cost little.
        is_adapter = section == "optimizer" and bool(settings["lora.adapter"] or settings.get("lora.rank"))
        settings[f"{section}.master_weights"] = is_exact or is_adapter


def _loss(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    for key, names in _UNSPECIFIED.items():
        if values[key] in names:
            raise UserError(
                f"This command needs {values[key]} ({key}), which covey does not have. You can write it as a function "
                "of your own, and give that as file.py:name; see docs/algorithms.md."
            )
    mode = values[f"{ACTOR}.policy_loss.loss_mode"]
    settings["algorithm.loss"] = "ppo" if mode in ("vanilla", "bypass_mode") else mode

    both, following = values[f"{ACTOR}.clip_ratio"], []
    for side in ("low", "high"):
        given = values.given(key := f"{ACTOR}.clip_ratio_{side}")
        settings[f"algorithm.clip_{side}"] = values[key] if given else both
        following += [] if given or both == MAPPED[key].default else [side]
    if following:
        reading.notices.append(
            f"actor.clip_ratio={both} sets the {' and '.join(following)} clip. verl leaves that at 0.2 unless "
            f"clip_ratio_{following[0]} is given too."
        )

    if settings["algorithm.advantage"] != "gdpo":
        reading.no_effect(["algorithm.gdpo_*"], "algorithm.adv_estimator=gdpo")
        return
    outputs = _as_list(values["algorithm.gdpo_reward_keys"])
    weights = _as_list(values["algorithm.gdpo_reward_weights"]) or [1.0] * len(outputs)
    if len(weights) != len(outputs):
        raise UserError("algorithm.gdpo_reward_weights needs one weight for each of algorithm.gdpo_reward_keys.")
    settings["algorithm.output_weights"] = dict(zip(map(str, outputs), weights, strict=True))


def _kl(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    if values[f"{ACTOR}.use_kl_loss"]:
        settings["algorithm.kl_coef"] = values[f"{ACTOR}.kl_loss_coef"]
        settings["algorithm.kl_estimator"] = kl_name(values[f"{ACTOR}.kl_loss_type"])
    else:
        reading.no_effect([f"{ACTOR}.kl_loss_*"], f"{ACTOR}.use_kl_loss=True")
    if not values["algorithm.use_kl_in_reward"]:
        reading.no_effect(["algorithm.kl_ctrl.*", "algorithm.kl_penalty"], "algorithm.use_kl_in_reward=True")
        return
    settings["kl_penalty.coef"] = values["algorithm.kl_ctrl.kl_coef"]
    settings["kl_penalty.estimator"] = kl_name(values["algorithm.kl_penalty"])
    if reading.choice("algorithm.kl_ctrl.type", ["fixed", "adaptive"]) == "adaptive":
        settings["kl_penalty.target"] = values["algorithm.kl_ctrl.target_kl"]
        settings["kl_penalty.horizon"] = values["algorithm.kl_ctrl.horizon"]
    else:
        reading.no_effect(
            ["algorithm.kl_ctrl.target_kl", "algorithm.kl_ctrl.horizon"], "algorithm.kl_ctrl.type=adaptive"
        )


def _correction(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    bypass = bool(values[f"{CORRECTION}.bypass_mode"]) or values[f"{ACTOR}.policy_loss.loss_mode"] == "bypass_mode"
    reinforces = reading.choice(f"{CORRECTION}.loss_type", ["ppo_clip", "reinforce"]) == "reinforce"
    settings["correction.bypass"] = bypass
    if not bypass:
        reading.no_effect([f"{CORRECTION}.loss_type"], f"{CORRECTION}.bypass_mode=True")
    elif reinforces:
        settings["algorithm.loss"] = "gpg"

    if bypass and not reinforces:  # the clipped ratio is the correction
        reading.no_effect([f"{CORRECTION}.rollout_is*"], f"{CORRECTION}.loss_type=reinforce, in bypass_mode")
    elif kind := values[f"{CORRECTION}.rollout_is"]:
        settings |= {
            "correction.weights": kind,
            "correction.normalize": values[f"{CORRECTION}.rollout_is_batch_normalize"],
        }
        if (threshold := values[f"{CORRECTION}.rollout_is_threshold"]) is not None:
            *low, high = _bounds(threshold, "rollout_is_threshold")
            settings |= {"correction.min_weight": low[0] if low else None, "correction.max_weight": high}
            if high < 1:
                reading.notices.append(f"Every weight is cut to {high}. Hydra reads 0.5_2 as 0.52; write 0.5_2.0.")
    else:
        reading.no_effect([f"{CORRECTION}.rollout_is_*"], f"{CORRECTION}.rollout_is")

    if not (tests := _listed(values[f"{CORRECTION}.rollout_rs"])):
        reading.no_effect([f"{CORRECTION}.rollout_rs_threshold"], f"{CORRECTION}.rollout_rs")
        return
    bounds = [_bounds(text, "rollout_rs_threshold") for text in _listed(values[f"{CORRECTION}.rollout_rs_threshold"])]
    if len(bounds) not in (1, len(tests)):
        raise UserError(f"{CORRECTION}.rollout_rs_threshold needs one value, or one for each test in rollout_rs.")
    pairs = zip(tests, bounds * (len(tests) // len(bounds)), strict=True)
    settings["correction.reject"] = {test: bound[0] if len(bound) == 1 else bound for test, bound in pairs}


def _listed(value: Any) -> list[str]:
    return [part.strip() for item in _as_list(value) for part in str(item).split(",") if part.strip()]


def _bounds(value: Any, name: str) -> list[float]:
    try:
        bounds = [float(part) for part in str(value).split("_")]
    except ValueError:
        bounds = []
    if len(bounds) not in (1, 2):
        raise UserError(f"{CORRECTION}.{name} is {value!r}, but should be like 2.0, or like 0.5_2.0 for two bounds.")
    return bounds


def _reward(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    if path := values["reward.custom_reward_function.path"]:
        path, name = str(path), values["reward.custom_reward_function.name"] or "compute_score"
        if path.startswith("pkg://"):
            path = path.removeprefix("pkg://").replace("/", ".")
        elif "/" not in (path := path.removeprefix("file://")) and not path.endswith(".py"):
            path = f"./{path}"
        settings |= {"reward.function": f"{path}:{name}", "reward.add_turn_info": True}
    else:
        reading.no_effect(["reward.custom_reward_function.name"], "reward.custom_reward_function.path")

    manager = reading.choice("reward.reward_manager.name", ["naive", "dapo", "gdpo", "rate_limited", "remote"])
    if manager == "rate_limited":
        settings |= {"reward.workers": 1, "reward.concurrency": values["reward.max_concurrent"] or 1}
        settings["reward.timeout"] = values["reward.timeout"] or 300
    else:
        reading.no_effect(["reward.max_concurrent", "reward.timeout"], "reward.reward_manager.name=rate_limited")
    if manager == "dapo" and values[f"{OVERLONG}.enable"]:
        if not values[f"{OVERLONG}.len"]:
            raise UserError(f"{OVERLONG}.enable is on, so {OVERLONG}.len must be a number of tokens above 0.")
        settings["reward.overlong_tokens"] = values[f"{OVERLONG}.len"]
        settings["reward.overlong_penalty"] = values[f"{OVERLONG}.penalty_factor"]
        settings["reward.overlong_limit"] = values["reward.reward_kwargs.max_resp_len"]
    else:
        switch = f"reward.reward_manager.name=dapo and {OVERLONG}.enable=True"
        reading.no_effect([f"{OVERLONG}.len", f"{OVERLONG}.penalty_factor"], switch)


def _optimizers(reading: _Reading) -> None:
    for section, prefix in OPTIMIZERS.items():
        key = f"{prefix}.override_optimizer_config"
        for name, value in (reading.values[key] or {}).items():
            if name in ("eps", "betas", "weight_decay", "lr"):
                reading.settings[f"{section}.{name}"] = value
            elif name in ("fused", "foreach", "capturable"):
                reading.notices.append(f"Ignored {key}.{name}: covey's AdamW is always fused.")
            elif value:
                raise UserError(f"This command needs an option that covey's AdamW does not have ({key}.{name}).")


def _critic(reading: _Reading) -> None:
    settings = reading.settings
    enabled = settings["critic.enabled"]
    if settings["algorithm.advantage"] == "gae" if enabled is None else enabled:
        if reading.values["critic.model.lora_rank"] or reading.values["critic.model.lora_adapter_path"]:
            raise UserError("This command needs LoRA on the critic (critic.model.lora_*), which covey does not have.")
        if options := _config_options(reading, "critic.model"):
            settings["critic.config_options"] = options
        if not settings["critic.path"]:
            reading.notices.append("critic.model.path is not set, so the critic starts from the actor's model.")
        return
    keys = [key for key in MAPPED if key.startswith("critic.") and key != "critic.enable"]
    reading.no_effect(keys, "a critic (algorithm.adv_estimator=gae)")
    for name in [name for name in settings if name.startswith("critic")]:
        if name not in ("critic.enabled", "critic.warmup_steps"):
            del settings[name]


def _length(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    if (steps := values["trainer.total_training_steps"]) is None:
        settings["train.epochs"] = values["trainer.total_epochs"]
    else:
        settings |= {"train.steps": steps, "train.max_epochs": values["trainer.total_epochs"]}
    settings["validation.after_training"] = settings["validation.every"] is not None


def _run(reading: _Reading) -> None:
    values, settings = reading.values, reading.settings
    settings |= {"run.reuse_dir": True, "run.save_model": False, "run.dump_samples": False}

    mode = reading.choice("trainer.resume_mode", ["auto", "disable", "resume_path"])
    settings["checkpoint.resume"] = {"auto": "auto", "disable": "never"}.get(mode) or values["trainer.resume_from_path"]
    if mode != "resume_path":
        reading.no_effect(["trainer.resume_from_path"], "trainer.resume_mode=resume_path")
    elif not settings["checkpoint.resume"]:
        raise UserError("trainer.resume_mode is resume_path, so trainer.resume_from_path must name a checkpoint.")
    saved, whole = _as_list(values[f"{ACTOR}.checkpoint.save_contents"]), ("model", "optimizer", "extra")
    settings["checkpoint.export"] = "hf_model" in saved
    if not all(part in saved for part in whole):
        reading.notices.append("Checkpoints hold the optimiser too, whatever save_contents says, so that they resume.")
    for key in values.given("*.load_contents"):
        if values[key] != saved and not all(part in _as_list(values[key]) for part in whole):
            raise UserError(
                f"This command needs to resume only a part of a checkpoint ({key}). To start from its weights alone, "
                f"run `covey export` on it, and set {MODEL}.path to the result."
            )

    loggers = [name for name in _listed(values["trainer.logger"]) if name != "console"]
    settings["run.trackers"] = [name for name in dict.fromkeys(loggers) if name in get_args(Tracker)]
    if others := [name for name in loggers if name not in get_args(Tracker)]:
        known = ", ".join(get_args(Tracker))
        reading.notices.append(f"Nothing is logged to {', '.join(others)}. covey has console, {known}.")

    device = reading.choice("trainer.device", ["cuda", "cpu", "npu"]) if values.given("trainer.device") else "auto"
    settings["system.device"] = "auto" if device == "npu" else device
    if device == "npu":
        reading.notices.append("covey cannot use an NPU yet. It takes a GPU if there is one, and else the CPU.")
    if (count := (values["trainer.n_gpus_per_node"] or 1) * (values["trainer.nnodes"] or 1)) > 1:
        reading.notices.append(f"This runs on one device, not {count}. That changes its speed, and not what it learns.")
    if (engine := values[f"{ROLLOUT}.name"]) not in (None, "covey", "???"):
        reading.notices.append(f"covey's own engine does the sampling, in place of {engine}.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
