"""Judging by the math-verify package, which compares answers by value.

Left to itself, the package answers "wrong" when it crashes or runs out of time. Here both raise. It keeps time with
`signal.alarm`, so it must run on the main thread.
"""

import re

from covey.data.boxes import BRACED, boxed_answer
from covey.rewards import dapo

STEP_SECONDS = 5  # for each parse and each comparison
LONGEST_ANSWER = 300  # in characters; parsing a runaway one takes seconds


def excerpt(response: str) -> str:
    """The short part that holds the answer. On a long, repetitive text, the package's own search never ends."""
    if (box := boxed_answer(response)) is not None:
        return _boxed(box) if len(box) <= LONGEST_ANSWER else ""
    line = dapo.answer_line(response)
    if line and "\\" in line and not re.search(r"\$|\\[(\[]", line):
        return _boxed(line)  # LaTeX is only read between delimiters, so `Answer: 2\sqrt{3}` would pass for 2
    return response[-LONGEST_ANSWER:]


def judge(text: str, truth: str, seconds: int = STEP_SECONDS) -> tuple[str | None, bool]:
    """The answer that was found, and whether it is right."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException

    latex, plain = LatexExtractionConfig(), ExprExtractionConfig()
    try:
        expected = parse(_boxed(truth), [latex], parsing_timeout=seconds, raise_on_error=True)
        if truth.strip() and not expected:  # MATH has a few empty truths, which start-up warns of
            raise ValueError(f"math-verify finds no answer in the truth {truth!r:.80}")
        found = parse(text, [plain, latex], parsing_timeout=seconds, raise_on_error=True)
        right = verify(expected, found, timeout_seconds=seconds, raise_on_error=True)
    except TimeoutException:  # not an Exception, so it would end the scoring process
        raise TimeoutError(f"math-verify ran past {seconds} s") from None
    return (str(found[-1]) if found else None), right


def _boxed(answer: str) -> str:
    return BRACED + answer + "}"
