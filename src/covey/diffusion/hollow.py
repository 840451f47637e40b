"""A transformer whose weights are still in their files. Each of a worker's instances is made from it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from covey import pulse
from covey.diffusion.source import Transformer, stays_in_float32
from covey.training.weights import stored_buffers, twin


def hollow_out(transformer: Transformer, device: torch.device, dtype: torch.dtype) -> dict[nn.Parameter, Tensor]:
    """Make it as if loaded in `dtype` on the device, but with no memory for its weights. Returns their values."""

    def working_dtype(name: str) -> torch.dtype:
        return torch.float32 if stays_in_float32(transformer, name) else dtype

    stored = {parameter: parameter.data for parameter in transformer.parameters()}
    for name, parameter in transformer.named_parameters():
        # Not zeros, which would pass for weights if they were read by mistake.
        parameter.data = torch.full((), torch.nan, dtype=working_dtype(name), device=device).expand(parameter.shape)
    for name, buffer in stored_buffers(transformer).items():
        buffer.data = buffer.to(working_dtype(name)) if buffer.is_floating_point() else buffer
    transformer.to(device)
    return stored


def filled(hollow: Transformer, values: Mapping[str, Tensor]) -> Transformer:
    """A whole instance, with its own copy of these."""

    def copy(name: str, blank: Tensor) -> Tensor:
        pulse.beat()
        return values[name].to(blank, memory_format=torch.contiguous_format, copy=True)

    return twin(hollow, {name: copy(name, blank) for name, blank in hollow.named_parameters()})


@contextmanager
def streaming(hollow: Transformer, values: Mapping[str, Tensor]) -> Iterator[None]:
    """In here it can run, slowly. A layer's weights come to the device when it is called, and leave after.

    A norm's are there throughout, since a fused kernel reads them without calling their layer.
    """
    value_of = {blank: values[name] for name, blank in hollow.named_parameters()}
    blanks = {layer: own for layer in hollow.modules() if (own := dict(layer.named_parameters(recurse=False)))}

    def fetch(layer: nn.Module, _: Any) -> None:
        pulse.beat()
        for name, blank in blanks[layer].items():
            setattr(layer, name, nn.Parameter(value_of[blank].to(blank), requires_grad=False))

    def drop(layer: nn.Module, *_: Any) -> None:
        for name, blank in blanks[layer].items():
            setattr(layer, name, blank)

    with ExitStack() as hooks:
        for layer, own in blanks.items():
            if all(blank.ndim == 1 for blank in own.values()):
                hooks.callback(drop, layer)
                fetch(layer, None)
                continue
            hooks.enter_context(layer.register_forward_pre_hook(fetch))
            hooks.enter_context(layer.register_forward_hook(drop, always_call=True))
        yield
