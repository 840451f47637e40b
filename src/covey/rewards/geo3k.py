"""Geometry3K's rule: most of the score for the boxed answer, and the rest for thinking before giving it."""

from covey.data.boxes import BRACED

PACKAGES = ("mathruler", "pylatexenc")
FORMAT_SHARE = 0.1
LONGEST_ANSWER = 1000  # in characters; SymPy can take minutes over a runaway one


def is_right(answer: str | None, truth: str) -> bool:
    from mathruler.grader import grade_answer

    return answer is not None and len(answer) <= LONGEST_ANSWER and bool(grade_answer(answer.strip(), truth))


def is_well_formed(response: str) -> bool:
    r"""Whether it matches `<think>.*</think>.*\\boxed\{.*\}.*`, which as a regular expression takes cubic time."""
    after_thinking = response.partition("</think>")[2]
    return response.startswith("<think>") and "}" in after_thinking.partition(BRACED)[2]


def score(right: float, well_formed: float, format_share: float = FORMAT_SHARE) -> float:
    return (1 - format_share) * right + format_share * well_formed
