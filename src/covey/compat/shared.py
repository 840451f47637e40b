"""The readers of keys that several of verl's and VeRL-Omni's programs have."""

import re
from typing import Any, get_args

from covey.compat.keys import under
from covey.compat.ppo_keys import ACTOR, CORRECTION, MODEL, ROLLOUT
from covey.compat.reading import Reading
from covey.errors import UserError
from covey.recipe.run import Tracker
from covey.seeds import derive_key

_DTYPES = {"fp32": "float32", "float32": "float32", "bf16": "bfloat16", "bfloat16": "bfloat16"}


def prompts(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    if values["data.filter_overlong_prompts"]:
        settings["data.overlong"] = "drop"
    settings["data.shuffle_val"] = bool(settings["data.shuffle"] and settings["data.max_val_rows"])
    limits = values["data.max_prompt_length"], values[f"{ROLLOUT}.prompt_length"]
    settings["data.max_prompt_length"] = min(limits) if all(isinstance(n, int) for n in limits) else limits[1]


def seed(reading: Reading, adds_nothing: int | None) -> None:
    """verl has a seed for the data's order and one for sampling. covey has one, which must follow both."""
    data_seed, sampling_seed = reading.values["data.seed"], reading.values[f"{ROLLOUT}.seed"]
    if data_seed is None or sampling_seed in (None, adds_nothing):
        reading.settings["seed"] = sampling_seed if data_seed is None else data_seed
    else:
        reading.settings["seed"] = derive_key(data_seed, sampling_seed) % 2**31


def lora(reading: Reading, model: str = MODEL) -> None:
    values, settings = reading.values, reading.settings
    shape = under(model, "lora_alpha target_modules exclude_modules target_parameters lora_init_weights")
    if settings["lora.adapter"]:
        if values.given(f"{model}.lora_rank", *shape):
            reading.notices.append("The adapter in lora_adapter_path brings its own rank, alpha and targets.")
    elif (values[f"{model}.lora_rank"] or 0) > 0:
        settings |= {f"lora.{name}": values[f"{model}.lora_{name}"] for name in ("rank", "alpha")}
        targets = values[f"{model}.target_modules"]
        is_listed = isinstance(targets, str) and re.fullmatch(r"\w+(, ?\w+)+", targets)  # as VeRL-Omni writes a list
        settings["lora.targets"] = _listed(targets) if is_listed else targets
        settings["lora.exclude"] = values[f"{model}.exclude_modules"]
        for key in values.given(f"{model}.target_parameters"):
            settings["lora.target_parameters"] = as_list(values[key])
    else:
        reading.no_effect(shape, f"{model}.lora_rank above 0")


def lora_init(reading: Reading) -> None:
    """VeRL-Omni's key, which verl lacks."""
    if reading.settings.get("lora.rank"):
        reading.settings["lora.init"] = reading.choice(f"{MODEL}.lora_init_weights", ["gaussian", "uniform"])


def is_float32(reading: Reading, key: str) -> bool:
    return _DTYPES[reading.choice(key, list(_DTYPES))] == "float32"


def function_reference(path: str, name: str | None) -> str:
    if path.startswith("pkg://"):
        path = path.removeprefix("pkg://").replace("/", ".")
    elif "/" not in (path := path.removeprefix("file://")) and not path.endswith(".py"):
        path = f"./{path}"
    return f"{path}:{name or 'compute_score'}"


def bypasses(reading: Reading) -> bool:
    """Where that is only the entry point's default, a lag is corrected by importance weights instead."""
    values, key = reading.values, f"{CORRECTION}.bypass_mode"
    is_chosen = values.given(key, f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_rs")
    return bool(values[key] and (is_chosen or not reading.setting("train.max_lag")))


def importance_weights(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    kind = values[f"{CORRECTION}.rollout_is"]
    is_own = any(reading.own.get(f"correction.{name}") for name in ("weights", "bypass"))
    if reading.setting("train.max_lag") and not (kind or is_own):
        kind = "token"
        reading.notices.append(f"Token importance weights correct for the lag. {CORRECTION} sets another way.")
    if kind:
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


def rejection(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    if not (tests := _listed(values[f"{CORRECTION}.rollout_rs"])):
        reading.no_effect([f"{CORRECTION}.rollout_rs_threshold"], f"{CORRECTION}.rollout_rs")
        return
    bounds = [_bounds(text, "rollout_rs_threshold") for text in _listed(values[f"{CORRECTION}.rollout_rs_threshold"])]
    if len(bounds) not in (1, len(tests)):
        raise UserError(f"{CORRECTION}.rollout_rs_threshold needs one value, or one for each test in rollout_rs.")
    pairs = zip(tests, bounds * (len(tests) // len(bounds)), strict=True)
    settings["correction.reject"] = {test: bound[0] if len(bound) == 1 else bound for test, bound in pairs}


def _listed(value: Any) -> list[str]:
    return [part.strip() for item in as_list(value) for part in str(item).split(",") if part.strip()]


def _bounds(value: Any, name: str) -> list[float]:
    try:
        bounds = [float(part) for part in str(value).split("_")]
    except ValueError:
        bounds = []
    if len(bounds) not in (1, 2):
        raise UserError(f"{CORRECTION}.{name} is {value!r}, but should be like 2.0, or like 0.5_2.0 for two bounds.")
    return bounds


def optimizer(reading: Reading, section: str = "optimizer", prefix: str = f"{ACTOR}.optim") -> None:
    key = f"{prefix}.override_optimizer_config"
    for name, value in (reading.values[key] or {}).items():
        if name in ("eps", "betas", "weight_decay", "lr"):
            reading.settings[f"{section}.{name}"] = value
        elif name in ("fused", "foreach", "capturable"):
            reading.notices.append(f"Ignored {key}.{name}: covey's AdamW is always fused.")
        elif value:
            raise UserError(f"This command needs an option that covey's AdamW does not have ({key}.{name}).")


def length(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    if (steps := values["trainer.total_training_steps"]) is None:
        settings["train.epochs"] = values["trainer.total_epochs"]
    else:
        settings |= {"train.steps": steps, "train.max_epochs": values["trainer.total_epochs"]}
    settings["validation.after_training"] = settings["validation.every"] is not None


def run(reading: Reading, checkpoint: str = f"{ACTOR}.checkpoint") -> None:
    values, settings = reading.values, reading.settings
    settings |= {"run.reuse_dir": True, "run.save_model": False, "run.dump_samples": False}

    mode = reading.choice("trainer.resume_mode", ["auto", "disable", "resume_path"])
    settings["checkpoint.resume"] = {"auto": "auto", "disable": "never"}.get(mode) or values["trainer.resume_from_path"]
    if mode != "resume_path":
        reading.no_effect(["trainer.resume_from_path"], "trainer.resume_mode=resume_path")
    elif not settings["checkpoint.resume"]:
        raise UserError("trainer.resume_mode is resume_path, so trainer.resume_from_path must name a checkpoint.")
    saved, whole = as_list(values[f"{checkpoint}.save_contents"]), ("model", "optimizer", "extra")
    settings["checkpoint.export"] = "hf_model" in saved
    if not all(part in saved for part in whole):
        reading.notices.append("Checkpoints hold the optimiser too, whatever save_contents says, so that they resume.")
    for key in values.given("*.load_contents"):
        if values[key] != saved and not all(part in as_list(values[key]) for part in whole):
            raise UserError(
                f"This command needs to resume only a part of a checkpoint ({key}). To start from its weights alone, "
                f"run `covey export` on it, and set {reading.keys['model.path']} to the result."
            )

    loggers = [name for name in _listed(values["trainer.logger"]) if name != "console"]
    settings["run.trackers"] = [name for name in dict.fromkeys(loggers) if name in get_args(Tracker)]
    if others := [name for name in loggers if name not in get_args(Tracker)]:
        known = ", ".join(get_args(Tracker))
        reading.notices.append(f"Nothing is logged to {', '.join(others)}. covey has console, {known}.")

    device = reading.choice("trainer.device", ["cuda", "cpu", "npu"]) if values.given("trainer.device") else "auto"
    settings["system.device"] = "auto" if device == "npu" else device
    if device == "npu":
        reading.notices.append(
            "trainer.device=npu takes an NPU if there is one, and else a GPU or the CPU. "
            "To insist, set +covey.system.device=npu."
        )


def engine(reading: Reading) -> None:
    name = reading.values[f"{ROLLOUT}.name"]
    if name in (None, "covey", "???") or reading.setting("system.engine") == "vllm":
        return
    is_offered = name == "vllm" and not reading.setting("diffusion.method")
    offer = " For vLLM, on one device, add +covey.system.engine=vllm." if is_offered else ""
    reading.notices.append(f"covey's own engine does the sampling, in place of {name}.{offer}")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
