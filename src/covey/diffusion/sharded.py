"""A denoiser whose transformer is sharded. Every rank of its team must make the same calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from covey.diffusion.denoiser import Denoiser
from covey.diffusion.families import Family
from covey.diffusion.prompts import Prompt
from covey.diffusion.source import Transformer
from covey.training import sharding
from covey.training.team import Team


class ShardedDenoiser(Denoiser):
    def __init__(
        self,
        family: Family,
        transformer: Transformer,
        dtype: torch.dtype,
        values: Mapping[str, Tensor],
        team: Team,
        shared: Mapping[str, Tensor] | None = None,
        cut: sharding.Cut = sharding.cut_by_dtype,
    ) -> None:
        """It shards a hollow `transformer`, and fills it with `values`, or with another model's `shared` shards."""
        super().__init__(family, transformer, dtype)
        self.team, self._root = team, _Root(transformer)
        blocks = family.blocks(transformer)
        sharding.shard(
            self._root, transformer, [*blocks, transformer], values, team, self.device, shared=shared, cut=cut
        )
        for module in self._root.modules():
            if isinstance(module, FSDPModule) and module not in blocks:  # which end in sums
                module.register_forward_hook(_without_views, prepend=True)

    def predict(self, *inputs: Any) -> Tensor:
        velocity = super().predict(*inputs)
        # FSDP2 keeps a note of every forward pass until a backward one ends. This one is through no weight at all.
        with torch.enable_grad():
            self._root(lambda: velocity.new_zeros((), requires_grad=True)).backward()
        return velocity

    def activation_bytes(self, latents: Tensor, sigma: Tensor, prompt: Prompt, guidance: float) -> int:
        """The gathered weights are saved too. Their storages are emptied after the pass, but outlive it."""
        saved = self._saved_storages(latents, sigma, prompt, guidance)
        return sum(size for storage, size in saved.items() if storage.expired())

    def _call(self, calling_transformer: Callable[[], Tensor]) -> Tensor:
        return self._root(calling_transformer)


class _Root(nn.Module):
    """FSDP2's outermost module. It has no weights of its own, so calling it gathers none."""

    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def _without_views(_: nn.Module, __: Any, output: Any) -> Any:
    """A view that is changed in place would lose FSDP2's hook, and a linear layer returns one."""
    if isinstance(output, Tensor):
        return output.clone()
    return tuple(map(torch.clone, output)) if type(output) is tuple else output
