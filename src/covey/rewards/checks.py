"""What the built-in rules need of a run: their options, and rows that they can score."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from covey.errors import UserError
from covey.extras import require
from covey.recipe.episodes import SandboxSettings
from covey.recipe.rewards import RewardSettings
from covey.rewards import exact_match, programs, rules
from covey.rewards.pool import default_num_workers
from covey.rewards.rules import Rule, Truth
from covey.tools.sandbox import run_code
from covey.tools.service import ServiceError
from covey.types import Row

logger = logging.getLogger(__name__)

NO_SANDBOX = SandboxSettings()


def rule_options(settings: RewardSettings, sandbox: SandboxSettings = NO_SANDBOX) -> dict[str, Any]:
    """For `rules.compute_score`."""
    share = programs.Sandbox(sandbox.url, sandbox.memory_mb, _requests_each(settings, sandbox)) if sandbox.url else None
    return {"gsm8k_rule": settings.gsm8k_rule, "math_rule": settings.math_rule, "sandbox": share}


def check_rules_apply(rows: Iterable[Row], settings: RewardSettings, sandbox: SandboxSettings = NO_SANDBOX) -> None:
    """Stop unless the built-in rules can score these rows, and warn of rows that have no usable truth."""
    by_source: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_source[row.data_source].append(row)
    for source, its_rows in by_source.items():
        try:
            rule = rules.rule_for(source)
        except NotImplementedError as error:
            raise UserError(
                f"{its_rows[0].place}: {error}. Set reward.function to your own, as file.py:name. For rows that have "
                "no data_source, data.default_source can name one of those."
            ) from None
        _require_packages(rule, source, settings.math_rule)
        match rule.truth:
            case Truth.NUMBER:
                _check_numbers(its_rows, settings.gsm8k_rule)
            case Truth.ANSWERS:
                _check_truths(its_rows, exact_match.accepted_answers, 'its answers, such as {"target": ["Oslo"]}')
            case Truth.TESTS:
                _check_truths(its_rows, programs.read_cases, 'its tests, such as {"inputs": ["1 2"], "outputs": ["3"]}')
                _check_sandbox(its_rows[0], settings, sandbox)
            case Truth.TEXT:
                _check_truths(its_rows, _is_expression, "its answer as text, such as '3/4'")


def _require_packages(rule: Rule, source: str, math_rule: str) -> None:
    if rule.reads_math_rule and math_rule == "math-verify":
        require("math_verify", "math", "reward.math_rule=math-verify")
    for package in rule.packages:
        require(package, "math", f"The reward for {source}")


def _check_numbers(rows: list[Row], gsm8k_rule: str) -> None:
    checked: set[str] = set()
    for row in rows:
        if (truth := rules.as_text(row.ground_truth)) in checked:
            continue
        if not rules.compute_score(row.data_source, f"#### {truth}", truth, gsm8k_rule)["score"]:
            raise UserError(
                f"{row.place}: no response could be right, because reward_model.ground_truth is "
                f"{row.ground_truth!r:.80}. The reward for {row.data_source} needs a bare number, such as 1250."
            )
        checked.add(truth)


def _check_truths(rows: list[Row], is_usable: Callable[[Any], object], wanted: str) -> None:
    """MATH itself has a few empty truths, so the rows are refused only if none of them is usable."""
    odd = [row for row in rows if not is_usable(row.ground_truth)]
    if not odd:
        return
    problem = (
        f"{len(odd):,} of {len(rows):,} {odd[0].data_source} rows have no usable reward_model.ground_truth; "
        f"the first is {odd[0].place}, with {odd[0].ground_truth!r:.80}."
    )
    if len(odd) == len(rows):
        raise UserError(f"{problem} Give each row {wanted}.")
    logger.warning(f"{problem} A right answer to them will score as a wrong one.")


def _is_expression(truth: Any) -> bool:
    if isinstance(truth, str):
        return bool(truth.strip())
    return isinstance(truth, int | float | Decimal) and truth == truth  # a table's gap is NaN


def _check_sandbox(row: Row, settings: RewardSettings, sandbox: SandboxSettings) -> None:
    need = f"{row.place}: the reward for {row.data_source} runs each response's code"
    if not sandbox.url:
        raise UserError(f"{need}, which covey never does itself. Set sandbox.url to your SandboxFusion service.")
    at_once = _requests_each(settings, sandbox)
    if not at_once or math.ceil(programs.MOST_TESTS / at_once) * programs.TEST_SECONDS >= settings.timeout:
        raise UserError(
            f"{need} on {programs.MOST_TESTS} tests of up to {programs.TEST_SECONDS} s, and each worker may run "
            f"{at_once} at once, so a slow program would outlast reward.timeout. Raise that or sandbox.concurrency, "
            "or lower reward.workers."
        )
    try:
        trial = run_code(sandbox.url, "pass", memory_mb=sandbox.memory_mb)
    except ServiceError as error:
        raise UserError(f"{need}, but {error}. Check sandbox.url, and that the service is up.") from None
    if trial.outcome != "finished":
        raise UserError(
            f"{need}, but an empty program {trial.outcome} at {sandbox.url}: {trial.stderr!r:.200}. "
            "Check the service, and sandbox.memory_mb."
        )


def _requests_each(settings: RewardSettings, sandbox: SandboxSettings) -> int:
    return sandbox.concurrency // (settings.workers or default_num_workers())
