"""The settings for scoring."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.recipe.section import Section


class RewardPart(Section):
    function: str
    weight: float = 1.0
    options: dict[str, Any] = {}


class RewardSettings(Section):
    function: str | None = None
    """Yours, as `file.py:name` or `package.module:name`, or one for [images](diffusion.md). Else, a rule."""
    options: dict[str, Any] = {}
    """Extra keyword arguments for the function."""
    parts: dict[str, RewardPart] = {}
    """For images, a weighted sum in its place: by name, each part's `function`, `weight` and `options`."""
    gsm8k_rule: Literal["strict", "lenient"] = "strict"
    """`strict` is verl's rule, for comparing with published figures. `lenient` finds more answers."""
    math_rule: Literal["strict", "math-verify"] = "strict"
    """For MATH and DAPO rows. `strict` is verl's rule for each. `math-verify` lets that package judge."""
    overlong_tokens: NonNegativeInt = 0
    """DAPO's length penalty grows from 0 over this many last tokens before the limit. 0 is off."""
    overlong_penalty: NonNegativeFloat = 1.0
    """What it takes off the reward at the limit."""
    overlong_limit: PositiveInt | None = None
    """That limit. By default, `sampling.max_response_length`."""
    add_turn_info: bool = False
    """Add `num_turns`, `tool_rewards` and `turn_scores` to `extra_info`, as verl does."""
    keep_special_tokens: bool = False
    """Leave special tokens in the scored text, except the end token and padding."""
    timeout: PositiveFloat = 60.0
    """Seconds that one call may run. Waiting for a worker does not count."""
    retries: NonNegativeInt = 2
    """Further tries after a call raises an error or its worker dies."""
    on_failure: Literal["stop", "skip"] = "stop"
    """When a response cannot be scored: stop the run, or leave the response out and count it."""
    workers: PositiveInt | None = None
    """Scoring processes. By default, half the cores, and at most 8."""
    concurrency: PositiveInt = 16
    """Calls of an async function that each worker runs at once."""


class RewardModelSettings(Section):
    path: str | None = None
    """A [classifier](rewards.md#a-classifier) that scores in place of the rules. For one that writes, see `judge`."""
    chat_template: str | None = None
    """Jinja text to use in place of its own."""
    max_length: PositiveInt | None = None
    """Of a prompt and its response, in its own tokens. By default, its context."""
    truncate: bool = False
    """Cut the start off a longer conversation. Otherwise that response cannot be scored."""
