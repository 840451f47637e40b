"""Where a run starts: afresh, or from which checkpoint. This only reads."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.errors import UserError
from covey.recipe import Recipe
from covey.recipe.loading import every_setting
from covey.run.folder import as_json, check_usable
from covey.run.shelf import Shelf, is_verls
from covey.run.storage import MANIFEST, Checkpoint

logger = logging.getLogger(__name__)

_OTHER_PROMPTS = "the position in the data would mean other prompts, so some would be repeated and some skipped"
_OTHER_WEIGHTS = "its weights would not fit, or would mean something else"
_OTHER_STAGE = "each stage is a run of its own, with its own data, schedule and reference"
_FIXED = {
    **dict.fromkeys(("seed", "data.shuffle", "data.weights", "train.prompts_per_step"), _OTHER_PROMPTS),
    **dict.fromkeys(("lora.rank", "lora.alpha", "lora.targets", "lora.exclude"), _OTHER_WEIGHTS),
    **dict.fromkeys(("lora.target_parameters", "media.freeze_encoders"), _OTHER_WEIGHTS),
    "supervised.method": _OTHER_STAGE,
    "diffusion.method": "each method keeps its own state",
}
_FREE = ("run.dir", "checkpoint.resume", "run.profile_step", "cluster.")  # a change is not worth a warning


def check_not_verls(recipe: Recipe) -> None:
    shelf = Shelf(Path(recipe.run.dir or "").expanduser())
    own = [shelf.path(step) for step in reversed(shelf.steps())] if recipe.run.dir else []
    if path := next(filter(is_verls, [Path(recipe.checkpoint.resume).expanduser(), *own]), None):
        raise UserError(
            f"{path} was written by verl. covey cannot resume it, and will not write beside it. To carry on from its "
            f"weights, with a new optimiser and step count, run\n  covey export {shlex.quote(str(path))} OUT --merge\n"
            "and then train with model.path set to OUT, and run.dir to another folder."
        )


def find_start(recipe: Recipe) -> tuple[Recipe, Checkpoint | None]:
    """The checkpoint to go on from, if any, and the recipe, which takes that one's seed unless it has its own."""
    path, wish = None, recipe.checkpoint.resume
    if wish not in ("auto", "never"):
        path = Path(wish).expanduser()
        if not (path / MANIFEST).exists():
            nearby = Shelf(path if path.is_dir() else path.parent)
            others = [str(nearby.path(step)) for step in nearby.steps()[-3:]]
            fix = (
                f"There are {', '.join(others)}."
                if others
                else "It should be auto, never, or a global_step_<s> folder."
            )
            raise UserError(f"checkpoint.resume is {wish}, but there is no checkpoint there. {fix}")
    if recipe.run.dir:
        path = Shelf(Path(recipe.run.dir).expanduser()).latest() if wish == "auto" else path
        check_usable(recipe, path)
    if path is None:
        if recipe.validation.only and recipe.run.dir and (model := Path(recipe.run.dir, "model")).expanduser().exists():
            logger.warning(
                f"There is no checkpoint, so this validates model.path. For the trained model, give {model}."
            )
        return recipe, None

    checkpoint = Checkpoint.open(path)
    checkpoint.check_files()
    if "seed" not in recipe.model_fields_set:
        recipe = recipe.model_copy(update={"seed": checkpoint.recipe["seed"]})
    _check_changes(recipe, checkpoint)
    return recipe, checkpoint


def describe_start(recipe: Recipe, checkpoint: Checkpoint, num_steps: int) -> None:
    if checkpoint.step > num_steps and not recipe.validation.only:
        raise UserError(
            f"{checkpoint.path} is past the end of this run, which has {num_steps} steps. "
            "Raise train.steps or train.epochs, or set run.dir to another folder to start a new run."
        )
    logger.info(f"Resuming from {checkpoint.path}, after step {checkpoint.step} of {num_steps}.")
    if checkpoint.step == num_steps and not recipe.validation.only:
        logger.info("There is nothing left to train. To go on, raise train.steps or train.epochs.")
    if changes := [f"{key}: {old!r} -> {new!r}" for key, (old, new) in _changes(recipe, checkpoint).items()]:
        logger.warning("These settings have changed since then:\n  " + "\n  ".join(changes))


def _check_changes(recipe: Recipe, checkpoint: Checkpoint) -> None:
    problems = [
        f"{key} was {old!r} and is now {new!r}: {_FIXED[key]}"
        for key, (old, new) in _changes(recipe, checkpoint).items()
        if key in _FIXED and not (recipe.validation.only and _FIXED[key] in (_OTHER_PROMPTS, _OTHER_STAGE))
    ]
    if recipe.has_critic != ("critic" in checkpoint.roles) and not recipe.validation.only:
        problems.append(f"that run had {'no' if recipe.has_critic else 'a'} critic (see algorithm.advantage)")
    own_step, is_chosen = checkpoint.recipe["train"].get("step_function"), recipe.train.model_fields_set
    if own_step and "step_function" not in is_chosen and not recipe.validation.only:
        problems.append(f"that run had its own step, {own_step} (to go on without it, set train.step_function=null)")
    if problems:
        raise UserError(
            f"Cannot resume from {checkpoint.path}:\n  " + "\n  ".join(problems) + "\nPut the settings back, or set "
            "run.dir to another folder for a new run. To start that from these weights, use `covey export`."
        )


def _changes(recipe: Recipe, checkpoint: Checkpoint) -> dict[str, tuple[Any, Any]]:
    old, new = _flat(checkpoint.recipe), _flat(as_json(recipe))
    # A run from before a setting existed did what its default does.
    old = {key: field.default for key, field in every_setting() if key in _FIXED} | old
    keys = [key for key in new if key in old and not key.startswith(_FREE)]
    return {key: (old[key], new[key]) for key in keys if old[key] != new[key]}


def _flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: value for name, value in tree.items() if isinstance(value, dict)}
    settings = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return {"seed": tree.get("seed"), **settings}
