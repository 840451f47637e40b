"""The arithmetic that an update needs, for its utilisation. Recomputing and padding are waste, and do not count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from covey.text.models import CausalModel, matrices_of
from covey.text.samples import TextSample


@dataclass(frozen=True)
class Arithmetic:
    """Operations in a forward and a backward pass."""

    per_token: int  # in the layers' matrices. Looking up an embedding takes none
    per_response_token: int  # in the output layer
    per_pair: int  # of a query and a key that it sees, in one layer
    windows: Counter[int]  # the number of attention layers with each. 0 is no limit

    @classmethod
    def of(cls, model: CausalModel) -> Self:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        width, num_heads = model.get_input_embeddings().weight.shape[1], getattr(config, "num_attention_heads", 0)
        head_dim = getattr(config, "head_dim", None) or width // max(1, num_heads)
        window = getattr(config, "sliding_window", None) or 0
        by_kind = {"full_attention": 0, "attention": 0, "sliding_attention": window}
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0)
        return cls(
            per_token=sum(
                _per_weight(weight) * copies * weight.shape[-2:].numel() for _, weight, copies in matrices_of(model)
            ),
            per_response_token=sum(_per_weight(w) * w.numel() for w in _matrices(head)),
            per_pair=12 * num_heads * head_dim,  # two products forward, and four backward
            windows=Counter(by_kind[kind] for kind in kinds if kind in by_kind),
        )

    def count(self, samples: Sequence[TextSample], shares_prompts: bool) -> int:
        prompts = [sample.prompt for sample in samples]
        # Stretches of positions. A response's last token predicts nothing, so it need not run.
        spans = [(0, len(prompt.ids)) for prompt in (set(prompts) if shares_prompts else prompts)]
        responses = [(len(sample.prompt.ids), len(sample) - 1) for sample in samples]
        spans += responses
        num_pairs = sum(
            num_layers * (_pairs(end, window) - _pairs(start, window))
            for window, num_layers in self.windows.items()
            for start, end in spans
        )
        return (
            self.per_token * sum(end - start for start, end in spans)
            + self.per_response_token * sum(end + 1 - start for start, end in responses)
            + self.per_pair * num_pairs
        )


def _matrices(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.ndim == 2]


def _per_weight(weight: Tensor) -> int:
    """A product and a sum, for the output, the input's gradient and, unless it is frozen, its own."""
    return 6 if weight.requires_grad else 4


def _pairs(length: int, window: int) -> int:
    """In a causal sequence."""
    seen = min(length, window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen
