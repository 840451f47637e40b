"""The readers of the keys that describe a language model, wherever a program keeps them."""

from collections.abc import Mapping

from covey.compat import shared
from covey.compat.ppo_keys import ENGINES, MODEL
from covey.compat.reading import Reading, Settings


def model(reading: Reading, prefix: str = MODEL) -> None:
    values, settings = reading.values, reading.settings
    settings["model.trust_remote_code"] = any(values[key] for key in values.given("*.trust_remote_code"))
    settings["model.config_options"] = config_options(reading, prefix)
    shared.lora(reading, prefix)


def config_options(reading: Reading, prefix: str) -> Settings:
    options = reading.values[f"{prefix}.override_config"] or {}
    kept = {name: value for name, value in options.items() if name.lstrip("_") != "attn_implementation"}
    if kept != options:
        reading.notices.append(f"Ignored {prefix}.override_config.attn_implementation: covey picks its own attention.")
    return kept


def precision(reading: Reading, engines: Mapping[str, str] = ENGINES) -> None:
    """`engines` has, for each of covey's optimisers, the section with its model's FSDP keys."""
    values, settings, policy = reading.values, reading.settings, engines["optimizer"]
    key = f"{policy}.mixed_precision.param_dtype"
    key = key if values[key] else f"{policy}.dtype"
    settings["system.dtype"] = "float32" if shared.is_float32(reading, key) else "auto"
    for section, engine in engines.items():
        is_exact = shared.is_float32(reading, f"{engine}.model_dtype")
        # With LoRA the key is about the frozen base, which is in bf16 anyway. The adapter's masters cost little.
        is_adapter = section == "optimizer" and bool(reading.setting("lora.adapter") or reading.setting("lora.rank"))
        settings[f"{section}.master_weights"] = is_exact or is_adapter
