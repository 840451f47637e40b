"""Sharing and transferring a model's parameters."""

import copy
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from covey.errors import RunError

Model = TypeVar("Model", bound=nn.Module)


def twin(model: Model, tensors: Mapping[str, Tensor] | None = None) -> Model:
    """Another instance of the model, whose parameters share the storage of `tensors`, or else of the model's own.

    Make it before the model is compiled.
    """
    replacements = {
        id(parameter): nn.Parameter((tensors[name] if tensors else parameter).detach(), parameter.requires_grad)
        for name, parameter in model.named_parameters()
    }
    return copy.deepcopy(model, memo=replacements)


@torch.no_grad()
def load_into(parameters: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copy in place, since CUDA graphs hold the addresses. Storage that is shared already costs nothing."""
    missing = dict.fromkeys(parameters)
    for name, tensor in tensors:
        if name not in parameters or parameters[name].shape != tensor.shape:
            raise RunError(f"The sampler has no place for the trained tensor {name}, of shape {list(tensor.shape)}.")
        if parameters[name].data_ptr() != tensor.data_ptr():
            parameters[name].copy_(tensor)
        missing.pop(name, None)
    if missing:
        raise RunError(f"The sampler was sent no new value for {next(iter(missing))}.")
