"""The built-in rewards, chosen by a row's `data_source`. Each is a function here, and an entry in `RULES`."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum, auto
from typing import Any, NamedTuple

from covey.data.boxes import boxed_answer, last_box
from covey.data.numbers import number_as_text
from covey.rewards import dapo, exact_match, geo3k, math, numbers, programs, symbolic

Outputs = dict[str, float | str]


class Attempt(NamedTuple):
    """A response, and all that a rule may go by."""

    response: str
    ground_truth: Any  # as the row has it
    extra_info: Mapping[str, Any] | None
    gsm8k_rule: str
    math_rule: str
    sandbox: programs.Sandbox | None

    @property
    def truth(self) -> str:
        return as_text(self.ground_truth)


class Truth(Enum):
    """What a rule needs as a row's ground truth. `checks.py` holds every row to it at start-up."""

    TEXT = auto()
    NUMBER = auto()
    ANSWERS = auto()
    TESTS = auto()


class Rule(NamedTuple):
    score: Callable[[Attempt], Outputs]
    truth: Truth = Truth.TEXT
    packages: Sequence[str] = ()  # of the math extra
    reads_math_rule: bool = False


def _outputs(answer: object, right: bool) -> Outputs:
    """`answer` is the one that was found, or None."""
    return {"score": float(right), "acc": float(right), "no_answer": float(answer is None)}


def _by_value(attempt: Attempt) -> tuple[str | None, bool]:
    return symbolic.judge(symbolic.excerpt(attempt.response), attempt.truth)


def _gsm8k(attempt: Attempt) -> Outputs:
    if attempt.gsm8k_rule == "lenient":
        number = numbers.final_number(attempt.response)
        return _outputs(number, number is not None and number == numbers.final_number(attempt.truth))
    answer = numbers.marked_answer(attempt.response)
    return _outputs(answer, answer == attempt.truth)


def _math(attempt: Attempt) -> Outputs:
    if attempt.math_rule == "math-verify":
        return _outputs(*_by_value(attempt))
    answer = boxed_answer(attempt.response)
    return _outputs(answer, answer is not None and math.are_equal(answer, attempt.truth))


def _dapo(attempt: Attempt) -> Outputs:
    is_by_value = attempt.math_rule == "math-verify"
    answer, right = _by_value(attempt) if is_by_value else dapo.judge(attempt.response, attempt.truth)
    pred = dapo.NO_ANSWER if answer is None else answer
    return {**_outputs(answer, right), "score": 1.0 if right else -1.0, "pred": pred}


def _numina(attempt: Attempt) -> Outputs:
    return _outputs(*_by_value(attempt))


def _geo3k(attempt: Attempt) -> Outputs:
    answer, well_formed = last_box(attempt.response), geo3k.is_well_formed(attempt.response)
    right = geo3k.is_right(answer, attempt.truth)
    score = geo3k.score(right, well_formed)
    # verl's `acc` is the whole score here, and curves are compared with verl's.
    own = {"score": score, "acc": score, "correct": float(right), "format": float(well_formed)}
    return {**_outputs(answer, right), **own}


def _mmk12(attempt: Attempt) -> Outputs:
    from covey.rewards import mmk12  # importing it needs the math extra

    outputs = mmk12.compute_score(attempt.response, attempt.ground_truth, attempt.extra_info)
    return {"acc": outputs.pop("accuracy"), **outputs}


def _search(attempt: Attempt) -> Outputs:
    answer, right = exact_match.judge(attempt.response, attempt.ground_truth)
    return {**_outputs(answer, right), "score": exact_match.score(attempt.response, right)}


def _program(attempt: Attempt) -> Outputs:
    if attempt.sandbox is None:
        raise ValueError("code is scored only through a SandboxFusion service, and no address was given for one")
    program, share = programs.find_program(attempt.response), 0.0
    if program is not None:
        share = programs.share_passed(program, programs.read_cases(attempt.ground_truth), attempt.sandbox)
    # As for geo3k, verl's `acc` is the whole score.
    return {"score": share, "acc": share, "correct": float(share == 1), "no_answer": float(program is None)}


def _lookup(attempt: Attempt) -> Outputs:
    answer = numbers.only_number(attempt.response)
    return _outputs(answer, answer == attempt.truth)


def _counting(attempt: Attempt) -> Outputs:
    return _lookup(attempt._replace(response=numbers.in_digits(attempt.response)))


RULES = {  # a final * stands for any ending
    "openai/gsm8k": Rule(_gsm8k, Truth.NUMBER),
    **dict.fromkeys(
        ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"),
        Rule(_math, reads_math_rule=True),
    ),
    **dict.fromkeys(("math", "math_dapo", "math_dapo_reasoning", "aime*"), Rule(_dapo, reads_math_rule=True)),
    "hiyouga/geometry3k": Rule(_geo3k, packages=geo3k.PACKAGES),
    "FanqingM/MMK12": Rule(_mmk12, packages=["math_verify"]),
    "numina_*": Rule(_numina, packages=["math_verify"]),
    "searchR1_*": Rule(_search, Truth.ANSWERS),
    **dict.fromkeys(("codecontests", "apps", "codeforces", "taco"), Rule(_program, Truth.TESTS)),
    "covey/lookup": Rule(_lookup, Truth.NUMBER),
    "covey/counting": Rule(_counting, Truth.NUMBER),
}


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    gsm8k_rule: str = "strict",
    math_rule: str = "strict",
    extra_info: Mapping[str, Any] | None = None,
    sandbox: programs.Sandbox | None = None,
) -> Outputs:
    return rule_for(data_source).score(Attempt(solution_str, ground_truth, extra_info, gsm8k_rule, math_rule, sandbox))


def rule_for(data_source: str) -> Rule:
    for pattern, rule in RULES.items():
        if data_source.startswith(pattern[:-1]) if pattern.endswith("*") else data_source == pattern:
            return rule
    raise NotImplementedError(
        f"no built-in reward fits the data_source {data_source!r}; there is one for each of {', '.join(RULES)}"
    )


def as_text(ground_truth: Any) -> str:
    if isinstance(ground_truth, int | float | Decimal) and not isinstance(ground_truth, bool):
        return number_as_text(ground_truth)
    return "" if ground_truth is None else str(ground_truth)
