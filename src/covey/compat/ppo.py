"""A command of `verl.trainer.main_ppo`, or of one of its asynchronous kin -> a recipe."""

from collections.abc import Sequence
from typing import NamedTuple

from covey.compat import asynchronous, asynchronous_keys, features, grammar, language_models, placement, shared, veomni
from covey.compat.keys import KeyTables
from covey.compat.ppo_keys import (
    ACTOR,
    ADDABLE,
    CORRECTION,
    MAPPED,
    OPTIMIZERS,
    OTHER_DEFAULTS,
    ROLLOUT,
    TABLES,
    kl_name,
)
from covey.compat.reading import Reader, Reading, read
from covey.compat.translation import Translation
from covey.errors import UserError

_UNSPECIFIED = {
    "algorithm.adv_estimator": ("optimal_token_baseline", "tir_optimal_token_baseline"),
    f"{ACTOR}.policy_loss.loss_mode": ("clip_cov", "kl_cov", "dppo_tv", "dppo_kl", "dro"),
}


class EntryPoint(NamedTuple):
    home: str  # its folder in verl's source
    config: str
    tables: KeyTables
    read_lag: Reader

    @property
    def program(self) -> grammar.Program:
        every = features.EVERY_KEY + veomni.KEYS + self.tables
        program = every.program(
            self.home, self.config, OTHER_DEFAULTS, [*ADDABLE, *features.ADDABLE, *veomni.KEYS.mapped]
        )
        return program._replace(check_features=self.check_features)

    def translate(self, arguments: Sequence[str]) -> Translation:
        return self.read(grammar.parse(arguments, self.program))

    def read(self, command: grammar.Command, *further: Reader) -> Translation:
        tables, readers = features.chosen_by(command, veomni.keys_for(command) + self.tables)
        schedule = (_data, shared.length, self.read_lag)
        model = (language_models.model, language_models.precision)
        learning = (_loss, _kl, _correction, _optimizers, _critic, *readers, *further)
        places = (placement.devices, placement.tensor_parallel, placement.sequence_parallel, placement.shards)
        trainer = [veomni.read] * veomni.is_named(command)
        return read(command, tables, (*schedule, *model, *learning, shared.run, shared.engine, *places, *trainer))

    def check_features(self, command: grammar.Command) -> None:
        tables, _ = features.chosen_by(command, veomni.keys_for(command) + self.tables)
        tables.check_features(command)


MAIN = EntryPoint("verl/trainer", "ppo_trainer", TABLES, asynchronous.by_mode)
ONE_STEP_OFF = EntryPoint(
    "verl/experimental/one_step_off_policy",
    "one_step_off_ppo_trainer",
    asynchronous_keys.ONE_STEP_OFF,
    asynchronous.one_step_off,
)
FULLY_ASYNC = EntryPoint(
    "verl/experimental/fully_async_policy",
    "fully_async_ppo_trainer",
    asynchronous_keys.FULLY_ASYNC,
    asynchronous.fully_async,
)


def _data(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    shared.prompts(reading)
    shared.seed(reading, adds_nothing=MAPPED[f"{ROLLOUT}.seed"].default)
    settings["sampling.max_response_length"] = values[f"{ROLLOUT}.response_length"]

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


def _loss(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    for key, names in _UNSPECIFIED.items():
        if values[key] in names:
            raise UserError(
                f"This command needs {values[key]} ({key}), which covey does not have. You can write it as a function "
                "of your own, and give that as file.py:name; see docs/extending.md."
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
    outputs = shared.as_list(values["algorithm.gdpo_reward_keys"])
    weights = shared.as_list(values["algorithm.gdpo_reward_weights"]) or [1.0] * len(outputs)
    if len(weights) != len(outputs):
        raise UserError("algorithm.gdpo_reward_weights needs one weight for each of algorithm.gdpo_reward_keys.")
    settings["algorithm.output_weights"] = dict(zip(map(str, outputs), weights, strict=True))


def _kl(reading: Reading) -> None:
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


def _correction(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    bypass = shared.bypasses(reading) or values[f"{ACTOR}.policy_loss.loss_mode"] == "bypass_mode"
    reinforces = reading.choice(f"{CORRECTION}.loss_type", ["ppo_clip", "reinforce"]) == "reinforce"
    settings["correction.bypass"] = bypass
    if not bypass:
        reading.no_effect([f"{CORRECTION}.loss_type"], f"{CORRECTION}.bypass_mode=True")
    elif reinforces:
        settings["algorithm.loss"] = "gpg"

    if bypass and not reinforces:  # the clipped ratio is the correction
        reading.no_effect([f"{CORRECTION}.rollout_is*"], f"{CORRECTION}.loss_type=reinforce, in bypass_mode")
    else:
        shared.importance_weights(reading)
    shared.rejection(reading)


def _optimizers(reading: Reading) -> None:
    for section, prefix in OPTIMIZERS.items():
        shared.optimizer(reading, section, prefix)


def _critic(reading: Reading) -> None:
    settings = reading.settings
    if reading.has_critic:
        if reading.values["critic.model.lora_rank"] or reading.values["critic.model.lora_adapter_path"]:
            raise UserError("This command needs LoRA on the critic (critic.model.lora_*), which covey does not have.")
        if options := language_models.config_options(reading, "critic.model"):
            settings["critic.config_options"] = options
        if not settings["critic.path"]:
            reading.notices.append("critic.model.path is not set, so the critic starts from the actor's model.")
        return
    keys = [key for key in MAPPED if key.startswith("critic.") and key != "critic.enable"]
    reading.no_effect(keys, "a critic (algorithm.adv_estimator=gae)")
    for name in [name for name in settings if name.startswith("critic")]:
        if name not in ("critic.enabled", "critic.warmup_steps"):
            del settings[name]
