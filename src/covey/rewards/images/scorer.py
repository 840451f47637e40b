"""The scorer role for images: one reward, or a weighted sum of several, each with worker processes of its own."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic

from torch import Tensor

from covey.errors import UserError
from covey.extras import require
from covey.recipe.diffusion import JudgeSettings
from covey.recipe.rewards import RewardPart, RewardSettings
from covey.rewards.address import check_url, judge_arguments
from covey.rewards.images import ASK_THE_JUDGE, BUILT_IN, calling
from covey.rewards.pool import Pool
from covey.rewards.scorer import check_is_at_hand, score_with_retries, warn_unless_judge_is_asked
from covey.types import Failure, Group, Row, Score, T

# Of reward.timeout. A request that gives up by itself is tried again, and costs neither its worker nor its batch.
JUDGE_TIME_SHARE = 0.9
_CHOICES = f"one of {', '.join(BUILT_IN)}, or your own as file.py:name"


class ImageScorer(Generic[T]):
    def __init__(
        self,
        settings: RewardSettings,
        judge: JudgeSettings,
        pixels: Callable[[T], Tensor],
        function: Callable[..., Any] | None = None,
    ) -> None:
        """`function` takes the place of the settings' function or parts. A judge that is used has its `url` set."""
        self._pixels, self._retries = pixels, settings.retries
        self._parts = {} if function else settings.parts
        self._pools: list[Pool] = []
        with ExitStack() as stack:
            for key, part in self._parts.items():
                try:
                    self._pools.append(
                        stack.enter_context(closing(_pool(part.function, part.options, settings, judge)))
                    )
                except UserError as error:
                    raise UserError(f"reward.parts.{key}: {error}") from None
            if not self._parts:
                whole = function or settings.function
                assert whole, "check_rows refuses a run with no reward"
                self._pools.append(stack.enter_context(closing(_pool(whole, settings.options, settings, judge))))
            self._stack = stack.pop_all()
        if judge.url and (function or may_ask_judge(settings)):
            warn_unless_judge_is_asked(self._pools)

    async def score(self, group: Group[T]) -> list[Score | Failure]:
        row = group.draw.row
        return await asyncio.gather(*(self.score_solution(row, self._pixels(sample)) for sample in group.samples))

    async def score_solution(self, row: Row, pixels: Tensor) -> Score | Failure:
        arguments = {
            "data_source": row.data_source,
            "solution_image": pixels.numpy(),
            "ground_truth": row.ground_truth,
            "extra_info": row.extra_info,
            "prompt": _user_text(row),
        }
        results = await asyncio.gather(*(score_with_retries(pool, arguments, self._retries) for pool in self._pools))
        return _weighted_sum(self._parts, results) if self._parts else results[0]

    def close(self) -> None:
        self._stack.close()


def _pool(
    function: str | Callable[..., Any], options: Mapping[str, Any], settings: RewardSettings, judge: JudgeSettings
) -> Pool:
    check_is_at_hand(function)
    num_workers, concurrency, timeout = settings.workers, settings.concurrency, settings.timeout
    if not (isinstance(function, str) and function in BUILT_IN):
        about = judge_arguments(judge.url, judge.model)
        return Pool(function, options, num_workers, concurrency, timeout, partial(calling.bind_own, about))
    if function in ASK_THE_JUDGE:
        told = {"reward_router_address": judge.url, "model_name": judge.model, "timeout": JUDGE_TIME_SHARE * timeout}
        return Pool(BUILT_IN[function], options, num_workers, concurrency, timeout, partial(calling.bind_judged, told))
    if function == "pickscore":
        num_workers = num_workers or 1  # each holds 4 GB of weights
    return Pool(BUILT_IN[function], options, num_workers, 1, timeout, calling.bind_local)


def _weighted_sum(parts: Mapping[str, RewardPart], results: Iterable[Score | Failure]) -> Score | Failure:
    total, details = 0.0, dict[str, float | str]()
    for (key, part), result in zip(parts.items(), results, strict=True):
        if isinstance(result, Failure):
            return Failure(f"in reward.parts.{key}, {result.cause}")
        total += part.weight * result.value
        details[key] = result.value
        if "score" in result.details:  # a bare number's only detail is itself, as `acc`
            details.update({f"{key}/{name}": value for name, value in result.details.items() if name != "score"})
    return Score(total, details)


def _user_text(row: Row) -> str:
    contents = [message.get("content") for message in row.messages if message["role"] == "user"]
    content = contents[-1] if contents else None
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return str(content or "")


def may_ask_judge(settings: RewardSettings) -> bool:
    """A user's own function may."""
    functions = [part.function for part in settings.parts.values()] or [str(settings.function)]
    return any(function in ASK_THE_JUDGE or function not in BUILT_IN for function in functions)


def check_rows(rows: Iterable[Row], settings: RewardSettings, judge: JudgeSettings, has_function: bool) -> None:
    """Stop unless these rewards can score these rows."""
    for package in ("PIL", "rapidfuzz"):
        require(package, "diffusion", "Scoring images")
    if judge.url:
        check_url(judge.url)
    if has_function:
        return
    parts = {f"reward.parts.{key}.function": part for key, part in settings.parts.items()}
    if settings.function:
        parts = {"reward.function": RewardPart(function=settings.function, options=settings.options)}
    if not parts:
        raise UserError(f"A diffusion run needs a reward. Set reward.function to {_CHOICES}.")
    for setting, part in parts.items():
        _check_part(setting, part, judge)
    if any(part.function in ("ocr", "ocr_judge") for part in parts.values()):
        _check_targets(list(rows))


def _check_part(setting: str, part: RewardPart, judge: JudgeSettings) -> None:
    from covey.rewards.images import ocr_judge

    name = part.function
    if name not in BUILT_IN and name.isidentifier() and not (find_spec(name) or Path(f"{name}.py").exists()):
        raise UserError(f"{setting} is {name}, and there is no such reward. Set it to {_CHOICES}.")
    if name in ASK_THE_JUDGE and not (judge.model or judge.url):
        raise UserError(
            f"{setting} is {name}, which asks a judge. Set judge.model to a vision-language model for covey to serve, "
            "or judge.url to your own server."
        )
    if name == "ocr":
        for package in ("rapidocr", "onnxruntime"):
            require(package, "ocr", "The ocr reward")
    if name == "ocr_judge":
        try:
            ocr_judge.sampling(part.options)
        except ValueError as error:
            raise UserError(f"Cannot use the ocr_judge reward: {error}.") from None


def _check_targets(rows: list[Row]) -> None:
    from covey.rewards.images import texts

    if odd := [row for row in rows if not texts.target(row.ground_truth, _user_text(row))]:
        raise UserError(
            f"{odd[0].place} has no text for an OCR reward to look for ({len(odd):,} of {len(rows):,} rows have none). "
            'Give it as reward_model.ground_truth, or "quote" it in the prompt.'
        )
