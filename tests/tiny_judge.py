"""Vision-language models with random weights, of the real classes, that need no download and no torchvision."""

import json

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

CONTEXT = 512
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_judge(folder, family="qwen3_vl", context=CONTEXT, ends=True):
    """A `qwen3_vl` or a `qwen2_5_vl` that replies in ASCII. Unless it `ends`, every reply runs to its token limit."""
    vocabulary = {character: index for index, character in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary, merges=[], extra_special_tokens=SPECIAL, eos_token="<|im_end|>"
    )
    ids = dict(zip(SPECIAL, tokenizer.convert_tokens_to_ids(SPECIAL), strict=True))
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": context,
        "initializer_range": 0.3,  # so that a reply depends on its prompt
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4},
        "bos_token_id": None,
        "eos_token_id": ids["<|im_end|>"],
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 16, "initializer_range": 0.3}
    if family == "qwen3_vl":
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=vision,
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    spoken = {index for character, index in vocabulary.items() if character.isascii()}
    spoken |= {tokenizer.eos_token_id} if ends else set()
    model.generation_config.suppress_tokens = sorted(set(range(len(tokenizer))) - spoken)
    model.save_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
    images["size"] = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return str(folder)
