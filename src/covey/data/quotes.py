"""The text that a prompt puts in quotes, which a picture of it should show."""

import re

# A word processor curls quotes, in its language's way, and a later edit may leave one of a pair straight.
_QUOTED = (re.compile(r'"([^"]*)"'), re.compile(r"“([^“”]*)”"), re.compile(r'["“”„‟«»]([^"“”„‟«»]*)["“”«»]'))
_STRAIGHT = str.maketrans("\u2018\u2019“”„", '\'\'"""')


def first_quoted(prompt: str) -> str | None:
    return next((found[1] for pattern in _QUOTED if (found := pattern.search(prompt))), None)


def straightened(text: str) -> str:
    return text.translate(_STRAIGHT)
