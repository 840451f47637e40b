"""The image benchmark's work: a Qwen-Image pipeline with random weights, and prompts as long as the OCR task's."""

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

VOCABULARY = 1000  # of made-up words. The encoder's own table is full size
# Multiples of 8 get compiled code of their own. Each step has both kinds, so the first warms up both.
TEXT_LENGTHS = (40, 47, 53, 60)
NUM_CLOSING_TOKENS = 5  # of the template, which a text's length includes


class Shape(NamedTuple):
    transformer: dict[str, Any]
    encoder: dict[str, Any]
    vision: dict[str, Any]  # the encoder's tower, which is loaded and never run
    vae: dict[str, Any]


def _rope(*sections: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections), "rope_theta": 1e6}}


SHAPES = {
    # Diffusers' defaults are Qwen-Image's own, and the encoder is Qwen2.5-VL-7B.
    "20b": Shape(
        {},
        {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "vocab_size": 152_064}
        | {"num_attention_heads": 28, "num_key_value_heads": 4, **_rope(16, 24, 24)},
        {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584},
        {},
    ),
    "tiny": Shape(
        {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
        | {"joint_attention_dim": 16, "axes_dims_rope": (8, 4, 4)},
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, **_rope(1, 1, 2)},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
        {"base_dim": 8, "dim_mult": [1] * 4, "num_res_blocks": 1},
    ),
}


def write_component(folder: Path, shape: Shape, name: str) -> None:
    """One of the three models. They are large, so each can be written by a process of its own."""
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if name == "transformer":
            model = diffusers.QwenImageTransformer2DModel(**shape.transformer)
        elif name == "vae":
            model = diffusers.AutoencoderKLQwenImage(**shape.vae)
        else:
            text = shape.encoder | {"bos_token_id": None, "eos_token_id": None}
            config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=shape.vision)
            model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.save_pretrained(folder / name, max_shard_size="2GB")
    print(f"Wrote the {name}: {sum(weight.numel() for weight in model.parameters()):,} parameters.", flush=True)


def write_the_rest(folder: Path) -> None:
    """A word or a mark is one token, which gives the template the 34 tokens that it has with the real tokenizer."""
    import diffusers
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    token = tokenizers.Regex(r"<\|\w+\|>|\w+|[^\w ]")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(token, "removed", invert=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(folder / "tokenizer")
    diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, base_shift=0.5, max_shift=0.9, shift_terminal=0.02
    ).save_pretrained(folder / "scheduler")
    index = {
        "_class_name": "QwenImagePipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
        "tokenizer": ["transformers", type(tokenizer).__name__],
        "transformer": ["diffusers", "QwenImageTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKLQwenImage"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))


def write_prompts(path: Path, count: int) -> None:
    import numpy as np

    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for length in itertools.islice(itertools.cycle(TEXT_LENGTHS), count):
            text = " ".join(f"w{token}" for token in generator.integers(1, VOCABULARY, length - NUM_CLOSING_TOKENS))
            print(json.dumps({"prompt": text, "negative_prompt": "w1"}), file=file)
