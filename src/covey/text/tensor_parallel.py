"""Cutting a stock model's layers between devices, for generation.

A block (attention, an MLP, or fused experts) is cut as the config's `base_model_tp_plan` says: its first matrices by
their outputs, and its last by its inputs, so that one sum over the devices completes it. The pieces are plain tensors
in the stock modules. A block with anything else in it stays whole on every device, as do the embeddings, the head
and any vision tower.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.ranks import ALONE, Ranks
from covey.text.families import family_of
from covey.text.models import CausalModel

# By name, and each one tested: a plan does not show what a layer does between its matrices.
FAMILIES = (
    *("llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "smollm3"),
    *("olmo", "olmo2", "olmo3", "cohere", "cohere2", "granite", "glm", "glm4", "starcoder2", "seed_oss"),
    *("exaone4", "ernie4_5", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe"),
)
EXPERT_ALIGNMENT = 8  # torch's grouped product wants rows of a multiple of 16 bytes


class Cut(NamedTuple):
    """How one tensor is shared out."""

    dim: int | None  # None for what is added to a sum: the first device has it, and the others have zeros
    units: int = 1  # that cannot be cut, such as heads
    repeats: bool = False  # whether several devices may have the same unit
    packed: int = 1  # matrices that lie end to end along `dim`, and are each cut

    def allows(self, size: int) -> bool:
        return self.dim is None or self.units % size == 0 or (self.repeats and size % self.units == 0)

    def take(self, whole: Tensor, ranks: Ranks) -> Tensor:
        if self.dim is None:
            return torch.zeros_like(whole) if ranks.index else whole
        count = min(self.units, ranks.size)
        pieces = whole.unflatten(self.dim, (self.packed, count, -1))
        return pieces.select(self.dim + 1, ranks.index * count // ranks.size).flatten(self.dim, self.dim + 1)


class Plan(NamedTuple):
    cuts: Mapping[str, Cut]  # by parameter name
    summed: tuple[str, ...]  # the modules that give only their device's part of their output

    def obstacle(self, size: int) -> str | None:
        """Why so many devices cannot share the model, or None."""
        for name, cut in self.cuts.items():
            if not cut.allows(size):
                return f"{size} devices cannot share the {cut.units} heads or columns of {name} evenly"
        return None


WHOLE = Plan({}, ())


@dataclass(frozen=True)
class Slice:
    """One device's part of a model."""

    plan: Plan = WHOLE
    ranks: Ranks = ALONE

    def of(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Its part of each whole tensor, one at a time. Most are views."""
        for name, tensor in tensors:
            yield name, self.plan.cuts[name].take(tensor, self.ranks) if name in self.plan.cuts else tensor

    def connect(self, model: CausalModel) -> None:
        """From now on, every member must run each of the model's passes."""
        for name in self.plan.summed:
            model.get_submodule(name).register_forward_hook(partial(_add_up, self.ranks))


UNCUT = Slice()


def plan_for(model: CausalModel) -> Plan:
    """For a whole model, with its adapter. It may be a skeleton."""
    config = model.config.get_text_config()
    if not (config.model_type in FAMILIES or family_of(model.config).splits) or model.is_remote_code():
        return WHOLE
    styles, decoder = type(config).base_model_tp_plan or {}, model.get_decoder()
    names = {module: name for name, module in model.named_modules()}
    cuts: dict[str, Cut] = {}
    summed = []
    for path, block in decoder.named_modules():
        pattern = re.sub(r"\.\d+\b", ".*", path)
        own = {key.rpartition(".")[2]: style for key, style in styles.items() if key.rpartition(".")[0] == pattern}
        last = next((name for name, style in own.items() if style == "rowwise"), None)
        if last is None or not hasattr(block, last):
            continue
        are_experts = styles.get(pattern) == "moe_tp_experts"
        if found := _cut_experts(block) if are_experts else _cut_matrices(block, own, last, config):
            cuts |= {f"{names[block]}.{name}": cut for name, cut in found.items()}
            summed.append(names[block] if are_experts else f"{names[block]}.{last}")
    return Plan(cuts, tuple(summed))


def is_cut_by_inputs(matrix: nn.Linear) -> bool:
    """Then its output is only this device's part of a sum. A module goes on stating its whole size."""
    return matrix.weight.shape[1] < matrix.in_features


def _cut_matrices(block: Any, styles: Mapping[str, str], last: str, config: Any) -> dict[str, Cut] | None:
    """None if the block must stay whole."""
    is_attention = "k_proj" in styles
    units = config.num_attention_heads if is_attention else getattr(block, last).weight.shape[1]
    cuts = {}
    for name, weight in block.named_parameters():
        child, _, inner = name.partition(".")
        if child in ("q_norm", "k_norm") and weight.shape == (block.head_dim,):  # the same for each head
            continue
        if styles.get(child) not in ("colwise", "rowwise") or getattr(getattr(block, child), "lora_variant", None):
            return None
        by_output = Cut(0, config.num_key_value_heads, True) if child in ("k_proj", "v_proj") else Cut(0, units)
        match inner.removeprefix("base_layer.").replace(".default.", "."), child == last:
            case (("weight" | "bias" | "lora_B.weight" | "lora_B.bias"), False):
                cuts[name] = by_output
            case (("weight" | "lora_A.weight"), True):
                cuts[name] = Cut(1, units)
            case (("bias" | "lora_B.bias"), True):
                cuts[name] = Cut(None)
            case ("lora_A.weight", False) | ("lora_B.weight", True):
                pass
            case _:
                return None
    return cuts


def _cut_experts(block: Any) -> dict[str, Cut] | None:
    """Every device has a part of every expert, so their work is even whatever the router picks."""
    if dict(block.named_parameters()).keys() != {"gate_up_proj", "down_proj"}:
        return None
    units, rest = divmod(block.down_proj.shape[2], EXPERT_ALIGNMENT)
    return None if rest else {"gate_up_proj": Cut(1, units, packed=2), "down_proj": Cut(2, units)}


def _add_up(ranks: Ranks, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return ranks.sum(output)
