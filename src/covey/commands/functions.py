"""The step and the reward that a user gives in Python, or names in a recipe."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from covey.errors import UserError
from covey.functions import describe_error, load_function
from covey.loop import built_in_step
from covey.recipe import Recipe
from covey.rewards.scorer import GIVEN_IN_PYTHON
from covey.step import StepFunction


def naming(function: Callable[..., Any], argument: str, setting: str, recipe: Recipe) -> Recipe:
    """Record the function in the recipe, so that running that again cannot fall back on the built-in one."""
    if not callable(function):
        raise UserError(f"`{argument}` should be a function, but is {function!r}. To name a file, set {setting}.")
    name = f"{GIVEN_IN_PYTHON} {getattr(function, '__qualname__', type(function).__name__)}"
    section, key = setting.split(".")
    return recipe.model_copy(update={section: getattr(recipe, section).model_copy(update={key: name})})


def step_function(recipe: Recipe, given: StepFunction | None = None) -> StepFunction:
    name = recipe.train.step_function
    if not name or recipe.validation.only:
        return partial(built_in_step, recipe.train)
    if given is None and name.startswith(GIVEN_IN_PYTHON):
        raise UserError(
            f"This recipe's step, {name}, was given to covey.train() as a function. "
            "Give it again, or set train.step_function to file.py:name."
        )
    try:
        function = given or load_function(name)
        inspect.signature(function).bind("step")
    except Exception as error:  # loading runs the user's code
        raise UserError(f"Cannot use {name} as a function of one covey.Step: {describe_error(error)}.") from None
    if inspect.iscoroutinefunction(function):
        raise UserError(f"The step function {name} is async. Make it a plain one; its calls all block.")
    return function
