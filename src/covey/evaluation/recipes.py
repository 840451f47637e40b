"""The recipe that a model is scored by: the one it came with or was given, as the command's options change it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from covey.errors import UserError
from covey.evaluation.subjects import Subject
from covey.recipe import Recipe, load_recipe


@dataclass(frozen=True)
class Request:
    """What `covey eval` was asked to score, and how."""

    model: str
    overrides: Sequence[str] = ()
    recipe: str | None = None
    files: Sequence[str] = ()
    n: int | None = None
    seed: int | None = None

    @property
    def keys(self) -> list[str]:
        return [override.partition("=")[0] for override in self.overrides]


def recipe_for(subject: Subject, request: Request) -> Recipe:
    """The user's own overrides have the last word."""
    if not (subject.recipe or request.files):
        raise UserError(
            f"{request.model} is not a recipe, a run folder or a checkpoint. To score it as a model, name the problems "
            "with --data, or give a recipe with --recipe."
        )
    source, implied = subject.recipe or {}, [*subject.overrides, *_for_files(request.files)]
    recipe = load_recipe(source, [*implied, *request.overrides])
    if (recipe.is_supervised or recipe.diffusion.offline) and not request.files:
        setting = "supervised.method" if recipe.is_supervised else "diffusion.offline"
        raise UserError(
            f"With {setting}, the recipe's rows are examples to learn from, and no problems to score. Name those with "
            "--data, or give another recipe with --recipe."
        )
    if not (recipe.data.val_files or recipe.data.task):
        raise UserError("The recipe has no data.val_files. Name the problems to score with --data.")
    return load_recipe(source, [*implied, *_for_sampling(recipe, request), *request.overrides])


def _for_files(files: Sequence[str]) -> list[str]:
    """All of their rows. A recipe must have training files, but these will do."""
    names = json.dumps(files, ensure_ascii=False)
    settings = {"task": "null", "train_files": names, "weights": "[]", "val_files": names, "max_val_rows": "null"}
    return [f"data.{name}={value}" for name, value in settings.items()] if files else []


def _for_sampling(recipe: Recipe, request: Request) -> Iterator[str]:
    if request.seed is not None:
        yield f"{'val_denoising.seed' if recipe.is_diffusion else 'seed'}={request.seed}"
    if "seed" not in recipe.model_fields_set and (request.seed is None or recipe.is_diffusion):
        yield "seed=0"  # where a run would draw one
    if request.n is not None:
        yield f"validation.n={request.n}"
    if (request.n or 1) > 1 and not (recipe.validation.temperature or recipe.is_diffusion):  # or all would be the same
        for name in ("temperature", "top_k", "top_p"):
            yield f"validation.{name}={getattr(recipe.sampling, name)}"
