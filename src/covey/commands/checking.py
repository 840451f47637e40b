"""`covey check`: all that can be known of a run without its weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from covey import assemble
from covey.commands.functions import step_function
from covey.recipe import Recipe
from covey.run import resume
from covey.run.console import Console
from covey.run.storage import Checkpoint

logger = logging.getLogger(__name__)


def check(recipe: Recipe) -> None:
    with Console().attached(), checked(recipe):
        logger.info("The recipe is ready to train.")


@contextmanager
def checked(recipe: Recipe) -> Iterator[tuple[assemble.Preparation, Checkpoint | None]]:
    """Report on the run, and give it with the checkpoint that it would go on from."""
    step_function(recipe)
    resume.check_not_verls(recipe)
    recipe, start = resume.find_start(recipe)
    with assemble.prepare(recipe) as preparation:
        if start:
            resume.describe_start(recipe, start, preparation.plan.num_steps)
        preparation.report()
        yield preparation, start
