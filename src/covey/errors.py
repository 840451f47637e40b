"""The failures that are told in a few lines, with no traceback."""

import re


class UserError(Exception):
    """A mistake in the settings, data, model or reward. The message names the cause and the fix."""


class RunError(Exception):
    """The run cannot go on, or would train wrongly if it did."""


class WorkerError(RunError):
    """A worker has died, stalled or raised, and all of them have been ended. New ones might get further."""


def gist(error: BaseException) -> str:
    """It is cut only between lines, since half a secret would not be recognised as one."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def printable(text: str) -> str:
    """Messages quote data and model output, which must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
