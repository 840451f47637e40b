"""What an image of the bundled OCR recipe needs at the least. Only matrix products and convolutions count.

Nothing is recomputed, no old pass is run, and the adapter's own few per cent are left out.
"""

from collections.abc import Mapping
from typing import Any

from image_workload import JUDGE_TOKENS, NEGATIVE_LENGTH, NUM_TEMPLATE_TOKENS, Shape

GROUP_SIZE, STEPS, TRAINED_STEPS = 16, 10, 2  # the recipe's
PIXELS_PER_TOKEN = 16**2  # in the transformer and in the judge's vision tower, which then joins four into one
JUDGE_QUESTION_TOKENS = 40
VAE_OPERATIONS_PER_PIXEL = 2.8e12 / 512**2  # of Qwen-Image's own


def image_operations(shape: Shape, text_length: int) -> float:
    layers, num_patches = shape.transformer["num_layers"], shape.side**2 // PIXELS_PER_TOKEN
    width = shape.transformer["num_attention_heads"] * shape.transformer["attention_head_dim"]
    lengths = [num_patches + length for length in (text_length, NEGATIVE_LENGTH)]  # guidance takes two passes
    products = sum(layers * 24 * width**2 * length for length in lengths)
    attention = sum(layers * 4 * width * length**2 for length in lengths)
    forward, backward = products + attention, products + 2 * attention  # frozen weights need no gradient

    encoding = _language_model(shape.encoder, NUM_TEMPLATE_TOKENS + text_length) / GROUP_SIZE
    decoding = 0 if shape.vae else VAE_OPERATIONS_PER_PIXEL * shape.side**2
    judging = _vision_tower(shape.judge_vision, num_patches)
    judging += _language_model(shape.judge, num_patches // 4 + JUDGE_QUESTION_TOKENS + JUDGE_TOKENS)
    return STEPS * forward + TRAINED_STEPS * (forward + backward) + encoding + decoding + judging


def _language_model(config: Mapping[str, Any], num_tokens: int) -> float:
    """Over so few tokens, attention itself is negligible."""
    width, key_share = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    weights = 2 * width**2 * (1 + key_share) + 3 * width * config["intermediate_size"]
    return 2 * config["num_hidden_layers"] * weights * num_tokens


def _vision_tower(config: Mapping[str, Any], num_patches: int) -> int:
    width = config["hidden_size"]
    return 2 * config["depth"] * num_patches * width * (4 * width + 2 * config["intermediate_size"] + 2 * num_patches)
