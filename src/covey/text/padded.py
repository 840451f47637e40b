"""The trainer's plain path: one padded row for each sample, through the library's own forward pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from covey import devices
from covey.kernels.logprobs import TokenScores, direct_token_scores
from covey.kernels.vocabulary import Vocabulary
from covey.text.encoders import with_idle_encoders
from covey.text.media import padded_inputs
from covey.text.models import CausalModel
from covey.text.samples import TextSample


class Padded(nn.Module):
    """Padding goes on the right, where no causal model can be affected by it, however it treats masks."""

    def __init__(self, model: CausalModel) -> None:
        super().__init__()
        self.model = model

    def split(self, samples: Sequence[TextSample], max_tokens: int) -> Iterator[slice]:
        start = width = 0
        for index, sample in enumerate(samples):
            if index > start and (index + 1 - start) * max(width, len(sample)) > max_tokens:
                yield slice(start, index)
                start, width = index, 0
            width = max(width, len(sample))
        if samples:
            yield slice(start, len(samples))

    def inputs(self, samples: Sequence[TextSample]) -> dict[str, Any]:
        streams = [torch.cat([sample.prompt.ids, sample.response_ids]) for sample in samples]
        real = self.pad([torch.ones_like(stream) for stream in streams])
        inputs: dict[str, Any] = {"input_ids": self.pad(streams), "attention_mask": real, "use_cache": False}
        has_media = any(sample.prompt.media for sample in samples)
        return inputs | self._with_media(inputs["input_ids"], samples) if has_media else inputs

    def at_predictors(self, outputs: Tensor, samples: Sequence[TextSample]) -> Tensor:
        """The model's output before each token of each response, [samples, longest response, ...]."""
        predictors = self.pad([torch.arange(len(sample.prompt.ids), len(sample)) - 1 for sample in samples])
        return outputs[torch.arange(len(samples), device=outputs.device)[:, None], predictors]

    def without_padding(self, values: Tensor, samples: Sequence[TextSample]) -> Tensor:
        in_response = self.pad([torch.ones_like(sample.response_ids, dtype=torch.bool) for sample in samples])
        return with_idle_encoders(torch.where(in_response, values, 0), self.model)

    def pad(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True).to(self.model.device)

    def _with_media(self, ids: Tensor, samples: Sequence[TextSample]) -> dict[str, Tensor]:
        media, count = [sample.prompt.media for sample in samples], len(samples)
        inputs = padded_inputs(media, [0] * count, ids.shape[1], self.model.device, self.model.dtype)
        # A last token predicts nothing, and it may be a placeholder, which the model would look for an image for.
        inputs["input_ids"] = ids.scatter(1, ids.new_tensor([[len(sample) - 1] for sample in samples]), 0)
        return inputs


class PaddedModel(Padded):
    def __init__(self, model: CausalModel, vocabulary_size: int, temperature: float) -> None:
        super().__init__(model)
        self.temperature = temperature
        self.vocabulary = Vocabulary(vocabulary_size)  # no cap: the model has applied its own

    def forward(self, samples: Sequence[TextSample]) -> TokenScores:
        """The scores of the responses' tokens, each [samples, longest response], with zeros for padding."""
        with devices.attention_for_changing_shapes():
            logits = self.at_predictors(self.model(**self.inputs(samples)).logits, samples)
        targets = self.pad([sample.response_ids for sample in samples])
        scores = direct_token_scores(logits, targets, self.vocabulary, self.temperature)
        return TokenScores(*(self.without_padding(values, samples) for values in scores))
