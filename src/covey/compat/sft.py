"""A `verl.trainer.sft_trainer` command -> a recipe. It has many of the actor's keys, at the top level."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from covey.compat import grammar, language_models, placement, ppo_keys, shared
from covey.compat.features import media
from covey.compat.keys import Ignored, KeyTables, Mapped, Refused, matches, under
from covey.compat.ppo_keys import ACTOR, FOR_SPEED, MODEL, PER_NODE, SWITCHED_OFF
from covey.compat.reading import Reading, read
from covey.compat.translation import Translation
from covey.errors import UserError

_SECTIONS = {
    MODEL: "model",
    f"{ACTOR}.optim": "optim",
    f"{ACTOR}.fsdp_config": "engine",
    f"{ACTOR}.checkpoint": "checkpoint",
}
_AS_IN_PPO = [
    *("covey", "ray_kwargs.*", *under("data", "*_max_samples apply_chat_template_kwargs")),
    *under("trainer", "total_training_steps resume_* default_local_dir logger device nnodes"),
]
_GROUP_OPTIONS = {"engine": "fsdp", "optim": "fsdp", "model": "hf_model", "profiler": "profiler"}


def _interval(value: Any) -> Any:
    return "epoch" if value == "after_each_epoch" else ppo_keys.positive_or_none(value)


_OWN = KeyTables(
    mapped={
        **{key: mapped for key, mapped in ppo_keys.MAPPED.items() if matches(key, _AS_IN_PPO)},
        "data.train_files": Mapped("~/data/gsm8k/train.parquet", "data.train_files"),
        "data.val_files": Mapped(None, "data.val_files"),
        "data.train_batch_size": Mapped(256, "train.prompts_per_step"),
        "data.messages_key": Mapped("messages", "supervised.messages_key"),
        "data.max_length": Mapped(1024, "supervised.max_length"),
        "data.truncation": Mapped("error", "data.overlong"),
        "data.enable_thinking_default": Mapped(None, "", None),
        "optim.lr": Mapped(1e-3, "optimizer.lr"),
        "trainer.seed": Mapped(1, "seed"),
        "trainer.total_epochs": Mapped(4, "train.epochs", None),
        "trainer.save_freq": Mapped(None, "checkpoint.every", lambda value: _interval(value) or "end"),
        "trainer.test_freq": Mapped(None, "validation.every", _interval),
        "trainer.max_ckpt_to_keep": Mapped(None, "checkpoint.keep", ppo_keys.positive_or_none),
        "trainer.project_name": Mapped("gsm8k-sft", "run.project"),
        "trainer.experiment_name": Mapped("test", "run.name"),
        PER_NODE: Mapped(1, "cluster.devices", None),
    },
    refused=[
        Refused(["data.custom_cls.path"], "a dataset class that makes its own tensors", fix="Write rows of messages."),
        Refused(["data.tools_key"], "another column of tools", ["tools"], "Name it tools."),
        Refused(["data.enable_thinking_key"], "another column for thinking", ["enable_thinking"], "Name it so."),
        Refused(["engine.strategy"], "another training engine", ["fsdp", "fsdp2"]),
    ],
    ignored=[
        Ignored(
            [
                *under("data", "micro_batch_size_per_gpu max_token_len_per_gpu use_dynamic_bsz pad_mode"),
                *under("data", "balance_dp_token use_shm num_workers"),
                "trainer.balance_batch",
            ],
            FOR_SPEED,
        ),
        Ignored(
            under("data", "ignore_input_ids_mismatch continuous_token_model_family"),
            "covey trains a turn that the template rewrites in its own context",
        ),
        Ignored(
            [*under("trainer", "profile_interval default_hdfs_dir"), "hydra.*"],
            "covey has none of verl's profilers or remote copies; +covey.run.profile_step=N traces a step",
        ),
        Ignored(["engine.seed"], "trainer.seed decides all of covey's random numbers"),
        Ignored(["data.custom_cls.name"], SWITCHED_OFF),
    ],
    hints={"model.partial_pretrain": "model.path", "data.multiturn.messages_key": "data.messages_key"},
)

TABLES = _OWN + media.KEYS.moved({"data": "data"}) + ppo_keys.TABLES.moved(_SECTIONS)


def translate(arguments: Sequence[str]) -> Translation:
    program = TABLES.program("verl/trainer", "sft_trainer_engine", {}, list(media.KEYS.mapped))
    command = grammar.parse([argument for argument in arguments if not _picks_stock_option(argument)], program)
    model = (
        partial(language_models.model, prefix="model"),
        partial(language_models.precision, engines={"optimizer": "engine"}),
        partial(shared.optimizer, prefix="optim"),
    )
    places = (
        placement.devices,
        partial(placement.sequence_parallel, keys=["engine.ulysses_sequence_parallel_size"]),
        partial(placement.shards, keys=["engine.fsdp_size"]),
    )
    return read(command, TABLES, (*model, shared.length, _stage, partial(shared.run, checkpoint="checkpoint"), *places))


def _picks_stock_option(argument: str) -> bool:
    """`engine=fsdp` picks a file of Hydra's, and sets no key."""
    found = re.fullmatch(r"(\w+)=(\w+)", argument.strip())
    if not found or found[1] not in _GROUP_OPTIONS:
        return False
    if found[2] != _GROUP_OPTIONS[found[1]]:
        offer = " For VeOmni, then add +covey.system.trainer=veomni." if found[2] == "veomni" else ""
        raise UserError(
            f"This command needs another training engine ({found[0]}). With {found[1]}={_GROUP_OPTIONS[found[1]]}, and "
            f"without that engine's keys, the model trains on covey's own.{offer}"
        )
    return True


def _stage(reading: Reading) -> None:
    settings = reading.settings
    settings |= {"supervised.method": "sft", "validation.before_training": False, "validation.after_training": True}
    if isinstance(thinks := reading.values["data.enable_thinking_default"], bool):  # verl's default is the text `none`
        settings["data.template_options"] = {"enable_thinking": thinks} | settings["data.template_options"]
