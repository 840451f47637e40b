"""A key that is no setting -> what its writer may have meant."""

from collections.abc import Collection
from difflib import SequenceMatcher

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
# Under these, a hint that points to the policy's training would be obeyed, and change the wrong thing.
_OTHER_ROLES = ("critic", "judge", "reward_model", "validation")
_LEAST_LIKENESS = 0.7


def suggest(key: str, settings: Collection[str]) -> str:
    section = key.rpartition(".")[0]
    siblings = [_name(setting) for setting in settings if setting.startswith(f"{section}.")]
    if nearest := _familiar(key, settings) or _same_name(key, settings) or _alike(key, settings):
        return f"Did you mean {' or '.join(nearest)}?"
    return f"{section} has {', '.join(siblings)}." if siblings else "docs/settings.md lists them all."


def _familiar(key: str, settings: Collection[str]) -> list[str]:
    section = key.rpartition(".")[0]
    if not (ours := FAMILIAR.get(_name(key))):
        return []
    own = [setting for setting in (f"{section}.{_name(ours)}", f"{section}_{ours}") if setting in settings]
    return own or ([] if section.startswith(_OTHER_ROLES) else [ours])


def _same_name(key: str, settings: Collection[str]) -> list[str]:
    found = [setting for setting in settings if _name(setting) == _name(key)]
    # The critic repeats many of the policy's names, and is rarely the one meant unless it is named.
    return [setting for setting in found if ("critic" in setting) == ("critic" in key)] or found


def _alike(key: str, settings: Collection[str]) -> list[str]:
    """Names are compared without their sections, which would make any two neighbours look alike."""

    def likeness(setting: str) -> tuple[float, bool]:
        spellings = _name(setting), setting.replace(".", "_")
        ratio = max(SequenceMatcher(None, _name(key), spelling).ratio() for spelling in spellings)
        return ratio, setting.rpartition(".")[0] == key.rpartition(".")[0]

    role = next((role for role in _OTHER_ROLES if key.startswith(role)), "")
    best = max((setting for setting in settings if setting.startswith(role)), key=likeness)
    return [best] if likeness(best)[0] >= _LEAST_LIKENESS else []


def _name(key: str) -> str:
    return key.rpartition(".")[2]
