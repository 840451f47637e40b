"""PickScore: a CLIP model that was tuned on which of two pictures people preferred for a prompt."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import transformers

from covey.paths import location
from covey.rewards.images import texts
from covey.rewards.images.frames import Pixels, frames

LOGIT_PER_POINT = 26  # which puts good pictures near 1


async def compute_score(
    data_source: str = "",
    solution_image: Pixels = None,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    device: str = "cpu",
    *,
    prompt: str = "",
    caption: str = "prompt",
    model: str = "yuvalkirstain/PickScore_v1",
    reward_router_address: str = "",
    reward_model_tokenizer: Any = None,
    model_name: str | None = None,
) -> dict[str, float]:
    """The last three are the judge's, which a wrapper may pass on with the rest. They are not used."""
    clip, processor = _load(model, device)
    inputs = processor(
        text=[texts.caption(ground_truth, prompt, caption)],
        images=frames(solution_image, 1, extra_info),
        truncation=True,
        max_length=clip.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    with torch.inference_mode():
        score = clip(**inputs.to(device)).logits_per_text.mean().item() / LOGIT_PER_POINT
    return {"score": score, "pickscore_raw": score}


@cache
def _load(model: str, device: str) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()  # a worker's output is logged line by line
    path = location(model)
    clip, report = transformers.CLIPModel.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{model} is not a whole CLIP model: it has no weights for {missing[0]}")
    return clip.to(device), transformers.CLIPProcessor.from_pretrained(path)
