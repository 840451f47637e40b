"""The text that a picture is held against, and how near a transcription comes to it."""

from typing import Any

from rapidfuzz.distance import Levenshtein

from covey.data.quotes import first_quoted, straightened
from covey.rewards.rules import as_text

OCR_FRAME_INTERVAL = 4


def target(ground_truth: Any, prompt: str) -> str:
    """What the picture should say: the row's truth, or without one the first text that the prompt quotes."""
    return _text(ground_truth) or (first_quoted(prompt) or "").strip()


def caption(ground_truth: Any, prompt: str, source: str) -> str:
    """What the picture should show. A caller that passes only VeRL-Omni's arguments gives no prompt."""
    if source not in ("prompt", "ground_truth"):
        raise ValueError(f"the option `caption` should be prompt or ground_truth, but is {source!r}")
    if not (text := (source == "prompt" and prompt) or _text(ground_truth)):
        raise ValueError("there is no caption, because reward_model.ground_truth is not text")
    return text


def likeness(transcription: str, wanted: str) -> float:
    """1 if the wanted text is in it. Otherwise each edit between the two costs one wanted character's share."""
    read, wanted = straightened(transcription).lower(), straightened(without_white_space(wanted)).lower()
    if not wanted:
        return float(not read)
    return 1.0 if wanted in read else max(0.0, 1 - Levenshtein.distance(read, wanted) / len(wanted))


def without_white_space(text: str) -> str:
    return "".join(text.split())


def _text(ground_truth: Any) -> str:
    is_text = isinstance(ground_truth, str | int | float) and ground_truth == ground_truth  # a table's gap is NaN
    return as_text(ground_truth).strip() if is_text else ""
