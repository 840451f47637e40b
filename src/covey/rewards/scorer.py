"""The scorer role: one call of a reward function for each sample."""

import asyncio
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic

from covey.errors import UserError
from covey.recipe.episodes import SandboxSettings
from covey.recipe.rewards import RewardSettings
from covey.rewards import rules
from covey.rewards.calling import ADDRESS, MODEL_SCORE, bind_text
from covey.rewards.checks import NO_SANDBOX, rule_options
from covey.rewards.pool import Pool
from covey.types import Failure, Group, Row, Score, T

logger = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 30
GIVEN_IN_PYTHON = "<python>"  # how a recipe records a function that it cannot name
SINGLE_TURN = {"num_turns": 2, "tool_rewards": [], "turn_scores": []}  # verl counts the prompt as a turn

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 200, 2


class FunctionScorer(Generic[T]):
    def __init__(
        self,
        settings: RewardSettings,
        solution: Callable[[T], str],
        function: Callable[..., Any] | None = None,
        wait: bool = True,
        *,
        episode_info: Callable[[T], Mapping[str, Any] | None] = lambda _: None,
        sandbox: SandboxSettings = NO_SANDBOX,
        judge: Mapping[str, Any] | None = None,
        has_reward_model: bool = False,
    ) -> None:
        """`function` takes the place of the one in the settings. With neither, the built-in rules score.

        Args:
            wait: as for `Pool`.
            episode_info: what a sample adds to its row's `extra_info`.
            judge: the arguments that tell a function of the judge.
            has_reward_model: whether each call will come with that model's score.
        """
        own = function or settings.function
        check_is_at_hand(own)
        options = settings.options if own else rule_options(settings, sandbox)
        limits = settings.workers, settings.concurrency, settings.timeout
        bind = partial(bind_text, judge or {}, has_reward_model)
        self._pool = Pool(own or rules.compute_score, options, *limits, bind, wait)
        self._solution, self._episode_info = solution, episode_info
        self._retries, self._has_judge = settings.retries, bool(judge)
        self._turn_info = SINGLE_TURN if settings.add_turn_info else {}

    def wait_until_ready(self) -> None:
        self._pool.wait_until_ready()
        if self._has_judge:
            warn_unless_judge_is_asked([self._pool])

    def takes(self, argument: str) -> bool:
        return self._pool.takes(argument)

    async def score(self, group: Group[T], model_scores: Sequence[float] = ()) -> list[Score | Failure]:
        solutions, infos = list(map(self._solution, group.samples)), list(map(self._episode_info, group.samples))
        return await self.score_solutions(group.draw.row, solutions, infos, model_scores)

    async def score_solution(self, row: Row, solution: str) -> Score | Failure:
        return (await self.score_solutions(row, [solution]))[0]

    async def score_solutions(
        self,
        row: Row,
        solutions: Sequence[str],
        infos: Sequence[Mapping[str, Any] | None] = (),
        model_scores: Sequence[float] = (),
    ) -> list[Score | Failure]:
        extra_info = {**row.extra_info, **self._turn_info}
        shared = {"data_source": row.data_source, "ground_truth": row.ground_truth, "extra_info": extra_info}
        calls = [{**shared, "solution_str": text} for text in solutions]
        for call, info in zip(calls, infos, strict=False):
            if info:
                call["extra_info"] = {**extra_info, **info}
        for call, score in zip(calls, model_scores, strict=False):
            call[MODEL_SCORE] = score
        return await _score_all(self._pool, calls, self._retries)

    def close(self) -> None:
        self._pool.close()


async def score_with_retries(pool: Pool, arguments: dict[str, Any], retries: int) -> Score | Failure:
    return (await _score_all(pool, [arguments], retries))[0]


async def _score_all(pool: Pool, calls: Sequence[dict[str, Any]], retries: int) -> list[Score | Failure]:
    results: dict[int, Score | Failure] = {}
    left = list(range(len(calls)))
    for attempt in range(retries + 1):
        if not left:
            break
        if attempt:
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 4 ** (attempt - 1), LONGEST_RETRY_SECONDS))
        outcomes = dict(zip(left, await asyncio.wrap_future(pool.submit([calls[i] for i in left])), strict=True))
        tries = f", on the last of {attempt + 1} tries" if attempt else ""
        for index, outcome in outcomes.items():
            if outcome.problem:
                results[index] = Failure(outcome.problem + tries, _given(calls[index]))
            else:
                results[index] = Score(outcome.score, outcome.outputs)
        left = [index for index, outcome in outcomes.items() if outcome.worth_retrying]
    return list(results.values())


def _given(arguments: Mapping[str, Any]) -> str:
    names = [name for name in ("solution_str", "ground_truth") if name in arguments]
    return " and ".join(f"{name}={_BRIEF.repr(arguments[name])}" for name in names)


def warn_unless_judge_is_asked(pools: Sequence[Pool]) -> None:
    if not any(pool.takes(ADDRESS) for pool in pools):
        logger.warning(
            f"The judge's settings have no effect, because the reward function does not take {ADDRESS}. "
            "Add that argument and ask the judge there, or unset judge.model and judge.url."
        )


def check_is_at_hand(function: str | Callable[..., Any] | None) -> None:
    if isinstance(function, str) and function.startswith(GIVEN_IN_PYTHON):
        raise UserError(
            f"This recipe's reward, {function}, was given to covey.train() as a function. "
            "Give it again, or set reward.function to file.py:name."
        )
