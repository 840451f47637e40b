"""The one definition of a model's distribution over tokens, which the sampler and the trainer share."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    size: int  # output layers are often padded beyond the tokenizer; those rows get no probability
    softcap: float = 0.0  # logits are squashed into ± this, unless it is 0

    def scale(self, logits: Tensor, temperature: Tensor | float) -> Tensor:
        """The output layer's raw result -> fp32 logits whose softmax is the distribution."""
        logits = logits[..., : self.size].float()
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return logits / temperature
