"""What the adapter can run, as far as that shows without weights and without importing vLLM."""

from collections.abc import Iterator

from torch import nn

from covey.backends import versions
from covey.errors import UserError
from covey.text import models
from covey.text.models import CausalModel

TESTED_VERSIONS = ("0.30.0",)
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can make room for


def check(skeleton: CausalModel) -> None:
    if obstacle := next(_obstacles(skeleton), None):
        raise UserError(f"system.engine=vllm cannot sample from {obstacle}. Set system.engine=covey.")
    versions.require("vLLM", TESTED_VERSIONS, "system.engine")


def adapter_rank(model: CausalModel) -> int:
    """0 without an adapter."""
    return model.peft_config["default"].r if hasattr(model, "peft_config") else 0


def _obstacles(model: CausalModel) -> Iterator[str]:
    if models.is_multimodal(model.config):
        yield "a model that reads images, video or sound"
    if model.is_remote_code():
        yield "a model that brings its own code"
    if not (rank := adapter_rank(model)):
        return
    config = model.peft_config["default"]
    if rank > ADAPTER_RANKS[-1]:
        yield f"an adapter whose rank is over {ADAPTER_RANKS[-1]}"
    # vLLM passes over some of these without a word.
    options = ("use_dora", "rank_pattern", "alpha_pattern", "target_parameters", "lora_bias", "alora_invocation_tokens")
    yield from (f"an adapter with {option}" for option in options if getattr(config, option))
    head = model.get_output_embeddings()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            layer = model.get_submodule(name.partition(".lora_")[0]) if ".lora_" in name else None
            if layer is head or not isinstance(getattr(layer, "base_layer", None), nn.Linear):
                yield f"an adapter that trains {name}, which is not part of LoRA on one of the decoder's linear layers"
