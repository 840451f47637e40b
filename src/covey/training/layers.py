"""Compiling and recomputing a model's repeated layers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch._dynamo
import torch._inductor
import torch.fx.experimental._config
from torch import nn

from covey import devices

# Layers of one class share their compiled versions. There are four uses (update, scoring, prompt fill and decoding),
# for each kind of attention that the model has; torch's default limit of 8 would leave no room.
MOST_COMPILED_VERSIONS = 64
# From torch 2.10, this joins a norm's sum over features with its weight's sum over tokens. That gives Wan's blocks
# wrong gradients (pytorch/pytorch#193061), and compiles a layer again whenever the number of tokens crosses a limit.
MIXED_REDUCTIONS = "triton.mix_order_reduction"


def compile_layers(layers: Sequence[nn.Module]) -> None:
    """One layer is compiled, on first use and for any number of tokens, and the rest reuse its code."""
    set_compiler_options()
    options = {MIXED_REDUCTIONS: False} if MIXED_REDUCTIONS in torch._inductor.list_options() else None
    for layer in layers:
        layer.compile(dynamic=True, options=options)


def set_compiler_options() -> None:
    """Newer versions of torch keep these for each thread and task, so call it wherever a layer may first run."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_COMPILED_VERSIONS)
    # Otherwise two sizes that happen to be equal in the first call are assumed to stay so, and a layer's constants,
    # such as its epsilon, become inputs that are read on every call.
    torch.fx.experimental._config.use_duck_shape = False
    torch._dynamo.config.specialize_float = True
    torch._dynamo.config.skip_fsdp_guards = False  # or a sharded layer's head size would be an input too


def recompute_layers(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    """Keep only each layer's input for the backward pass. This changes what `named_parameters` calls them.

    Transformers' own switch works only in training mode, which would turn dropout on.
    """
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
        apply_activation_checkpointing,
        checkpoint_wrapper,
    )

    def same_attention_both_times() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return devices.attention_for_changing_shapes(), devices.attention_for_changing_shapes()

    wrap = partial(checkpoint_wrapper, context_fn=same_attention_both_times)
    apply_activation_checkpointing(model, wrap, check_fn=set(layers).__contains__)
