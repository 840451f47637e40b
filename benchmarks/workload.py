"""The benchmark's work: a random-weight Qwen2 checkpoint, prompts, and a reward, which any framework can load.

Prompts have about the lengths of GSM8K's. The model ends a response with the same probability after every token, so
response lengths are geometric, with the long tail that makes real sampling slow.
"""

import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

RESPONSES_PER_PROMPT, MINIBATCHES, KL_COEF = 5, 4, 0.001
LEARNING_RATE = 1e-9  # every update is really made, but the lengths stay where they are
MEAN_RESPONSE_LENGTH = 170
END, PAD = 0, 1


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool


SHAPES = {
    "tiny": Shape(64, 128, 2, 4, 2, 2000, True),
    "0.5b": Shape(896, 4864, 24, 14, 2, 151_936, True),
    "1.5b": Shape(1536, 8960, 28, 12, 2, 151_936, True),
    "7b": Shape(3584, 18_944, 28, 28, 4, 152_064, False),
}


def reward(solution_str: str) -> float:
    """It differs within every group, so no group can be skipped for having no signal."""
    return zlib.crc32(solution_str.encode()) / 2**32


def write_model(folder: Path, shape: Shape) -> None:
    import torch
    import transformers

    config = transformers.Qwen2Config(**shape._asdict(), bos_token_id=None, eos_token_id=END, pad_token_id=PAD)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)

    # Channel 0 of the residual stream holds a constant so large that it alone sets every norm's scale. The layers are
    # kept from reading it. The output layer gives it twice the weight for the end token as for the rest, which lifts
    # that one logit by a fixed amount above a nearly flat field.
    constant, width = 4096.0, shape.hidden_size
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        table.normal_(generator=torch.Generator(table.device).manual_seed(1))
        table[:, 0] = constant
    model.get_output_embeddings().weight[END, 0] = 2 * constant
    for name, weight in model.model.layers.named_parameters():
        if name.endswith("layernorm.weight"):
            weight.fill_(constant / (8 * math.sqrt(width)))
            weight[0] = 0
    lift = math.log(shape.vocab_size / (MEAN_RESPONSE_LENGTH - 1))
    model.model.norm.weight.fill_(0.5)
    model.model.norm.weight[0] = lift / (constant * math.sqrt(width))
    model.save_pretrained(folder)


def write_tokenizer(folder: Path, shape: Shape) -> None:
    """Token i is the word `w<i>`. It has a folder of its own: beside a Qwen2 model it would be read as Qwen2's."""
    import tokenizers
    import transformers

    words = ["<end>", "<pad>", *(f"w{index}" for index in range(2, shape.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[PAD]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=words[END],
        pad_token=words[PAD],
        padding_side="left",
        chat_template="{{ messages | map(attribute='content') | join(' ') }}",
    ).save_pretrained(folder)


def write_prompts(path: Path, shape: Shape, count: int) -> None:
    import numpy as np

    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for length in generator.lognormal(math.log(91), 0.25, count).clip(46, 228).astype(int):
            text = " ".join(f"w{token}" for token in generator.integers(2, shape.vocab_size, length))
            print(json.dumps({"prompt": text}), file=file)


def read_prompts(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
