"""The scorer role: one call of a reward function for each sample."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Generic

from covey.errors import UserError
from covey.recipe.settings import RewardSettings
from covey.rewards import rules
from covey.rewards.pool import Pool
from covey.types import Failure, Group, Row, Score, T

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 30
GIVEN_IN_PYTHON = "<python>"  # how a recipe records a function that it cannot name
SINGLE_TURN = {"num_turns": 2, "tool_rewards": [], "turn_scores": []}  # verl counts the prompt as a turn


class FunctionScorer(Generic[T]):
    def __init__(
        self, settings: RewardSettings, solution: Callable[[T], str], function: Callable[..., Any] | None = None
    ) -> None:
        """`function` takes the place of the one in the settings. With neither, the built-in rules score."""
        own = function or settings.function
        if isinstance(own, str) and own.startswith(GIVEN_IN_PYTHON):
            raise UserError(
                f"This recipe's reward, {own}, was given to covey.train() as a function. "
                "Give it again, or set reward.function to file.py:name."
            )
        options = settings.options if own else {"gsm8k_rule": settings.gsm8k_rule}
        self._pool = Pool(own or rules.compute_score, options, settings.workers, settings.concurrency, settings.timeout)
        self._solution = solution
        self._retries = settings.retries
        self._turn_info = SINGLE_TURN if settings.add_turn_info else {}

    async def score(self, group: Group[T]) -> list[Score | Failure]:
        row = group.draw.row
        return await asyncio.gather(*(self.score_solution(row, self._solution(sample)) for sample in group.samples))

    async def score_solution(self, row: Row, solution: str) -> Score | Failure:
        arguments = {
            "data_source": row.data_source,
            "solution_str": solution,
            "ground_truth": row.ground_truth,
            "extra_info": {**row.extra_info, **self._turn_info},
        }
        for attempt in range(self._retries + 1):
            if attempt:
                await asyncio.sleep(min(FIRST_RETRY_SECONDS * 4 ** (attempt - 1), LONGEST_RETRY_SECONDS))
            outcome = await asyncio.wrap_future(self._pool.submit(arguments))
            if not outcome.worth_retrying:
                break
        if outcome.problem:
            return Failure(outcome.problem + (f", on the last of {attempt + 1} tries" if attempt else ""))
        return Score(outcome.score, outcome.outputs)

    def close(self) -> None:
        self._pool.close()


def check_rules_apply(rows: Iterable[Row], gsm8k_rule: str) -> None:
    for row in rows:
        if row.data_source not in rules.SOURCES:
            raise UserError(
                f"{row.place}: no built-in reward fits the data_source {row.data_source!r}; there is one for "
                f"{' and one for '.join(rules.SOURCES)}. Set reward.function to your own, as file.py:name."
            )
        if not rules.compute_score(
            row.data_source, f"#### {rules.as_text(row.ground_truth)}", row.ground_truth, gsm8k_rule
        )["score"]:
            raise UserError(
                f"{row.place}: no response could be right, because reward_model.ground_truth is "
                f"{row.ground_truth!r:.80}. The reward for {row.data_source} needs a bare number, such as 1250."
            )
