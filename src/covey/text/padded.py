"""The trainer's plain path: one padded row for each sample, through the library's own forward pass."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from covey import devices
from covey.kernels.logprobs import TokenScores, direct_token_scores
from covey.kernels.vocabulary import Vocabulary
from covey.text.models import CausalModel
from covey.text.samples import TextSample


class PaddedModel(nn.Module):
    """Padding goes on the right, where no causal model can be affected by it, however it treats masks."""

    def __init__(self, model: CausalModel, vocabulary_size: int, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature
        self.vocabulary = Vocabulary(vocabulary_size)  # no cap: the model has applied its own

    def split(self, samples: Sequence[TextSample], max_tokens: int) -> Iterator[slice]:
        start = width = 0
        for index, sample in enumerate(samples):
            if index > start and (index + 1 - start) * max(width, len(sample)) > max_tokens:
                yield slice(start, index)
                start, width = index, 0
            width = max(width, len(sample))
        if samples:
            yield slice(start, len(samples))

    def forward(self, samples: Sequence[TextSample]) -> TokenScores:
        """The scores of the responses' tokens, each [samples, longest response], with zeros for padding."""

        def pad(rows: list[torch.Tensor]) -> torch.Tensor:
            return pad_sequence(rows, batch_first=True).to(self.model.device)

        streams = [torch.cat([sample.prompt.ids, sample.response_ids]) for sample in samples]
        real = pad([torch.ones_like(stream) for stream in streams])
        with devices.attention_for_changing_shapes():
            logits = self.model(input_ids=pad(streams), attention_mask=real, use_cache=False).logits

        predictors = pad([torch.arange(len(sample.prompt.ids), len(sample)) - 1 for sample in samples])
        targets = pad([sample.response_ids for sample in samples])
        in_response = pad([torch.ones_like(sample.response_ids, dtype=torch.bool) for sample in samples])
        logits = logits[torch.arange(len(samples), device=logits.device)[:, None], predictors]
        scores = direct_token_scores(logits, targets, self.vocabulary, self.temperature)
        return TokenScores(*(torch.where(in_response, values, 0) for values in scores))
