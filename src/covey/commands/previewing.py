"""`covey check --sample`: the groups that the run's next step would begin with, and what they bode."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from covey import assemble
from covey.commands.checking import checked
from covey.commands.sampling import check_output, keep, sample
from covey.data.order import Plan
from covey.errors import UserError
from covey.evaluation.statistics import CONFIDENCE
from covey.recipe import Recipe
from covey.run.alerts import diagnose_groups
from covey.run.console import Console, excerpt
from covey.run.storage import Checkpoint
from covey.types import Draw, Group, Sample, Score

logger = logging.getLogger(__name__)


def preview(recipe: Recipe, num_groups: int, out: Path | None = None) -> None:
    _check_samples(recipe)
    check_output(out, recipe, Path(recipe.run.dir).expanduser() if recipe.run.dir else None)
    console = Console()
    with console.attached(), checked(recipe) as (preparation, start):
        groups = sample(preparation, _next_draws(preparation.plan, start, num_groups), start, console)
        _, pictures = keep(groups, out, recipe, step=start.step + 1 if start else 1)
        for group in groups:
            _show(preparation, group, pictures, console)
        console.print("")
        _conclude(preparation, groups)


def _check_samples(recipe: Recipe) -> None:
    if recipe.validation.only:
        raise UserError("--sample shows what training would draw, but validation.only is set. Use `covey eval`.")
    if recipe.is_supervised or recipe.diffusion.offline:
        setting = "supervised.method" if recipe.is_supervised else "diffusion.offline"
        raise UserError(f"With {setting}, a run learns from its data and samples nothing. Leave out --sample.")


def _next_draws(plan: Plan, start: Checkpoint | None, count: int) -> list[Draw]:
    taken = start.roles["data"]["values"]["num_batches"] if start else 0
    batches = map(plan.draws, itertools.count(taken + 1))
    return list(itertools.islice(itertools.chain.from_iterable(batches), count))


def _show(preparation: assemble.Preparation, group: Group[Any], pictures: Mapping[Any, Path], console: Console) -> None:
    row = group.draw.row
    console.print(f"\nFrom {excerpt(row.place)}", style="bold")
    prompt = preparation.render(row).replace("\n", "\\n")  # or a template's last line break would be trimmed
    console.print(f"  prompt:   {excerpt(prompt, 1000)}")
    if row.ground_truth is not None:
        console.print(f"  expected: {excerpt(str(row.ground_truth))}")
    for member, score in zip(group.samples, group.scores, strict=True):
        output = str(pictures[member]) if pictures else excerpt(member.record()["output"]) or "(empty)"
        value, remarks = (
            f"{score.value:.3f}" if preparation.scores_training else "-",
            ", ".join(_remarks(member, score)),
        )
        console.print(f"  {value:>8}  {output}" + (f"  ({remarks})" if remarks else ""))
    for failure in group.failures:
        console.print(f"  {'failed':>8}  {excerpt(failure.cause)}")


def _remarks(member: Sample, score: Score) -> Iterator[str]:
    if (cut_off := member.metrics([member]).get("response_length/clip_ratio")) and cut_off.value:
        yield "cut off"
    if score.details.get("no_answer"):
        yield "no answer found"
    for name, value in score.details.items():
        if name != "no_answer" and not (name in ("score", "acc") and value == score.value):
            yield f"{excerpt(name, 40)} {f'{value:.3g}' if isinstance(value, float) else excerpt(repr(value), 80)}"


def _conclude(preparation: assemble.Preparation, groups: list[Group[Any]]) -> None:
    if preparation.scores_training:
        scores = [score.value for group in groups for score in group.scores]
        num_varied = sum(len({score.value for score in group.scores}) > 1 for group in groups)
        logger.info(
            f"The mean score is {fmean(scores):.3f}, and scores differ in {num_varied} of {len(groups)} groups."
        )
    diagnoses = diagnose_groups(preparation.recipe, groups)
    for diagnosis in diagnoses:
        logger.warning(diagnosis)
    if any(diagnosis.kind == "signal" for diagnosis in diagnoses):
        unseen = 1 - (1 - CONFIDENCE) ** (1 / len(groups))
        logger.info(
            "If these groups are typical, this will not train. But this many can miss a signal that is in up to "
            f"{unseen:.0%} of all groups; to look further, raise --groups."
        )
    elif diagnoses:
        logger.info("There is something to learn from, so training may get past this. Fixing it first saves steps.")
    else:
        logger.info("The recipe is ready to train.")
