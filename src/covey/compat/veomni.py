"""The keys by which verl and VeRL-Omni train on VeOmni."""

from covey.backends.veomni import support
from covey.compat import placement
from covey.compat.grammar import Command
from covey.compat.keys import Ignored, KeyTables, Mapped, Refused, under
from covey.compat.ppo_keys import ACTOR, FOR_SPEED, OPTIMIZERS, REF
from covey.compat.reading import Reading

ENGINE = "model_engine"
_ROLES, _OPTIMS = f"{ACTOR} {REF} critic", " ".join(OPTIMIZERS.values())
_SECTIONS = " ".join(under(_ROLES, "veomni"))
_SWITCHES = [ENGINE, *under(_ROLES, "strategy")]
_SEQUENCE_PARALLEL, _SHARDS = under(_SECTIONS, "ulysses_parallel_size"), under(_SECTIONS, "fsdp_size")
_MIXED_PRECISION = f"{ACTOR}.veomni.mixed_precision"

KEYS = KeyTables(
    mapped={
        **dict.fromkeys(_SEQUENCE_PARALLEL, Mapped(1, "", None)),
        **dict.fromkeys(_SHARDS, Mapped(-1, "", None)),
        _MIXED_PRECISION: Mapped(True, "", None),
    },
    refused=[
        Refused(under(_OPTIMS, "optimizer"), "an optimiser other than AdamW", ["adamw", "AdamW"]),
        Refused(under(_OPTIMS, "lr_min lr_start"), "VeOmni's schedules", fix="Use min_lr_ratio."),
        Refused(under(_OPTIMS, "lr_decay_ratio"), "VeOmni's schedules", [None, 1], "Use min_lr_ratio."),
    ],
    ignored=[Ignored(["*.veomni.*"], FOR_SPEED)],
)
_KEYS_WHEN_OFF = KeyTables(
    refused=[
        Refused(["*.veomni.*"], "VeOmni's keys without VeOmni", [None], f"Add {ENGINE}=veomni, or leave them out.")
    ]
)


def is_named(command: Command) -> bool:
    return any(key in command.given and command[key] == "veomni" for key in _SWITCHES)


def keys_for(command: Command) -> KeyTables:
    return KEYS if is_named(command) else _KEYS_WHEN_OFF


def read(reading: Reading) -> None:
    values, settings = reading.values, reading.settings
    settings["system.trainer"] = "veomni"
    if values[_MIXED_PRECISION] is False:
        settings["system.dtype"] = "float32"
    for section, prefix in OPTIMIZERS.items():
        if (section == "optimizer" or reading.has_critic) and not values.given(key := f"{prefix}.lr_scheduler_type"):
            settings[f"{section}.schedule"] = "cosine"
            reading.notices.append(f"{key} is cosine, which is verl's default with VeOmni.")
    placement.sequence_parallel(reading, _SEQUENCE_PARALLEL)
    placement.shards(reading, _SHARDS)


def read_for_diffusion(reading: Reading) -> None:
    """There VeOmni changes no result, so a machine without it can still run the command."""
    if not (lack := support.missing()):
        reading.settings["system.trainer"] = "veomni"
    elif "system.trainer" not in reading.own:
        reading.notices.append(f"covey's own trainer does the training, in place of VeOmni. That needs {lack}")
