"""The image benchmark's work: a Qwen-Image pipeline and a judge with random weights, and prompts as long as OCR's."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

VOCABULARY = 1000  # of made-up words. The encoder's own table is full size
TEXT_LENGTHS = (40, 47, 53, 60)
NUM_CLOSING_TOKENS = 5  # of the template, which a text's length includes
NUM_TEMPLATE_TOKENS = 34  # that the encoder reads before a text
NEGATIVE_LENGTH = 1 + NUM_CLOSING_TOKENS
JUDGE_TOKENS = 16  # in each reply
JUDGE_SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
JUDGE_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


class Shape(NamedTuple):
    transformer: dict[str, Any]
    encoder: dict[str, Any]
    vision: dict[str, Any]  # the encoder's tower, which is loaded and never run
    vae: dict[str, Any]
    judge: dict[str, Any]
    judge_vision: dict[str, Any]
    side: int = 512  # of a picture, in pixels


def _rope(*sections: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections), "rope_theta": 1e6}}


# Qwen-Image, whose encoder is Qwen2.5-VL-7B and whose VAE has Diffusers' defaults. The judge is Qwen3-VL-8B.
_FULL = Shape(
    {"num_layers": 60, "attention_head_dim": 128, "num_attention_heads": 24},
    {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "vocab_size": 152_064}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, **_rope(16, 24, 24)},
    {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584},
    {},
    {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "vocab_size": 151_936}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, **_rope(24, 20, 20)},
    {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
    | {"deepstack_visual_indexes": [8, 16, 24]},
)
_ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": VOCABULARY}
_TINY_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
_TINY_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}

SHAPES = {
    "20b": _FULL,
    # The same kernels in few layers, for a quick profile.
    "shallow": _FULL._replace(
        transformer=_FULL.transformer | {"num_layers": 6},
        encoder=_FULL.encoder | _ONE_LAYER,
        vision=_FULL.vision | {"depth": 1},
        judge=_FULL.judge | _ONE_LAYER,
        judge_vision=_FULL.judge_vision | {"depth": 1, "deepstack_visual_indexes": [0]},
    ),
    "tiny": Shape(
        {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
        | {"joint_attention_dim": 16, "axes_dims_rope": (8, 4, 4)},
        _TINY_TEXT | _ONE_LAYER | _rope(1, 1, 2),
        _TINY_VISION,
        {"base_dim": 8, "dim_mult": [1] * 4, "num_res_blocks": 1},
        _TINY_TEXT | _ONE_LAYER | {"head_dim": 8, **_rope(2, 1, 1)},
        _TINY_VISION | {"deepstack_visual_indexes": [0]},
        side=32,
    ),
}


def write_transformer(folder: Path, shape: Shape) -> None:
    import diffusers

    with _building():
        model = diffusers.QwenImageTransformer2DModel(**shape.transformer)
    _save(model, folder / "transformer")


def write_the_rest(folder: Path, shape: Shape) -> None:
    """One model at a time, so that this and `write_transformer` fit on one card together."""
    _write_judge(folder / "judge", shape)
    _write_encoder(folder / "text_encoder", shape)
    _write_small_parts(folder, shape)


@contextmanager
def _building() -> Iterator[None]:
    import torch

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield
    torch.set_default_dtype(torch.float32)


def _save(model: Any, folder: Path, in_8_bits: bool = False) -> None:
    """Storing a model in 8 bits saves disk, and nothing else: covey widens the weights as it loads them."""
    import torch

    options = {}
    if in_8_bits:
        options["state_dict"] = {
            name: value.to(torch.float8_e4m3fn).cpu() for name, value in model.state_dict().items()
        }
    model.save_pretrained(folder, max_shard_size="2GB", **options)
    print(f"Wrote the {folder.name}: {sum(weight.numel() for weight in model.parameters()):,} parameters.", flush=True)


def _tokenizer(num_words: int, **options: Any) -> Any:
    """A word or a mark is one token, which gives Qwen-Image's template the length that it really has."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(num_words)}, "w0"))
    token = tokenizers.Regex(r"<\|\w+\|>|\w+|[^\w ]")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(token, "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _write_judge(folder: Path, shape: Shape) -> None:
    """It can say only words, so every reply runs to its token limit."""
    import transformers

    num_words = shape.judge["vocab_size"] - len(JUDGE_SPECIAL)
    tokenizer = _tokenizer(num_words, extra_special_tokens=JUDGE_SPECIAL, eos_token="<|im_end|>")
    tokenizer.chat_template = JUDGE_TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = dict(zip(JUDGE_SPECIAL, tokenizer.convert_tokens_to_ids(JUDGE_SPECIAL), strict=True))
    config = transformers.Qwen3VLConfig(
        text_config=shape.judge | {"bos_token_id": None, "eos_token_id": ids["<|im_end|>"]},
        vision_config=shape.judge_vision,
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    with _building():
        model = transformers.Qwen3VLForConditionalGeneration(config)
    model.generation_config.update(do_sample=True, top_k=20, suppress_tokens=sorted(ids.values()))
    _save(model, folder, in_8_bits=True)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": config.vision_config.patch_size}
    images["size"] = {"shortest_edge": 32**2, "longest_edge": 4096**2}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))


def _write_encoder(folder: Path, shape: Shape) -> None:
    import transformers

    text = shape.encoder | {"bos_token_id": None, "eos_token_id": None}
    with _building():
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=shape.vision)
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    _save(model, folder, in_8_bits=True)


def _write_small_parts(folder: Path, shape: Shape) -> None:
    import diffusers

    with _building():
        vae = diffusers.AutoencoderKLQwenImage(**shape.vae)
    _save(vae, folder / "vae")
    tokenizer = _tokenizer(VOCABULARY)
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
            row = {"prompt": text, "negative_prompt": "w1", "reward_model": {"ground_truth": text.split()[0]}}
            print(json.dumps(row), file=file)
