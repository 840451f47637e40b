"""Sampling and scoring outside a run, and keeping what comes of it."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey import assemble
from covey.assemble.sampling import sampling
from covey.buffer import Buffer
from covey.commands.machine import explaining_memory, for_this_machine
from covey.errors import RunError, UserError
from covey.recipe import Recipe
from covey.run.console import Console
from covey.run.folder import write_samples
from covey.run.storage import Checkpoint
from covey.stats import in_phase
from covey.types import Draw, Group

logger = logging.getLogger(__name__)

_LOADING_ADVICE = "Stop other programs that use the device, or use a smaller model."


def sample(
    preparation: assemble.Preparation, draws: Sequence[Draw], checkpoint: Checkpoint | None, console: Console
) -> list[Group[Any]]:
    """A scored group for each draw, as a run would have it."""
    recipe = for_this_machine(preparation.recipe)
    with explaining_memory(preparation.memory_advice, _LOADING_ADVICE), ExitStack() as stack:
        with in_phase("load"):
            sampler, scorer = stack.enter_context(sampling(replace(preparation, recipe=recipe), draws, checkpoint))
        buffer = stack.enter_context(closing(Buffer(sampler, scorer, recipe.reward.on_failure == "skip")))
        with in_phase("gen"), console.bar("sampling", len(draws)) as on_group:
            groups, _ = buffer.take(draws, on_group)
    failed = next((group for group in groups if group.failures), None)
    failure = failed.failures[0].describe(failed.draw.row) if failed else None
    if not any(group.scores for group in groups):
        raise RunError(f"No response was scored. {failure or 'All were aborted.'}")
    if failure:
        logger.warning(f"{failure} Such responses are left out.")
    return groups


def check_output(out: Path | None, recipe: Recipe, run: Path | None) -> None:
    """Before any work is done for it. It replaces nothing, and stays out of the `run` that is looked at."""
    if out is None:
        return
    if out.suffix != ".jsonl":
        raise UserError(f"--out writes JSON Lines, so it should end in .jsonl, but is {out}.")
    if run and out.resolve().is_relative_to(run.resolve()):
        raise UserError(f"--out is in the run folder {run}, which is left as it is. Choose a place outside it.")
    for path in (out, out.with_suffix("")) if recipe.is_diffusion else (out,):
        if path.exists():
            raise UserError(f"--out would replace {path}. Choose another name, or remove that.")
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write {out} in {nearest}: {error.strerror}. Set --out to another place.") from None


def keep(
    groups: Sequence[Group[Any]], out: Path | None, recipe: Recipe, step: int
) -> tuple[Path | None, dict[Any, Path]]:
    """Where the responses went, and each picture. Those cannot be shown, so they are always written somewhere."""
    if out is None and not recipe.is_diffusion:
        return None, {}
    try:
        out = out or Path(tempfile.mkdtemp(prefix="covey-"), "pictures.jsonl")
        pictures = write_samples(out, step, groups)
    except OSError as error:
        raise RunError(f"Cannot write the responses: {error}. Set --out to another place.") from error
    what = f"the pictures to {out.with_suffix('')}, and their scores" if pictures else "the responses"
    logger.info(f"Wrote {what} to {out}.")
    return out, pictures
