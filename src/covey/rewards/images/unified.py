"""A UnifiedReward judge's marks for alignment, coherence and style."""

import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from covey.rewards.images import chat, texts
from covey.rewards.images.frames import Pixels, frames

ASPECTS = ("alignment", "coherence", "style")
LOWEST, HIGHEST = 1, 5
INSTRUCTION = """\
This image was generated from the caption below. Rate it from 1 to 5 in three respects.
- Alignment Score: whether it shows what the caption describes.
- Coherence Score: whether it makes sense, with no artefacts or malformed objects.
- Style Score: how good it looks, whatever the caption says.

Answer in this form:

Alignment Score (1-5): X
Coherence Score (1-5): Y
Style Score (1-5): Z

Text Caption: [{caption}]"""
_SAMPLING = {"temperature": 0.0, "top_p": 1.0, "max_tokens": 512}


async def compute_score(
    data_source: str = "",
    solution_image: Pixels = None,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    reward_router_address: str = "",
    reward_model_tokenizer: Any = None,
    model_name: str | None = None,
    *,
    prompt: str = "",
    timeout: float = chat.DEFAULT_SECONDS,
    caption: str = "prompt",
    instruction: str = INSTRUCTION,
) -> dict[str, float | str]:
    text = instruction.replace("{caption}", texts.caption(ground_truth, prompt, caption))
    chats = [[question] for question in await chat.questions(frames(solution_image, 1, extra_info), text)]
    replies = await chat.ask(reward_router_address, model_name, chats, _SAMPLING, timeout)
    marks = {aspect: fmean(_mark(reply, aspect) for reply in replies) for aspect in ASPECTS}
    mean = fmean(marks.values())
    return {"score": (mean - LOWEST) / (HIGHEST - LOWEST), "raw_score": mean, **marks, "response": replies[-1]}


def _mark(reply: str, aspect: str) -> float:
    found = re.findall(rf"{aspect} score(?: ?\(1-5\))?[ *]*:[\s*]*(\d+(?:\.\d+)?)", reply, re.IGNORECASE)
    if not (found and LOWEST <= float(found[-1]) <= HIGHEST):
        raise chat.JudgeError(f"the judge gave no {aspect} score from {LOWEST} to {HIGHEST} in {reply!r:.200}")
    return float(found[-1])
