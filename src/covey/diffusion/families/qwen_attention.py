"""Qwen-Image's attention, with its norms, its RoPE and the joining of its streams in one kernel.

Diffusers' own turns the heads as complex numbers, which do not compile, so each is written out three times in fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from covey.diffusion.source import Transformer
from covey.kernels.joint_heads import join_heads

ALIGNMENT = 8  # of a masked sequence's length, which the fast kernels need


def fuse_attention(transformer: Transformer) -> None:
    transformer.pos_embed.register_forward_hook(_as_real_turns)
    transformer.set_attn_processor(_Processor())


def takes_masks(transformer: Transformer) -> bool:
    processor = transformer.transformer_blocks[0].attn.processor
    return isinstance(processor, _Processor) and processor._attention_backend in (None, "native")


def padded(texts: Sequence[Tensor], num_images: int, num_image_tokens: int) -> tuple[Tensor, Tensor]:
    """Each text for each image, all of one length, and what attention adds to its scores to pass over the padding."""
    length = max(map(len, texts))
    length += -(length + num_image_tokens) % ALIGNMENT
    states = texts[0].new_zeros(len(texts), num_images, length, texts[0].shape[1])
    mask = states.new_zeros(len(texts), num_images, 1, 1, length + num_image_tokens)
    for number, text in enumerate(texts):
        states[number, :, : len(text)] = text
        mask[number, ..., len(text) : length].fill_(-torch.inf)
    return states.flatten(0, 1), mask.flatten(0, 1)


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
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert encoder_hidden_states_mask is None, "`padded` makes the whole mask, once for all the blocks."

        def heads(for_text: nn.Module, for_image: nn.Module) -> list[Tensor]:
            streams = for_text(encoder_hidden_states), for_image(hidden_states)
            return [states.unflatten(-1, (attn.heads, -1)) for states in streams]

        def joined(streams: list[Tensor], for_text: Any, for_image: Any) -> Tensor:
            norms = torch.stack([for_text.weight, for_image.weight])
            return join_heads(streams[0], streams[1], norms, image_rotary_emb, for_image.eps)

        query = joined(heads(attn.add_q_proj, attn.to_q), attn.norm_added_q, attn.norm_q)
        key = joined(heads(attn.add_k_proj, attn.to_k), attn.norm_added_k, attn.norm_k)
        value = torch.cat(heads(attn.add_v_proj, attn.to_v), 1)
        output = dispatch_attention_fn(query, key, value, attention_mask, backend=self._attention_backend).flatten(2)
        num_text = encoder_hidden_states.shape[1]
        return attn.to_out[0](output[:, num_text:].contiguous()), attn.to_add_out(output[:, :num_text].contiguous())
