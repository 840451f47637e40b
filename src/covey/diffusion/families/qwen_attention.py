"""Qwen-Image's attention, with its norms, its RoPE and the joining of its streams in one kernel.

Diffusers' own turns the heads as complex numbers, which do not compile, so each is written out three times in fp32.
"""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from covey.diffusion.source import Transformer
from covey.kernels.joint_heads import join_heads


def fuse_attention(transformer: Transformer) -> None:
    transformer.pos_embed.register_forward_hook(_as_real_turns)
    transformer.set_attn_processor(_Processor())


def _as_real_turns(_: nn.Module, __: Any, output: tuple[Tensor, Tensor]) -> Tensor:
    image, text = output
    return torch.view_as_real(torch.cat([text, image])).flatten(1)


class _Processor:
    _attention_backend = None  # Diffusers sets it on every processor that has it

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        image_rotary_emb: Tensor,
        encoder_hidden_states_mask: None = None,
        attention_mask: None = None,
    ) -> tuple[Tensor, Tensor]:
        assert encoder_hidden_states_mask is None, "A batch has one text, so nothing is padded."

        def heads(for_text: nn.Module, for_image: nn.Module) -> list[Tensor]:
            streams = for_text(encoder_hidden_states), for_image(hidden_states)
            return [states.unflatten(-1, (attn.heads, -1)) for states in streams]

        def joined(streams: list[Tensor], for_text: Any, for_image: Any) -> Tensor:
            norms = torch.stack([for_text.weight, for_image.weight])
            return join_heads(streams[0], streams[1], norms, image_rotary_emb, for_image.eps)

        query = joined(heads(attn.add_q_proj, attn.to_q), attn.norm_added_q, attn.norm_q)
        key = joined(heads(attn.add_k_proj, attn.to_k), attn.norm_added_k, attn.norm_k)
        value = torch.cat(heads(attn.add_v_proj, attn.to_v), 1)
        output = dispatch_attention_fn(query, key, value, backend=self._attention_backend).flatten(2)
        num_text = encoder_hidden_states.shape[1]
        return attn.to_out[0](output[:, num_text:].contiguous()), attn.to_add_out(output[:, :num_text].contiguous())
