"""The start-up check that decides which path a model takes.

A few tokens are sampled and then scored on the path in question, and both results are compared with the library's own
forward pass. That is done in fp32, where a fault cannot hide in rounding. What so short a sequence could not show, such
as a window of 4,096 tokens, is read from the way the model is built.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from covey import devices
from covey.errors import UserError
from covey.kernels.vocabulary import Vocabulary
from covey.text.attention import Call, survey, use_our_attention
from covey.text.engine.engine import Engine, Generator
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import Batching, PlainGenerator
from covey.text.engine.requests import Request, Response
from covey.text.models import CausalModel, Config, with_attention
from covey.text.packed import PackedModel
from covey.text.padded import PaddedModel
from covey.text.sampler import as_sample
from covey.text.samples import Prompt, TextSample
from covey.training.weights import twin

TOLERANCE = 3e-3  # on any token's log-probability; rounding in a pretrained model of 30 layers stays under 1e-4
PROMPT_LENGTHS, RESPONSE_LENGTH = (5, 19), 4

# What models pass to attention that does not change its result.
_HARMLESS_OPTIONS = {"position_ids", "use_cache", "dropout", "is_causal", "output_attentions", "output_router_logits"}


def vocabulary_of(config: Config, size: int) -> Vocabulary:
    return Vocabulary(size, float(getattr(config.get_text_config(), "final_logit_softcapping", None) or 0))


@devices.exact_float32()
def fast_path_obstacle(model: CausalModel, vocabulary: Vocabulary) -> str | None:
    """Why the fast path would get this fp32 model wrong, or None. The model is left as it is."""
    try:
        if obstacle := _layer_obstacle(model) or _head_obstacle(model, vocabulary):
            return obstacle
        fast = use_our_attention(twin(model))
        if obstacle := _attention_obstacle(survey(fast), model.config.get_text_config()):
            return obstacle
        capacity = Capacity(max(PROMPT_LENGTHS) + RESPONSE_LENGTH, max_sequences=2 * len(PROMPT_LENGTHS))
        samples, drawn = _generate(PagedGenerator(twin(fast), vocabulary, capacity), vocabulary.size)
        with torch.no_grad():
            packed = PackedModel(fast, vocabulary, temperature=1)(samples).logprob.cpu()
        gap = _gap(model, vocabulary.size, samples, torch.stack([drawn, packed]))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that is not built the way we assume can fail in any way
        return f"running it there failed with {_briefly(error)}"
    return None if gap <= TOLERANCE else f"its log-probabilities there differ from the library's by {gap:.2g}"


class PlainPath(NamedTuple):
    attention: str  # the name of one of the library's own
    batching: Batching


@devices.exact_float32()
def plain_path(model: CausalModel, vocabulary_size: int) -> PlainPath:
    """The fastest way to run this fp32 model through the library on which generating and scoring agree."""
    for attention, batching in product(dict.fromkeys([model.config._attn_implementation, "eager"]), Batching):
        try:
            trial = with_attention(twin(model), attention)
            samples, drawn = _generate(PlainGenerator(trial, vocabulary_size, 8, batching), vocabulary_size)
            gap = _gap(trial, vocabulary_size, samples, drawn)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"running it fails with {_briefly(error)}"
            continue
        if gap <= TOLERANCE:
            return PlainPath(attention, batching)
        problem = f"its log-probability of a token changes by {gap:.2g} with what comes after, so it is not causal"
    raise UserError(f"This {model.config.model_type} model cannot be trained: {problem}. Set model.path to another.")


def _layer_obstacle(model: CausalModel) -> str | None:
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := set(layer_types) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    return None if model.is_backend_compatible() else "its attention cannot be replaced"


@torch.no_grad()
def _head_obstacle(model: CausalModel, vocabulary: Vocabulary) -> str | None:
    """Feed large logits to what follows the output layer: a cap does nothing to small ones."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return "its output layer is not a plain matrix"
    raw = torch.linspace(-100, 100, head.out_features, device=model.device)
    with head.register_forward_hook(lambda _module, _inputs, output: raw.expand_as(output).clone()):
        logits = model(input_ids=torch.arange(3, device=model.device)[None], use_cache=False).logits[0, -1]
    if not torch.allclose(logits[: vocabulary.size].float(), vocabulary.scale(raw, 1), atol=TOLERANCE):
        return "it changes its logits after the output layer"
    return None


def _attention_obstacle(calls: Sequence[Call], config: Config) -> str | None:
    if not len(calls) == len({call.module for call in calls}) == config.num_hidden_layers:
        return "not every layer has exactly one attention"
    window, layer_types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    for index, call in enumerate(calls):
        unknown = [name for name, value in call.options.items() if value is not None and name not in _HARMLESS_OPTIONS]
        if unknown or call.mask is not None:
            return f"its attention takes {unknown[0] if unknown else 'a mask of its own'}"
        if not getattr(call.module, "is_causal", True):
            return "its attention is not causal"
        if call.key.shape != call.value.shape:
            return "its keys and values differ in size"
        slides = layer_types is None or layer_types[index] == "sliding_attention"
        if (call.window or 0) != ((window or 0) if slides else 0):
            return "it applies its sliding window through a mask"
    return None


def _generate(generator: Generator, vocabulary_size: int) -> tuple[list[TextSample], Tensor]:
    """Two responses to each of two prompts, and their sampler log-probabilities."""
    engine, randomness = Engine(generator), torch.Generator().manual_seed(0)
    prompts = [Prompt(torch.randint(vocabulary_size, (length,), generator=randomness), "") for length in PROMPT_LENGTHS]

    async def answer() -> list[list[Response]]:
        return await asyncio.gather(
            *(engine.generate(Request(p.ids.tolist(), [1, 2], RESPONSE_LENGTH)) for p in prompts)
        )

    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a loop running already
        groups = thread.submit(lambda: asyncio.run(answer())).result()
    samples = [as_sample(prompt, response) for prompt, group in zip(prompts, groups, strict=True) for response in group]
    return samples, torch.tensor([response.logprobs for group in groups for response in group])


@torch.no_grad()
def _gap(model: CausalModel, vocabulary_size: int, samples: Sequence[TextSample], logprobs: Tensor) -> float:
    """Against a padded batch and against each sample alone: the library takes short cuts where nothing is padded."""
    plain = PaddedModel(model, vocabulary_size, temperature=1)
    together, alone = plain(samples).logprob, torch.cat([plain([sample]).logprob for sample in samples])
    return torch.stack([(logprobs - expected.cpu()).abs().max() for expected in (together, alone)]).max().item()


def _briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
