"""Whether a picture shows the wanted text, as read by the judge. This is VeRL-Omni's `compute_score_ocr`."""

import os
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from covey.rewards.images import chat, texts
from covey.rewards.images.frames import Pixels, frames

SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
INSTRUCTION = "Please output only the text content from the image without any additional descriptions or formatting."
_SAMPLING = {"temperature": (float, 0.7), "top_p": (float, 0.8), "max_tokens": (int, 4096), "seed": (int, None)}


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
    temperature: float | None = None,
    top_p: float | None = None,
    max_tokens: int | None = None,
    seed: int | None = None,
) -> dict[str, float | str]:
    wanted = texts.target(ground_truth, prompt)
    pictures = frames(solution_image, texts.OCR_FRAME_INTERVAL, extra_info)
    chats = [[SYSTEM, question] for question in await chat.questions(pictures, INSTRUCTION)]
    options = sampling({"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens, "seed": seed})
    replies = await chat.ask(reward_router_address, model_name, chats, options, timeout)
    scores = [texts.likeness(texts.without_white_space(reply), wanted) for reply in replies]
    return {"score": fmean(scores), "genrm_response": replies[-1]}


def sampling(options: Mapping[str, Any]) -> dict[str, float]:
    """Each value comes from the options, or else from its `GENRM_OCR_` variable, or else is the default."""
    chosen = {}
    for name, (kind, default) in _SAMPLING.items():
        origin, value = f"the option `{name}`", options.get(name)
        if value is None:
            origin = f"GENRM_OCR_{name.upper()}"
            value = os.environ.get(origin) or default
        try:
            if value is not None:
                chosen[name] = kind(value)
        except (TypeError, ValueError):
            raise ValueError(f"{origin} should be a {'whole ' * (kind is int)}number, but is {value!r:.40}") from None
    return chosen
