"""A key that is no setting -> what its writer may have meant."""

import difflib
from collections.abc import Collection

# Names that people bring from Transformers and TRL, and that look nothing like ours.
FAMILIAR = {
    "learning_rate": "optimizer.lr",
    "num_generations": "sampling.n",
    "num_return_sequences": "sampling.n",
    "max_tokens": "sampling.max_response_length",
    "max_new_tokens": "sampling.max_response_length",
    "max_completion_length": "sampling.max_response_length",
    "batch_size": "train.prompts_per_step",
    "per_device_train_batch_size": "train.prompts_per_step",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "model_name_or_path": "model.path",
    "output_dir": "run.dir",
    "report_to": "run.trackers",
    "eval_steps": "validation.every",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "r": "lora.rank",
    "target_modules": "lora.targets",
}


def suggest(key: str, settings: Collection[str]) -> str:
    section, _, name = key.rpartition(".")
    siblings = [setting.removeprefix(f"{section}.") for setting in settings if setting.startswith(f"{section}.")]
    if ours := FAMILIAR.get(name):
        nearest = [f"critic_{ours}" if "critic" in section and f"critic_{ours}" in settings else ours]
    elif same_name := [setting for setting in settings if setting.rpartition(".")[2] == name]:
        # The critic repeats many of the policy's names, and is rarely the one meant unless it is named.
        nearest = [setting for setting in same_name if ("critic" in setting) == ("critic" in key)] or same_name
    elif siblings:  # the names alone are compared, or the section's would make any two look alike
        nearest = [f"{section}.{close}" for close in difflib.get_close_matches(name, siblings, n=1)]
        if not nearest:
            return f"{section} has {', '.join(siblings)}."
    else:
        nearest = difflib.get_close_matches(key, settings, n=1)
    return f"Did you mean {' or '.join(nearest)}?" if nearest else "docs/settings.md lists them all."
