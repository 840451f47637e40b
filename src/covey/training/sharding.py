"""FSDP2, for a model whose weights are still in their files.

A library that loads a model in the type that it is stored in only maps the files. The model is then hollowed out,
adapted and sharded, and each rank reads just its own rows of each weight. What is sharded is the working copy, in the
type that it computes in, so the optimiser treats a shard as it does a whole model.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from covey import devices, pulse
from covey.training.team import Team, local
from covey.training.weights import stored_buffers, trained_parameters, working_dtype

Stored = Mapping[nn.Parameter, Tensor]
# Puts a root and its blocks, with meta weights, under FSDP2: by rows, and whole only within a call. Last is `on_host`.
Cut = Callable[[nn.Module, Sequence[nn.Module], Team, torch.device, bool], None]


def hollow_out(model: Any, dtype: torch.dtype) -> Stored:
    """Give the parameters their working types, and no memory. Returns the values that they had."""
    stored_dtype, stored = model.dtype, {parameter: parameter.data for parameter in model.parameters()}
    for parameter in stored:
        parameter.data = torch.zeros((), dtype=working_dtype(parameter, stored_dtype, dtype)).expand(parameter.shape)
    for buffer in stored_buffers(model).values():
        buffer.data = buffer.to(working_dtype(buffer, stored_dtype, dtype))
    return stored


def values_of(model: nn.Module, stored: Stored) -> dict[str, Tensor]:
    """By the names that they have now. A parameter that has been added since has its own."""
    return {name: stored.get(parameter, parameter.data) for name, parameter in model.named_parameters()}


def cut_by_dtype(root: nn.Module, blocks: Sequence[nn.Module], team: Team, device: torch.device, on_host: bool) -> None:
    options: dict[str, Any] = {
        "mesh": team.mesh,
        "reshard_after_forward": True,  # the root too: a pass with no gradients would leave it whole, and soon stale
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False),
        **({"offload_policy": CPUOffloadPolicy(pin_memory=devices.is_accelerator(device))} if on_host else {}),
    }
    for module in (*blocks, root):
        _shard_by_dtype(module, options)


def shard(
    root: nn.Module,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    values: Mapping[str, Tensor],
    team: Team,
    device: torch.device,
    on_host: bool = False,
    shared: Mapping[str, Tensor] | None = None,
    cut: Cut = cut_by_dtype,
) -> None:
    """Shard a hollow model, and fill it. Its weights are whole only inside a call of `root`, which may be itself.

    A model that is never trained can keep its shards `on_host`. Those in `shared` are another's, and are not copied.
    """
    _assign(model, {p: nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()})

    cut(root, blocks, team, device, on_host)
    for module in root.modules():
        if isinstance(module, FSDPModule):
            # Each loss is a share of the whole mini-batch's already, so gradients are summed, not averaged.
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
    for block in blocks:
        block.register_forward_pre_hook(_without_views, with_kwargs=True)

    home, filled = torch.device("cpu") if on_host else device, dict[Tensor, nn.Parameter]()
    for name, blank in model.named_parameters():
        assert isinstance(blank, DTensor)
        if (part := (shared or {}).get(name)) is None:
            part = team.own_rows(values[name]).to(home, blank.dtype, memory_format=torch.contiguous_format, copy=True)
        filled[blank] = nn.Parameter(_in_place_of(blank, part), blank.requires_grad)
        pulse.beat()
    # Through `load_state_dict`, because that is when FSDP2 takes note of new shards.
    by_name = {name: filled[blank] for name, blank in root.named_parameters(remove_duplicate=False)}
    root.load_state_dict(by_name, strict=False, assign=True)
    if torch.__version__ < "2.11":  # its first pass would move uneven shards, away from under the optimiser
        root._get_fsdp_state()._lazy_init()  # type: ignore[operator]


def own_masters(model: nn.Module, values: Mapping[str, Tensor], team: Team, device: torch.device) -> dict[str, Tensor]:
    """This rank's rows of the trained weights, in fp32."""
    names = trained_parameters(model)
    return {name: team.own_rows(values[name]).to(device, torch.float32, copy=True) for name in names}


@torch.compiler.disable
def _without_views(_: nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """FSDP2 makes views of a block's inputs, but not when it is recomputed, so that would compile it again."""

    def plain(value: Any) -> Any:
        is_view = isinstance(value, Tensor) and value.requires_grad and value._is_view()
        return torch.ops.aten._unsafe_view(value, value.shape) if is_view else value

    return tuple(map(plain, arguments)), {name: plain(value) for name, value in keywords.items()}


def _shard_by_dtype(module: nn.Module, options: Mapping[str, Any]) -> None:
    """FSDP2 trains weights of one type together, so a part with weights of another is sharded by itself."""
    own = _trained_dtypes(module.parameters(recurse=False)) or _trained_dtypes(module.parameters())
    if len(_trained_dtypes(module.parameters())) > 1:
        _shard_others(module, own.most_common(1)[0][0], options)
    fully_shard(module, **options)


def _shard_others(module: nn.Module, dtype: torch.dtype, options: Mapping[str, Any]) -> None:
    for child in module.children():
        if _trained_dtypes(child.parameters(recurse=False)).keys() - {dtype}:
            _shard_by_dtype(child, options)
        else:
            _shard_others(child, dtype, options)


def _trained_dtypes(parameters: Iterable[nn.Parameter]) -> Counter[torch.dtype]:
    """Of those that are not sharded yet."""
    return Counter(p.dtype for p in parameters if p.requires_grad and local(p) is p)


def _in_place_of(blank: DTensor, part: Tensor) -> Tensor:
    if part.device.type == blank.device_mesh.device_type:
        return DTensor.from_local(part, blank.device_mesh, blank.placements, shape=blank.shape, stride=blank.stride())
    return _in_place_of(blank, part.to(blank.device_mesh.device_type)).to(part.device)  # `from_local` would move it


def _assign(model: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """Tied weights stay tied."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[parameter])
