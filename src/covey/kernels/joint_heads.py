"""The queries or keys of attention over a text and an image together, made in one visit to memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from covey import devices


def join_heads(text: Tensor, image: Tensor, norms: Tensor, turns: Tensor, epsilon: float) -> Tensor:
    """Give each head an RMS norm and then RoPE, and put the text before the image.

    The streams are [batch, tokens, heads, dim], and `norms` has the weights of each, [2, dim]. RoPE pairs neighbours:
    `turns` is fp32, [tokens of both, dim], with each pair's cosine and then its sine.
    """
    if devices.runs_triton(image.device):
        return _forward(text.contiguous(), image.contiguous(), norms.contiguous(), turns.contiguous(), epsilon)
    streams = zip((text, image), norms.float(), strict=True)
    joined = torch.cat([rms_norm(states.float(), norm.shape, norm, epsilon) for states, norm in streams], 1)
    real, imaginary = joined.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = turns[:, None].unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(-2).to(image.dtype)


@torch.library.custom_op("covey::join_heads", mutates_args=())
def _forward(text: Tensor, image: Tensor, norms: Tensor, turns: Tensor, epsilon: float) -> Tensor:
    from covey.kernels.triton import joint_heads

    return joint_heads.forward(text, image, norms, turns, epsilon)


@torch.library.custom_op("covey::join_heads_backward", mutates_args=())
def _backward(
    grad: Tensor, text: Tensor, image: Tensor, norms: Tensor, turns: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    from covey.kernels.triton import joint_heads

    return joint_heads.backward(grad.contiguous(), text, image, norms, turns, epsilon)


@_forward.register_fake
def _forward_shape(text: Tensor, image: Tensor, *_: Any) -> Tensor:
    return image.new_empty(image.shape[0], text.shape[1] + image.shape[1], *image.shape[2:])


@_backward.register_fake
def _backward_shapes(grad: Tensor, text: Tensor, image: Tensor, norms: Tensor, turns: Tensor, _: float) -> Any:
    return torch.empty_like(text), torch.empty_like(image), turns.new_empty(image.shape[0], *turns.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.epsilon = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    text, image, norms, turns = ctx.saved_tensors
    grad_text, grad_image, by_token = _backward(grad, text, image, norms, turns, ctx.epsilon)
    grad_norms = None
    if ctx.needs_input_grad[2]:
        parts = by_token[:, : text.shape[1]], by_token[:, text.shape[1] :]
        grad_norms = torch.stack([part.sum((0, 1)) for part in parts]).to(norms.dtype)
    return grad_text, grad_image, grad_norms, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
