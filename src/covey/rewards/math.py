"""MATH's test of equality: two answers are the same if they are the same text once their LaTeX is tidied.

Published scores depend on its quirks, and on the order of its steps, so neither may be improved.
"""

import re

_UNIT = "\\text{ "
_RESPELLINGS = (("\n", ""), ("\\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac"))
_DECORATIONS = ("\\left", "\\right", "^{\\circ}", "^\\circ", "\\$")
_INTEGER = r"(0|-?[1-9][0-9]*)"


def are_equal(answer: str, truth: str) -> bool:
    tidied = _normalize(answer), _normalize(truth)
    return answer == truth if None in tidied else tidied[0] == tidied[1]


def _normalize(text: str) -> str | None:
    """None if the text has two units, or a root or fraction of nothing."""
    for old, new in _RESPELLINGS:
        text = text.replace(old, new)
    for decoration in _DECORATIONS:
        text = text.replace(decoration, "")

    text, _, unit = text.partition(_UNIT)
    if _UNIT in unit:
        return None
    text = re.sub(r"(?<![^ {])\.", "0.", text.replace("\\%", ""))

    if assignment := re.fullmatch(r"[^=]{0,2}=([^=]*)", text):
        text = assignment[1]

    if re.search(r"\\sqrt(\\sqrt|$)", text):
        return None
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    if re.search(r"\\frac(\\frac|$)", text):
        return None
    text = re.sub(r"\\frac([^{])([^{])", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\\frac([^{])(?=\{)", r"\\frac{\1}", text)

    ratio = re.fullmatch(f"{_INTEGER}/{_INTEGER}", "1/2" if text == "0.5" else text)
    return ratio.expand(r"\\frac{\1}{\2}") if ratio else text
