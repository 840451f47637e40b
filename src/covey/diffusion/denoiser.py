"""A transformer with guidance, as the sampler and the trainer both call it."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from covey.diffusion.families import Family, Text
from covey.diffusion.meter import Meter
from covey.diffusion.prompts import Prompt
from covey.diffusion.source import Transformer
from covey.training.team import UNSHARDED


class Denoiser:
    def __init__(self, family: Family, transformer: Transformer, dtype: torch.dtype) -> None:
        self.family, self.transformer, self.dtype, self.team = family, transformer, dtype, UNSHARDED
        self.meter: Meter | None = None  # a trainer's
        self.device: torch.device = transformer.device

    def place(self, prompt: Prompt | None) -> Prompt:
        assert prompt is not None
        return prompt.to(self.device, self.dtype)

    def one_pass(self, latents: Tensor, sigma: Tensor, text: Text) -> Tensor:
        return self._call(lambda: self.family.velocity(self.transformer, latents.to(self.dtype), sigma, text).float())

    def velocity(self, latents: Tensor, sigma: Tensor, prompt: Prompt, guidance: float, counts: bool = True) -> Tensor:
        """In fp32, with a gradient through both passes. Everything must be on the device."""
        velocity = self._guided(latents, sigma, prompt, guidance)
        if self.meter and counts:
            self.meter.count(velocity, prompt.texts(guidance))
        return velocity

    @torch.no_grad()
    def infer(self, latents: Tensor, sigma: Tensor, prompt: Prompt, guidance: float) -> Tensor:
        """The same velocity up to rounding, by the quickest kernels for a large batch."""
        return self._guided(latents, sigma, prompt, guidance, may_join=False)

    def predict(
        self,
        latents: Tensor,
        sigma: Tensor,
        prompt: Prompt,
        guidance: float,
        on_saved: Callable[[Tensor], None] = lambda tensor: None,
    ) -> Tensor:
        """The same velocity, to the last bit, with nothing kept for a backward pass.

        Under `no_grad`, torch and its compiler would pick other kernels, and their rounding in bf16 is as large as
        FlowGRPO's whole clip range. So this is the trainer's own pass, with each activation dropped as it is saved.
        """
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(on_saved, _never_unpacked):
            return self._guided(latents, sigma, prompt, guidance).detach()

    def activation_bytes(self, latents: Tensor, sigma: Tensor, prompt: Prompt, guidance: float) -> int:
        """What `velocity` would keep for its backward pass. Measuring it takes none of that memory."""
        weights = {StorageWeakRef(weight.untyped_storage()) for weight in self.transformer.parameters()}
        saved = self._saved_storages(latents, sigma, prompt, guidance)
        return sum(size for storage, size in saved.items() if storage not in weights)

    def _saved_storages(
        self, latents: Tensor, sigma: Tensor, prompt: Prompt, guidance: float
    ) -> dict[StorageWeakRef, int]:
        sizes: dict[StorageWeakRef, int] = {}

        def count(tensor: Tensor) -> None:
            sizes.setdefault(StorageWeakRef(tensor.untyped_storage()), tensor.untyped_storage().nbytes())

        self.predict(latents, sigma, prompt, guidance, count)
        return sizes

    def _guided(self, latents: Tensor, sigma: Tensor, prompt: Prompt, guidance: float, may_join: bool = True) -> Tensor:
        family, texts = self.family, prompt.texts(guidance)
        if len(texts) == 1:
            return self.one_pass(latents, sigma, prompt.positive)
        if may_join and family.joins_texts(self.transformer, latents):
            inputs = self.transformer, latents.to(self.dtype), sigma, texts
            positive, negative = self._call(lambda: family.joint_velocity(*inputs).float()).chunk(2)
        else:
            positive, negative = (self.one_pass(latents, sigma, text) for text in texts)
        return family.guide(positive, negative, guidance)

    def _call(self, calling_transformer: Callable[[], Tensor]) -> Tensor:
        return calling_transformer()


def _never_unpacked(_: None) -> NoReturn:
    raise AssertionError("A prediction has no backward pass.")
