"""`covey eval`: one model's scores on validation data. It writes nothing but what it is asked for."""

import json
import logging
import math
import sys
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from covey import assemble
from covey.assemble.sampling import ONLY_FOR_TRAINING, without_training
from covey.commands.sampling import check_output, keep, sample
from covey.errors import UserError
from covey.evaluation.recipes import Request, recipe_for
from covey.evaluation.results import Results, results_by_source
from covey.evaluation.statistics import CONFIDENCE
from covey.evaluation.subjects import Subject, find_subject
from covey.recipe import Recipe
from covey.run.console import Console, excerpt

logger = logging.getLogger(__name__)


def evaluate(request: Request, pass_score: float | None = None, out: Path | None = None, as_json: bool = False) -> None:
    """With `as_json`, standard output gets the results and nothing else, whatever a reward function prints."""
    if not math.isfinite(pass_score or 0):
        raise UserError(f"--pass-score should be a finite number, but is {pass_score}.")
    subject = find_subject(request.model, request.recipe)
    recipe = without_training(recipe_for(subject, request))
    check_output(out, recipe, subject.run)
    facts, console = _facts(subject, recipe), Console()
    with redirect_stdout(sys.stderr) if as_json else nullcontext(), console.attached():
        if not subject.recipe:
            logger.info(
                "This model has no recipe, so the columns, reward and lengths are the defaults unless set here. To "
                "score it as a run did, add --recipe."
            )
        if idle := [key for key in request.keys if key.partition(".")[0] in ONLY_FOR_TRAINING]:
            logger.warning(f"Nothing is trained, so there is no use for {', '.join(idle)}.")
        with assemble.prepare(recipe) as preparation:
            logger.info(
                "Scoring " + ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None) + "."
            )
            groups = sample(preparation, preparation.plan.validation_draws(), subject.checkpoint, console)
        out, _ = keep(groups, out, recipe, facts["step"] or 0)
    results = results_by_source(groups, pass_score)
    if as_json:
        sources = {source: its.as_json() for source, its in results.items()}
        rest = {"pass_score": pass_score, "confidence": CONFIDENCE, "responses": out and str(out), "sources": sources}
        print(json.dumps(facts | rest, indent=2))
    else:
        _show(results, pass_score, console)


def _facts(subject: Subject, recipe: Recipe) -> dict[str, Any]:
    """What the figures depend on."""
    if recipe.is_diffusion:
        decoding = recipe.val_denoising.over(recipe.denoising).model_dump(include={"steps", "guidance", "noise_level"})
    else:
        decoding = recipe.validation.model_dump(include={"temperature", "top_k", "top_p"})
        decoding["max_response_length"] = recipe.sampling.max_response_length
    return {
        "model": str(subject.checkpoint.path) if subject.checkpoint else recipe.model.path,
        "adapter": None if subject.checkpoint else recipe.lora.adapter,
        "step": subject.checkpoint.step if subject.checkpoint else None,
        "n": recipe.validation.n,
        **decoding,
        "seed": recipe.val_denoising.seed if recipe.is_diffusion else recipe.seed,
    }


def _show(results: Mapping[str, Results], pass_score: float | None, console: Console) -> None:
    for source, its in results.items():
        counts, *figures = its.lines()
        console.print(f"\n{excerpt(source)}: {counts}", style="bold")
        for line in figures:
            console.print(f"  {line}")
    rule = "its acc, or else its score, is 1" if pass_score is None else f"its score is {pass_score:g}"
    console.print(f"\nIntervals are {CONFIDENCE:.0%}, over problems. A response passes if {rule} or more.")
