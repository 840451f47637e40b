"""Telling VeOmni which ranks work together. Its kernels and its sharding read that from a global."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from veomni.distributed.parallel_state import ParallelState, set_parallel_state
from veomni.utils.device import get_device_type

from covey.errors import UserError
from covey.training.team import Team

_AXES = {1: ("dp_shard",), 2: ("dp_replicate", "dp_shard")}


def join(team: Team, device: torch.device) -> None:
    """On the team's own channels. `init_parallel_state` would open others, for which it needs every rank at once."""
    if (theirs := get_device_type()) != device.type:
        raise UserError(
            f"On this machine VeOmni runs only on {theirs}, and this run is on {device.type}. "
            f"Set system.device={theirs}, or system.trainer=covey."
        )
    ours, size, shards = team.mesh, team.ranks.size, team.shards.size
    groups = ours.get_all_groups() if ours.ndim > 1 else ours.get_group()
    mesh = DeviceMesh.from_group(groups, device.type, ours.mesh, mesh_dim_names=_AXES[ours.ndim])
    set_parallel_state(
        ParallelState(dp_size=size, dp_replicate_size=size // shards, dp_shard_size=shards, device_mesh=mesh)
    )
