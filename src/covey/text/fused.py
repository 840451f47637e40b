"""Generation's forward pass for Llama-shaped models, in nine launches a layer and with nothing to trace.

Most decoding steps serve a handful of responses, and their time is their number of launches. This reads the stock
model's own modules, so it holds no weights. The stock layers are its reference, in tests and in the parity check, and
they serve every model that it does not fit, and every prompt that has media.
"""

from typing import Any

import torch
from torch import Tensor, nn

from covey import devices
from covey.kernels.layer import add_and_norm, project_gated, project_heads, project_in_parts, rotate
from covey.ranks import Ranks
from covey.text.attention import Layout, attend, survey
from covey.text.families import family_of
from covey.text.models import CausalModel
from covey.text.tensor_parallel import is_cut_by_inputs

# By name, since a look-alike can differ where no short check would see it: OLMo clips only large queries.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def fits(model: CausalModel) -> bool:
    """Whether it gives this model's results, on a device where it is faster than the model's own layers."""
    config = model.config.get_text_config()
    if not devices.runs_triton(model.device):
        return False
    is_known = config.model_type in FAMILIES or family_of(model.config).fuses
    if not is_known or model.is_remote_code() or config.hidden_act != "silu":
        return False
    decoder = model.get_decoder()
    if not all(weight.is_contiguous() for weight in decoder.parameters()):
        return False
    for layer in decoder.layers:
        heads = (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
        others = (layer.self_attn.o_proj, layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj)
        # An adapter replaces a matrix with a module of its own.
        if any(type(each) is not nn.Linear for each in heads + others) or any(each.bias is not None for each in others):
            return False
    return bool(2 * len(decoder.rotary_emb.inv_freq) == decoder.layers[0].self_attn.head_dim)


class FusedDecoder:
    def __init__(self, model: CausalModel, ranks: Ranks) -> None:
        """`model` must use our attention. `ranks` hold it between them."""
        config = model.config.get_text_config()
        self._ranks, self._decoder, self._epsilon = ranks, model.get_decoder(), config.rms_norm_eps
        self._axes = (3,) if family_of(model.config).fuses else ()
        self._windows = [call.window or 0 for call in survey(model)]

    def __call__(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """[tokens] of text -> [tokens, hidden], ready for the output layer."""
        decoder, epsilon = self._decoder, self._epsilon
        change = decoder.embed_tokens(ids)[None]
        angles = [table[0].contiguous() for table in decoder.rotary_emb(change, positions.expand(*self._axes, 1, -1))]
        stream = torch.zeros_like(change[0], dtype=torch.float32)
        for layer, window in zip(decoder.layers, self._windows, strict=True):
            inputs = add_and_norm(stream, change, layer.input_layernorm.weight, epsilon)
            change = self._attention(layer.self_attn, inputs, angles, layout, window)
            inputs = add_and_norm(stream, change, layer.post_attention_layernorm.weight, epsilon)
            gated = project_gated(inputs, layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight)
            change = self._project(gated, layer.mlp.down_proj)
        return add_and_norm(stream, change, decoder.norm.weight, epsilon)

    def _attention(self, module: Any, inputs: Tensor, angles: list[Tensor], layout: Layout, window: int) -> Tensor:
        matrices = (module.q_proj, module.k_proj, module.v_proj)
        projected = project_heads(inputs, [each.weight for each in matrices], [each.bias for each in matrices])
        query, key, value = (states.view(len(inputs), -1, module.head_dim) for states in projected)
        norms = (module.q_norm.weight, module.k_norm.weight) if hasattr(module, "q_norm") else None
        cos, sin = angles
        rotate(query, key, cos, sin, norms, self._epsilon)
        output = attend(module, query, key, value, layout, module.scaling, window)
        return self._project(output.flatten(1), module.o_proj)

    def _project(self, inputs: Tensor, matrix: nn.Linear) -> Tensor:
        parts = project_in_parts(inputs, matrix.weight)
        if not is_cut_by_inputs(matrix):
            return parts
        return self._ranks.sum(parts if len(parts) == 1 else parts.sum(0, keepdim=True))
