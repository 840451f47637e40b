"""What scores a text run's responses."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from covey.assemble import judging
from covey.data.rows import Dataset
from covey.errors import UserError
from covey.judge.classifier import Classifier
from covey.judge.footprints import classifier_bytes, judge_bytes
from covey.judge.model import Judge
from covey.judge.scorer import ClassifierScorer
from covey.judge.server import JudgeServer
from covey.protocols import Scorer, Visitor
from covey.ranks import Place
from covey.recipe import Recipe
from covey.rewards.address import check_url, judge_arguments
from covey.rewards.checks import check_rules_apply
from covey.rewards.length import LengthPenalized, overlong_penalty
from covey.rewards.scorer import FunctionScorer
from covey.run.console import excerpt
from covey.text.samples import TextSample
from covey.training import memory
from covey.types import Failure, Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    recipe: Recipe
    function: FunctionScorer[TextSample] | None  # none if a reward model scores alone
    reward_model: ClassifierScorer | None
    judge: JudgeServer | None
    lacks_answers: bool  # the user's own function has rows to score, and none has an answer

    def wait_until_ready(self) -> None:
        if self.function:
            self.function.wait_until_ready()
            if self.lacks_answers and self.function.takes("ground_truth"):
                logger.warning(
                    "No row has an answer, so the reward function's ground_truth is always None. If a column has the "
                    "answers, name it in data.answer_key."
                )

    def report(self, row: Row) -> None:
        """What `covey check` shows."""
        if self.reward_model or self.judge:
            self._report_models()
            return
        assert self.function
        marker = "" if self.recipe.reward.function else "#### "  # GSM8K's rule needs it
        trial = "I do not know." if row.ground_truth is None else f"{marker}{row.ground_truth}"
        result = asyncio.run(self.function.score_solution(row, trial))
        if isinstance(result, Failure):
            raise UserError(f"The reward function failed on the response {trial!r} to {row.place}: {result.cause}.")
        logger.info(f"The response {excerpt(trial)!r} would score {result.value:g}.")
        if self.recipe.reward.function and row.ground_truth is not None and result.value <= 0:
            logger.warning(
                "That is the row's own answer. Unless the reward asks for a format, check how it compares: its "
                f"ground_truth is the {type(row.ground_truth).__name__} {excerpt(repr(row.ground_truth))}."
            )

    def load(self, place: Place) -> None:
        """Its models, into this process, once everything that stays on the device is there."""
        if self.reward_model:
            self.reward_model.attach(judging.load_classifier(self.recipe, self.reward_model.classifier, place))
        if self.judge:
            self.judge.attach(judging.load_judge(self.recipe, self.judge.judge, place))

    def visitors(self) -> list[Visitor]:
        return [visitor for visitor in (self.reward_model, self.judge) if visitor]

    def scorer(self) -> Scorer[TextSample]:
        settings, scorer = self.recipe.reward, self.reward_model or self.function
        assert scorer
        if not settings.overlong_tokens:
            return scorer
        limit = settings.overlong_limit or self.recipe.sampling.max_response_length
        penalty = partial(
            overlong_penalty, limit=limit, num_tokens=settings.overlong_tokens, at_limit=settings.overlong_penalty
        )
        return LengthPenalized(scorer, lambda sample: penalty(len(sample.response_ids)))

    def _report_models(self) -> None:
        dtype, sizes = memory.possible_dtypes(self.recipe)[0], {}
        if self.reward_model:
            sizes["reward model"] = classifier_bytes(self.reward_model.classifier, dtype)
        if self.judge:
            sizes["judge"] = judge_bytes(self.recipe, self.judge.judge, dtype)
        for what, size in sizes.items():
            logger.info(f"In {str(dtype)[6:]}, the {what} takes about {size / memory.GIB:.1f} GiB while it scores.")
        logger.info(f"The reward was not tried, because that needs the weights of the {' and the '.join(sizes)}.")


@contextmanager
def prepare_scoring(recipe: Recipe, dataset: Dataset, reward: Callable[..., Any] | None) -> Iterator[Scoring]:
    """Its processes start in the background. No weights are read."""
    rows, is_own = [*dataset.train, *dataset.validation], bool(reward or recipe.reward.function)
    classifier = Classifier(recipe) if recipe.reward_model.path else None
    if classifier:
        _check_rows(classifier, rows)
        _warn_of_length(classifier, recipe)
    elif not is_own:
        check_rules_apply(rows, recipe.reward, recipe.sandbox)
    if recipe.judge.url:
        check_url(recipe.judge.url)
    serves = is_own and recipe.judge.is_served  # nothing else would ask it
    with ExitStack() as stack:
        judge = stack.enter_context(closing(JudgeServer(Judge(recipe)))) if serves else None
        function = None
        if is_own or not classifier:
            url = judge.url if judge else recipe.judge.url
            function = stack.enter_context(closing(_function_scorer(recipe, reward, url if is_own else None)))
        reward_model = stack.enter_context(closing(ClassifierScorer(classifier, function))) if classifier else None
        lacks_answers = is_own and bool(rows) and all(row.ground_truth is None for row in rows)
        yield Scoring(recipe, function, reward_model, judge, lacks_answers)


def _function_scorer(recipe: Recipe, reward: Callable[..., Any] | None, url: str | None) -> FunctionScorer[TextSample]:
    return FunctionScorer(
        recipe.reward,
        attrgetter("text"),
        reward,
        wait=False,
        episode_info=_with_num_turns if recipe.reward.add_turn_info else attrgetter("reward_info"),
        sandbox=recipe.sandbox,
        judge=judge_arguments(url, recipe.judge.model),
        has_reward_model=bool(recipe.reward_model.path),
    )


def _with_num_turns(sample: TextSample) -> Mapping[str, Any]:
    return {"num_turns": sample.num_turns, **(sample.reward_info or {})}


def _check_rows(classifier: Classifier, rows: Sequence[Row]) -> None:
    """The template is tried once for each order of roles, which is what templates refuse."""
    if shown := next((row for row in rows if row.media), None):
        raise UserError(
            f"{shown.place} has {shown.media[0].kind} input, but reward_model.path reads only text. "
            "Score such rows with a reward.function, which may ask a judge.model."
        )
    examples: dict[tuple[str, ...], Row] = {}
    for row in rows:
        examples.setdefault(tuple(message["role"] for message in row.messages), row)
    for row in examples.values():
        if problem := classifier.template_problem(row.messages):
            raise UserError(f"{row.place}: {problem}. Fix the row, or set reward_model.chat_template.")


def _warn_of_length(classifier: Classifier, recipe: Recipe) -> None:
    longest = recipe.sampling.max_length or recipe.data.max_prompt_length + recipe.sampling.max_response_length
    if longest > classifier.max_length and not classifier.truncates:
        logger.warning(
            f"A prompt and its response may have {longest:,} tokens, and the reward model reads only "
            f"{classifier.max_length:,}, so such a response cannot be scored. Lower sampling.max_response_length, or "
            "set reward_model.truncate=true."
        )
