"""Answers in LaTeX boxes, as in MATH's solutions and in responses. Finding one takes linear time on any text."""

import re

BRACED, BARE = "\\boxed{", "\\boxed "

_BRACE = re.compile(r"[{}]")


def last_box(text: str, opening: str = BRACED) -> str | None:
    """What the last box holds. If that one is never closed, an earlier one does not stand in for it."""
    _, found, rest = text.rpartition(opening)
    if found:
        depth = 1
        for brace in _BRACE.finditer(rest):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return rest[: brace.start()]
    return None


def boxed_answer(text: str) -> str | None:
    r"""MATH also writes `$\boxed 7$`. As in verl, that form wins wherever it occurs."""
    _, found, rest = text.rpartition(BARE)
    return rest.partition("$")[0] if found else last_box(text)
