"""The start-up check that decides which path a model takes.

A few tokens are sampled and then scored on the path in question, and both results are compared with the library's own
forward pass. That is done in fp32, where a fault cannot hide in rounding. A short sequence cannot show
what starts at a distance, such as a window of 4,096 tokens. Where that is in doubt, and the run can get that far, one
prompt is made long enough. A model that will be shown media is also tried on prompts with images.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from covey import devices
from covey.errors import UserError
from covey.kernels.checks import briefly
from covey.kernels.vocabulary import Vocabulary
from covey.recipe.system import SystemSettings
from covey.text import fused
from covey.text.attention import Call, survey, use_our_attention
from covey.text.engine.engine import Engine, Generator
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import Batching, PlainGenerator
from covey.text.engine.requests import Request, Response
from covey.text.families import family_of
from covey.text.models import CausalModel, Config, with_attention
from covey.text.packed import PackedModel
from covey.text.padded import PaddedModel
from covey.text.probes import NO_PROBES, Probes
from covey.text.sampler import as_sample
from covey.text.samples import Prompt, TextSample
from covey.training.weights import twin

logger = logging.getLogger(__name__)

TOLERANCE = 3e-3  # on any token's log-probability; rounding in a pretrained model of 30 layers stays under 1e-4
SHORT_PROMPTS, RESPONSE_LENGTH = (5, 19), 4

# Settings that name a distance past which a model behaves differently.
_SPANS = ("sliding_window", "window_size", "attention_chunk_size", "floor_scale", "keep_window_size", "index_topk")

# What models pass to attention that does not change its result.
_HARMLESS_OPTIONS = {"position_ids", "use_cache", "dropout", "is_causal", "output_attentions", "output_router_logits"}


def vocabulary_of(config: Config, size: int) -> Vocabulary:
    return Vocabulary(size, float(getattr(config.get_text_config(), "final_logit_softcapping", None) or 0))


def takes_fast_path(
    model: CausalModel, what: str, settings: SystemSettings, vocabulary: Vocabulary, longest: int, probes: Probes
) -> bool:
    """Whether `system.path` and this fp32 model allow it. `what` names the model, in a warning or an error."""
    if settings.path == "plain":
        return False
    obstacle = fast_path_obstacle(model, vocabulary, longest, settings.compile, probes)
    if obstacle is None:
        return True
    if settings.path == "fast":
        raise UserError(f"This {what} cannot take the fast path: {obstacle}. Set system.path=auto.")
    logger.warning(f"This {what} takes the slower plain path, because {obstacle}.")
    return False


@devices.exact_float32()
def fast_path_obstacle(
    model: CausalModel, vocabulary: Vocabulary, longest_sequence: int, may_fuse: bool = True, probes: Probes = NO_PROBES
) -> str | None:
    """Why the fast path would get this fp32 model wrong, or None. The model is left as it is."""
    config = model.config.get_text_config()
    try:
        if probes.prompts and not family_of(model.config).packs:
            return f"{model.config.model_type} is not among the families whose images covey packs"
        if obstacle := _layer_obstacle(model) or _head_obstacle(model, vocabulary):
            return obstacle
        fast = use_our_attention(twin(model))
        calls = survey(fast)
        if obstacle := _attention_obstacle(calls, config):
            return obstacle
        lengths = SHORT_PROMPTS if _passes_its_windows(calls, config) else _reaching_prompts(config, longest_sequence)
        trials, gap = _trials(vocabulary.size, lengths, probes), 0.0
        longest = max(len(prompt.ids) for trial in trials for prompt in trial.prompts) + RESPONSE_LENGTH
        capacity = Capacity(longest, max_sequences=2 * len(lengths))
        generator = PagedGenerator(twin(fast), vocabulary, capacity, may_fuse and fused.fits(fast))
        for trial in trials:
            samples, drawn = _generate(generator, trial)
            packed = _logprobs(PackedModel(fast, vocabulary, temperature=1), samples)
            if not (gap := _gap(model, vocabulary.size, samples, torch.stack([drawn, packed]))) <= TOLERANCE:
                break
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that is not built the way we assume can fail in any way
        return f"running it there failed with {briefly(error)}"
    return None if gap <= TOLERANCE else f"its log-probabilities there differ from the library's by {gap:.2g}"


class PlainPath(NamedTuple):
    attention: str  # the name of one of the library's own
    batching: Batching


@devices.exact_float32()
def plain_path(
    model: CausalModel, vocabulary_size: int, longest_sequence: int, probes: Probes = NO_PROBES
) -> PlainPath:
    """The fastest way to run this fp32 model through the library on which generating and scoring agree."""
    lengths = _reaching_prompts(model.config.get_text_config(), longest_sequence)
    for attention, batching in product(dict.fromkeys([model.config._attn_implementation, "eager"]), Batching):
        try:
            tried = with_attention(twin(model), attention)
            generator = PlainGenerator(tried, vocabulary_size, 8, batching)
            for trial in _trials(vocabulary_size, lengths, probes):
                if not (gap := _gap(tried, vocabulary_size, *_generate(generator, trial))) <= TOLERANCE:
                    break
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"running it fails with {briefly(error)}"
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
    for call in calls:
        unknown = [name for name, value in call.options.items() if value is not None and name not in _HARMLESS_OPTIONS]
        if unknown or call.mask is not None:
            return f"its attention takes {unknown[0] if unknown else 'a mask of its own'}"
        if not getattr(call.module, "is_causal", True):
            return "its attention is not causal"
        if call.key.shape != call.value.shape:
            return "its keys and values differ in size"
    return None


def _passes_its_windows(calls: Sequence[Call], config: Config) -> bool:
    """If not, the model either applies them through a mask, which we would miss, or has a setting that it ignores."""
    window, layer_types = getattr(config, "sliding_window", None) or 0, getattr(config, "layer_types", None)
    expected = [
        window if kind == "sliding_attention" else 0 for kind in layer_types or ["sliding_attention"] * len(calls)
    ]
    return [call.window or 0 for call in calls] == expected


def _reaching_prompts(config: Config, longest_sequence: int) -> tuple[int, int]:
    """Two prompt lengths, the second well past every span that the run can reach."""
    spans = [
        span for name in _SPANS if isinstance(span := getattr(config, name, None), int) and span < longest_sequence
    ]
    short, long = SHORT_PROMPTS
    return short, max(long, min(max(spans, default=0) * 3 // 2, longest_sequence - RESPONSE_LENGTH))


def _trials(vocabulary_size: int, lengths: Sequence[int], probes: Probes) -> list[Probes]:
    """Random tokens, a prompt of each length, and then the prompts with images."""
    randomness = torch.Generator().manual_seed(0)
    prompts = tuple(Prompt(torch.randint(vocabulary_size, (length,), generator=randomness), "") for length in lengths)
    return [Probes(prompts), *[probes] * bool(probes.prompts)]


def _generate(generator: Generator, trial: Probes) -> tuple[list[TextSample], Tensor]:
    """Two responses to each prompt, and their sampler log-probabilities."""
    engine, prompts = Engine(generator), trial.prompts
    requests = [Request(p.ids.tolist(), [1, 2], RESPONSE_LENGTH, trial.placeholders, media=p.media) for p in prompts]

    async def answer() -> list[list[Response]]:
        return await asyncio.gather(*map(engine.generate, requests))

    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a loop running already
        groups = thread.submit(lambda: asyncio.run(answer())).result()
    samples = [as_sample(prompt, response) for prompt, group in zip(prompts, groups, strict=True) for response in group]
    return samples, torch.stack([_widened(torch.tensor(response.logprobs)) for group in groups for response in group])


def _gap(model: CausalModel, vocabulary_size: int, samples: Sequence[TextSample], logprobs: Tensor) -> float:
    """Against a padded batch and against each sample alone: the library takes short cuts where nothing is padded."""
    plain = PaddedModel(model, vocabulary_size, temperature=1)
    ends = [0, len(samples) - 1]  # one of each prompt, since a long one's logits are large
    padded, alone = (
        _logprobs(plain, [samples[end] for end in ends]),
        torch.cat([_logprobs(plain, [s]) for s in samples]),
    )
    return torch.cat([logprobs[..., ends, :] - padded, logprobs - alone], dim=-2).abs().max().item()


@torch.no_grad()
def _logprobs(model: PackedModel | PaddedModel, samples: Sequence[TextSample]) -> Tensor:
    return _widened(model(samples).logprob.cpu())


def _widened(logprobs: Tensor) -> Tensor:
    return pad(logprobs, (0, RESPONSE_LENGTH - logprobs.shape[-1]))
