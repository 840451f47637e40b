"""VeOmni's FSDP2."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from veomni.arguments import MixedPrecisionConfig
from veomni.distributed.torch_parallelize import parallelize_model_fsdp2

from covey import devices
from covey.backends.veomni.state import join
from covey.errors import UserError
from covey.training.team import Team
from covey.training.weights import load_into, stored_buffers, trained_parameters


def cut(root: nn.Module, blocks: Sequence[nn.Module], team: Team, device: torch.device, on_host: bool) -> None:
    """A `training.sharding.Cut`."""
    if len({weight.dtype for weight in trained_parameters(root).values()}) > 1:
        raise UserError(
            "This model trains some weights in fp32 and others in bf16, and VeOmni cannot shard those together. "
            "Set system.trainer=covey, or system.dtype=float32."
        )
    join(team, device)
    buffers = {name: buffer.clone() for name, buffer in stored_buffers(root).items()}  # VeOmni empties them
    with devices.current(device):
        # `build_parallelize_model` would cast the weights to fp32, and on one rank would not shard at all.
        parallelize_model_fsdp2(
            root,
            basic_modules=[type(block).__name__ for block in blocks],
            mixed_precision=MixedPrecisionConfig(param_dtype=None, reduce_dtype="float32", cast_forward_inputs=False),
            should_skip_hf_weight_load=True,
            init_device="meta",
            enable_fsdp_offload=on_host,
            fsdp_offload_pin_memory=devices.is_accelerator(device),
        )
    load_into(stored_buffers(root), buffers.items())
    assert isinstance(root, FSDPModule)
    root.set_reshard_after_forward(True)
