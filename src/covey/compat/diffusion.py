"""A `verl_omni.trainer.main_diffusion` command -> a recipe."""

from collections.abc import Sequence
from typing import Any

from covey.compat import asynchronous, grammar, image_rewards, placement, shared, veomni
from covey.compat.config_files import MissingConfigError
from covey.compat.diffusion_keys import (
    ADDABLE,
    ALGO,
    ENGINE,
    LOSS,
    MAPPED,
    PIPELINE,
    SDE_NAMES,
    TABLES,
    VAL_ALGO,
    VAL_PIPELINE,
)
from covey.compat.keys import matches, under
from covey.compat.ppo_keys import ACTOR, CORRECTION, MODEL, OTHER_DEFAULTS, ROLLOUT
from covey.compat.reading import Reading, read
from covey.compat.translation import Translation
from covey.errors import UserError

_METHODS = {
    **dict.fromkeys(["flow_grpo", "mix_grpo", "dance_grpo"], "flow_grpo"),
    "flow_dppo": "flow_dppo",
    "grpo_guard": "grpo_guard",
    "diffusion_nft": "nft",
    "dpo": "dpo",
}
_ON_STEPS = ("flow_grpo", "flow_dppo", "grpo_guard")

# The keys that only some methods read, by those methods.
_READ_BY = {
    ("flow_grpo", "grpo_guard"): [f"{LOSS}.clip_ratio"],
    ("flow_grpo", "grpo_guard", "nft"): [f"{LOSS}.adv_clip_max"],
    (*_ON_STEPS, "nft"): under("algorithm", "global_std norm_adv_by_std_in_grpo"),
    _ON_STEPS: [f"{ALGO}.*", f"{CORRECTION}.*", *under(ACTOR, "use_kl_loss kl_loss_coef")],
    ("flow_dppo",): under(LOSS, "kl_mask_threshold add_kl_coefficient"),
    ("nft",): [
        *under(LOSS, "mix_beta adaptive_weight_min ref_kl_coef"),
        *under("algorithm", "adv_mode timestep_fraction old_policy_*"),
    ],
    ("dpo",): [f"{LOSS}.dpo_beta"],
}


def translate(arguments: Sequence[str]) -> Translation:
    program = TABLES.program("verl_omni/trainer", "diffusion_trainer", OTHER_DEFAULTS, ADDABLE)
    try:
        command = grammar.parse(arguments, program._replace(check_features=_check_features))
    except MissingConfigError as error:
        if "offline_dpo_trainer" not in str(error):
            raise
        raise UserError(f"{error} For offline DPO, leave it out and give algorithm.sample_source=offline.") from None
    own = (_data, asynchronous.by_mode, _model, _method, _guidance, _validation, _source, _dumps)
    places = (placement.devices, placement.shards)
    return read(command, TABLES, (*own, shared.optimizer, shared.length, shared.run, shared.engine, *places))


def _check_features(command: grammar.Command) -> None:
    image_rewards.check_available(command)  # first, since other keys are often there only to feed such a reward
    TABLES.check_features(command)


def _data(reading: Reading) -> None:
    shared.prompts(reading)
    shared.seed(reading, adds_nothing=reading.values["data.seed"])


def _model(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    settings["model.trust_remote_code"] = any(values[f"{prefix}.trust_remote_code"] for prefix in ("data", MODEL))
    if isinstance(template := settings["model.chat_template"], str):
        # Wan's commands end it with T5's end token. The stock pipeline adds that itself, and two would be wrong.
        settings["model.chat_template"] = template.removesuffix("</s>")
    shared.lora(reading)
    shared.lora_init(reading)
    if values.given(f"{MODEL}.attn_backend"):
        name = values[f"{MODEL}.attn_backend"]  # a wish, so that one command serves every device
        settings["system.attention"] = name if name == "native" else [name, "native"]
    dtypes = values.given("*dtype")  # one model both samples and trains
    settings["system.dtype"] = "float32" if sum(shared.is_float32(reading, key) for key in dtypes) else "auto"
    if reading.choice(ENGINE, ["dp_diffusion", "veomni_diffusion"]) == "veomni_diffusion":
        veomni.read_for_diffusion(reading)


def _method(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    if values[f"{LOSS}.loss_mode"] == "distill_kl":
        raise UserError(f"This command needs distillation from a teacher ({LOSS}.loss_mode), which covey lacks.")
    keys = (f"{MODEL}.algorithm", f"{LOSS}.loss_mode", "algorithm.adv_estimator")
    algorithm, loss, estimator = (reading.choice(key, list(_METHODS)) for key in keys)
    method = settings["diffusion.method"] = _METHODS[loss]
    _check_implied(reading, loss)

    if estimator == "dance_grpo":
        flags = [key for key in values.given("*.global_std", "*.norm_adv_by_std_in_grpo") if not values[key]]
        if flags:
            reading.notices.append(f"algorithm.adv_estimator=dance_grpo takes {' and '.join(flags)} as true.")
        settings |= {"diffusion.global_std": True, "algorithm.normalize_by_std": True}
    settings["denoising.shared_noise"] = algorithm == "dance_grpo"
    if method in _ON_STEPS:
        for reader in (_window, _kl, _correction):
            reader(reading)
    elif method == "nft":
        settings["algorithm.kl_coef"] = values[f"{LOSS}.ref_kl_coef"]
        if (decay := values["algorithm.old_policy_decay"]) is not None:
            settings["nft.decay"] = decay

    unread = [pattern for methods, patterns in _READ_BY.items() if method not in methods for pattern in patterns]
    _drop(reading, unread, f"loss_mode={loss}", "with")


def _check_implied(reading: Reading, loss: str) -> None:
    """VeRL-Omni puts a method together from several keys. covey needs only the loss, and the rest must agree."""
    values, on_steps = reading.values, _METHODS[loss] in _ON_STEPS
    implied: dict[str, Any] = {
        "algorithm.trainer_type": "policy_gradient" if on_steps else "direct_preference",
        "algorithm.paired_preference": loss == "dpo",
        f"{ROLLOUT}.rollout_adapter": "old" if loss == "diffusion_nft" else "default",
    }
    if not on_steps:
        implied[f"{MODEL}.algorithm"] = loss
    elif _METHODS[values[f"{MODEL}.algorithm"]] not in _ON_STEPS:
        implied[f"{MODEL}.algorithm"] = "flow_grpo"
    for key, wanted in implied.items():
        if values.given(key) and values[key] != wanted:
            raise UserError(f"{key} is {values[key]}, but {LOSS}.loss_mode={loss} needs {wanted}. Change one of them.")


def _drop(reading: Reading, patterns: Sequence[str], switch: str, word: str = "without") -> None:
    """Leave these keys' settings at their defaults, since nothing reads them."""
    reading.no_effect(patterns, switch, word)
    for key, mapped in MAPPED.items():
        if mapped.convert and matches(key, patterns):
            reading.settings.pop(mapped.setting, None)


def _window(reading: Reading) -> None:
    moving = under(ALGO, "sample_strategy sde_window_seed iters_per_group")
    if reading.values[f"{ALGO}.sde_window_size"] is None:
        _drop(reading, [f"{ALGO}.sde_window_range", *moving], f"{ALGO}.sde_window_size")
    elif reading.values[f"{MODEL}.algorithm"] != "mix_grpo":
        _drop(reading, moving, f"{MODEL}.algorithm=mix_grpo")
    elif reading.choice(f"{ALGO}.sample_strategy", ["random", "progressive"]) == "random":
        reading.settings["denoising.window_start"] = "step"
        _drop(reading, [f"{ALGO}.iters_per_group"], f"{ALGO}.sample_strategy=progressive")
    else:
        reading.settings["denoising.window_start"] = "progressive"
        _drop(reading, [f"{ALGO}.sde_window_seed"], f"{ALGO}.sample_strategy=random")


def _kl(reading: Reading) -> None:
    if reading.values[f"{ACTOR}.use_kl_loss"]:
        coef = reading.values[f"{ACTOR}.kl_loss_coef"]
        reading.settings |= {"algorithm.kl_coef": coef, "diffusion.log_kl": not coef}
    else:
        reading.no_effect([f"{ACTOR}.kl_loss_coef"], f"{ACTOR}.use_kl_loss=True")


def _correction(reading: Reading) -> None:
    reading.choice(f"{CORRECTION}.loss_type", ["ppo_clip"])
    if shared.bypasses(reading):  # the clipped ratio is the correction
        reading.settings["correction.bypass"] = True
        reading.no_effect([f"{CORRECTION}.rollout_is*"], f"{CORRECTION}.bypass_mode=True", "with")
    else:
        shared.importance_weights(reading)
    shared.rejection(reading)


def _guidance(reading: Reading) -> None:
    """Qwen-Image reads `true_cfg_scale`, the others `guidance_scale`. The model is not opened, so either counts."""
    for prefix, section in ((PIPELINE, "denoising"), (VAL_PIPELINE, "val_denoising")):
        scales = [reading.values[key] for key in reading.values.given(*under(prefix, "true_cfg_scale guidance_scale"))]
        if len(set(scales)) > 1:
            both = f"{prefix}.true_cfg_scale is {scales[0]} and guidance_scale is {scales[1]}"
            if min(scales) > 1:
                raise UserError(f"{both}, but a model has one guidance scale. Give both the same value.")
            reading.notices.append(f"{both}. covey guides by {max(scales)}, whatever the model.")
        if scales:
            reading.settings[f"{section}.guidance"] = max(scales)


def _validation(reading: Reading) -> None:
    values = reading.values
    names = [name for name in SDE_NAMES if values[f"{VAL_ALGO}.{name}"] not in (None, values[f"{ALGO}.{name}"])]
    if names and values[f"{VAL_ALGO}.noise_level"]:
        raise UserError(f"covey validates with training's {names[0]}, so {VAL_ALGO}.{names[0]} cannot differ from it.")
    reading.no_effect([f"{VAL_ALGO}.{name}" for name in names], f"{VAL_ALGO}.noise_level above 0")


def _source(reading: Reading) -> None:
    if reading.choice("algorithm.sample_source", ["online", "offline"]) == "online":
        image_rewards.read(reading)
        return
    reading.settings["diffusion.offline"] = True
    sampled = ["reward.*", "data.val_*", f"{ROLLOUT}.n", f"{ROLLOUT}.val_kwargs.*", "trainer.test_freq"]
    _drop(reading, sampled, "algorithm.sample_source=offline", "with")
    reading.settings |= {"validation.every": None, "data.shuffle_val": False}


def _dumps(reading: Reading) -> None:
    every = reading.values["trainer.rollout_data_save_freq"]
    if not reading.settings["run.samples_dir"]:
        reading.no_effect(["trainer.rollout_data_save_freq"], "trainer.rollout_data_dir")
    elif (every or 0) > 0:
        reading.settings["run.dump_every"] = every
    else:
        reading.settings["run.samples_dir"] = None
