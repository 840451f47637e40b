"""What `covey train` and `covey check` do with a recipe."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from covey import assemble, loop
from covey.buffer import Buffer
from covey.errors import RunError, UserError
from covey.protocols import Learner
from covey.recipe import Recipe
from covey.rewards.scorer import GIVEN_IN_PYTHON
from covey.run.console import Console, excerpt
from covey.run.folder import RunFolder, check_unused
from covey.run.journal import Journal
from covey.text import models
from covey.training import memory
from covey.types import Failure

logger = logging.getLogger(__name__)


def train(recipe: Recipe, reward: Callable[..., Any] | None = None) -> Path:
    if reward is not None:
        recipe = _naming(reward, recipe)
    check_unused(recipe.run)
    console = Console()
    with console.attached(), assemble.prepare(recipe, reward) as preparation, RunFolder.create(recipe) as folder:
        logger.info(f"The run folder is {folder.path}, and the seed is {recipe.seed}.")
        try:
            _run(preparation, folder, console)
        except torch.OutOfMemoryError as error:
            amounts = ". ".join(str(error).split(". ")[:3])
            raise RunError(
                f"{amounts}. If this was in an update, lower system.micro_batch_tokens or set system.recompute=true. "
                "If it was in sampling, lower system.cache_tokens or system.max_sequences."
            ) from error
    return folder.path


def _run(preparation: assemble.Preparation, folder: RunFolder, console: Console) -> None:
    recipe, roles = preparation.recipe, assemble.build_roles(preparation)
    try:
        with (
            closing(Buffer(roles.sampler, roles.scorer, recipe.reward.on_failure == "skip")) as buffer,
            console.bar("steps", preparation.plan.num_steps) as on_step,
        ):
            journal = Journal(recipe, folder, console, on_step)
            loop.train(preparation.plan, roles, buffer, journal)
    except (UserError, RunError, torch.OutOfMemoryError, KeyboardInterrupt, SystemExit):
        weights = roles.policy.weights()
        if recipe.run.save_model and weights.version and all(tensor.isfinite().all() for _, tensor in weights.tensors):
            _save(roles.policy, folder.unfinished_model_path)
        raise
    if recipe.run.save_model:
        _save(roles.policy, folder.model_path)
    journal.summarize()


def check(recipe: Recipe) -> None:
    check_unused(recipe.run)
    with Console().attached(), assemble.prepare(recipe) as preparation:
        plan, row = preparation.plan, preparation.plan.train_rows[0]
        logger.info(f"The longest prompt has {plan.longest_prompt:,} tokens. The first is from {row.place}:")
        logger.info(f"  {excerpt(preparation.tokenizer.decode_prompt(row.prompt_ids.tolist(), verbatim=True), 1000)}")

        trial = "I do not know." if row.ground_truth is None else f"#### {row.ground_truth}"
        result = asyncio.run(preparation.scorer.score_solution(row, trial))
        if isinstance(result, Failure):
            raise UserError(f"The reward function failed on the response {trial!r} to {row.place}: {result.cause}.")
        logger.info(f"The response {excerpt(trial)!r} would score {result.value:g}.")

        dtypes = {"auto": ["bfloat16", "float32"]}.get(recipe.system.dtype, [recipe.system.dtype])
        for name in dtypes:
            dtype = getattr(torch, name)
            footprint = models.footprint(preparation.skeleton, dtype)
            resident = memory.resident_bytes(footprint, recipe, dtype) / memory.GIB
            least = memory.least_bytes(footprint, recipe, dtype, plan.longest_sequence) / memory.GIB
            logger.info(
                f"Memory in {name}: {resident:.1f} GiB for {footprint.num_parameters:,} parameters and their state, "
                f"and about {least:.1f} GiB in all, at the least."
            )
        logger.info("The recipe is ready to train.")


def _naming(reward: Callable[..., Any], recipe: Recipe) -> Recipe:
    """Record the function in the recipe, so that running that again cannot fall back on the built-in rules."""
    if not callable(reward):
        raise UserError(f"`reward` should be a function, but is {reward!r}. To name a file, set reward.function.")
    name = f"{GIVEN_IN_PYTHON} {getattr(reward, '__qualname__', type(reward).__name__)}"
    return recipe.model_copy(update={"reward": recipe.reward.model_copy(update={"function": name})})


def _save(policy: Learner[Any], path: Path) -> None:
    partial = path.with_suffix(".partial")  # so that a folder with the real name is always whole
    policy.export(partial)
    partial.rename(path)
    logger.info(f"Saved the model to {path}.")
