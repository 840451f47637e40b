"""DAPO's rule: the last `Answer:` line, without its units and markup, is the same text as the truth.

Published scores depend on its quirks, and on the order of its steps, so neither may be improved.
"""

import re

from covey.data.boxes import last_box

NO_ANSWER = "[INVALID]"  # what `pred` is then
LINE_WINDOW, BOX_WINDOW = 300, 100  # how many of a response's last characters are searched for each

_RESPELLINGS = (
    ("an ", ""),
    ("a ", ""),
    (".$", "$"),
    ("\\$", ""),
    ("\\ ", ""),
    (" ", ""),
    ("mbox", "text"),
    (",\\text{and}", ","),
    ("\\text{and}", ","),
    ("\\text{m}", "\\text{}"),
)
_UNITS_AND_MARKUP = r"""
    square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm
    pounds meters meals edges students childrentickets multiples \text{s} \text{.} \text{}^2 \text{}^3 \text{}
    \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots
"""


def judge(response: str, truth: str) -> tuple[str | None, bool]:
    """The answer that was found, and whether it is right."""
    if (line := answer_line(response)) is None:
        return judge_box(response, truth)
    answer = normalize(line)
    return answer, answer == normalize(truth)


def judge_box(response: str, truth: str) -> tuple[str | None, bool]:
    """Neither side is normalised."""
    box = last_box(response[-BOX_WINDOW:])
    return box, box == truth


def answer_line(response: str) -> str | None:
    lines = re.findall(r"answer\s*:\s*(.+)", response[-LINE_WINDOW:], re.IGNORECASE)
    return lines[-1] if lines else None


def normalize(text: str) -> str:
    text = text.rpartition("=")[2]
    for old, new in _RESPELLINGS:
        text = text.replace(old, new)
    for noise in _UNITS_AND_MARKUP.split():
        text = text.replace(noise, "")

    if formula := re.search(r"\$.*?\$", text):
        text = formula[0]
    for command in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{command}\{{(.*?)\}}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text)
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text).replace("$", "")

    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()
