"""The trainer's fast path: no padding, each prompt once for all its responses, and logits only where they fit."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from covey import devices
from covey.kernels.logprobs import TokenScores, token_scores
from covey.kernels.packed_attention import Packing, Segment
from covey.kernels.vocabulary import Vocabulary
from covey.text.attention import hidden_states
from covey.text.models import CausalModel
from covey.text.samples import Prompt, TextSample


class Packed(nn.Module):
    """A head is read only inside a subclass's `forward`, where a sharded model has it whole."""

    def __init__(self, model: CausalModel) -> None:
        super().__init__()
        self.model = model

    def split(self, samples: Sequence[TextSample], max_tokens: int) -> Iterator[slice]:
        """Micro-batches of whole groups. Only a group too big for any is split, and its prompt then runs again."""
        start = end = used = 0
        for prompt, members in _by_prompt(samples):
            costs = [len(sample.response_ids) - 1 for sample in members]
            for index, cost in enumerate(costs):
                if end > start and used + (cost if index else len(prompt.ids) + sum(costs)) > max_tokens:
                    yield slice(start, end)
                    start, used = end, 0
                used += cost + (len(prompt.ids) if index == 0 or end == start else 0)
                end += 1
        if end > start:
            yield slice(start, end)

    def predictors(self, samples: Sequence[TextSample]) -> Tensor:
        """The hidden state before each token of each response, [response tokens, hidden]."""
        ids, positions, predictors = [], [], []
        segments: list[Segment] = []
        num_tokens = 0
        for prompt, members in _by_prompt(samples):
            prompt_segment, prompt_length = len(segments), len(prompt.ids)
            ids.append(prompt.ids)
            positions.append(members[0].positions[..., :prompt_length])
            segments.append(Segment(prompt_length))
            num_tokens += prompt_length
            end_of_prompt = num_tokens - 1
            for sample in members:
                # The prompt's last token predicts each response's first. A response's last predicts nothing.
                length = len(sample.response_ids) - 1
                predictors.append(torch.arange(num_tokens - 1, num_tokens + length))
                predictors[-1][0] = end_of_prompt
                if length:
                    ids.append(sample.response_ids[:-1])
                    positions.append(sample.positions[..., prompt_length:-1])
                    segments.append(Segment(length, prompt_segment))
                    num_tokens += length
        packing = Packing.of(segments, self.model.device)
        return hidden_states(self.model, self.join(ids), self.join(positions), packing)[self.join(predictors)]

    def to_rows(self, outputs: Sequence[Tensor], samples: Sequence[TextSample]) -> list[Tensor]:
        """Each [response tokens] -> [samples, longest response], with zeros for padding."""
        lengths = [len(sample.response_ids) for sample in samples]
        width = max(lengths)
        cells = self.join([torch.arange(row * width, row * width + length) for row, length in enumerate(lengths)])
        blank = outputs[0].new_zeros(len(samples) * width)
        return [blank.index_copy(0, cells, values).view(len(samples), width) for values in outputs]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return devices.upload(torch.cat(list(parts), dim=-1), self.model.device)


class PackedModel(Packed):
    def __init__(self, model: CausalModel, vocabulary: Vocabulary, temperature: float) -> None:
        super().__init__(model)
        self.vocabulary, self.temperature = vocabulary, temperature
        self.keeps_logits = False  # for the backward pass, which otherwise computes them again

    def forward(self, samples: Sequence[TextSample]) -> TokenScores:
        """The scores of the responses' tokens."""
        targets, head = self.join([sample.response_ids for sample in samples]), self.model.get_output_embeddings()
        hidden = self.predictors(samples)
        scores = token_scores(hidden, head.weight, targets, self.vocabulary, self.temperature, self.keeps_logits)
        return TokenScores(*self.to_rows(scores, samples))


def _by_prompt(samples: Sequence[TextSample]) -> Iterator[tuple[Prompt, list[TextSample]]]:
    return ((prompt, list(members)) for prompt, members in groupby(samples, key=lambda sample: sample.prompt))
