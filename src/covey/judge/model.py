"""A judge's model, and what it takes and gives: a chat -> a request to the engine, and its response -> a completion."""

import copy
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from covey.errors import UserError
from covey.judge.protocol import Chat, Completion, RequestError
from covey.judge.wording import as_text, disarming
from covey.paths import location
from covey.recipe import Recipe
from covey.seeds import derive_key
from covey.text import models, parity
from covey.text.engine.requests import Request, Response
from covey.text.families import family_of
from covey.text.first_layers import first_layers_in_float32
from covey.text.media import Media
from covey.text.models import CausalModel, Source
from covey.text.probes import NO_PROBES, Probes, image_probes
from covey.text.processor import Processor, load_processor
from covey.text.samples import Ending
from covey.text.templates import ChatTemplate
from covey.training.pretrained import quietly
from covey.types import MediumKind

# The cache must hold one whole request, and some models' contexts would take tens of GiB.
LENGTH_FOR_TEXT, LENGTH_FOR_PICTURES = 32_768, 8192
_PICTURES: frozenset[MediumKind] = frozenset({"image"})


class Judge:
    def __init__(self, recipe: Recipe) -> None:
        """This reads no weights."""
        path, trust = recipe.judge.model, recipe.model.trust_remote_code
        assert path
        self.path, self.config = path, models.load_config(Source("judge", path, {}, trust, setting="judge.model"))
        sees = models.is_multimodal(self.config)
        if recipe.is_diffusion and not sees:
            raise UserError(
                f"{path} (judge.model) is a {self.config.model_type} model, which does not answer questions about "
                "pictures. Choose a vision-language model, such as Qwen/Qwen3-VL-8B-Instruct."
            )
        if any(name.endswith("Classification") for name in self.config.architectures or ()):
            raise UserError(f"{path} (judge.model) is a classifier, which writes no text. Set it as reward_model.path.")
        self.source = Source("judge", path, {}, trust, _PICTURES if sees else frozenset(), setting="judge.model")
        with self.source.loading(), quietly():
            self._processor, self._tokenizer, self._template = _load_readers(self.source, self.config)
            self.defaults = models.generation_defaults(location(path), self.config)
        self._disarmed = disarming(self._tokenizer)
        size = min(max(self._tokenizer.get_vocab().values()) + 1, self.config.get_text_config().vocab_size)
        self.vocabulary = parity.vocabulary_of(self.config, size)
        self.max_length = _max_length(recipe, models.context_length(self.config))
        ends = self.defaults.eos_token_id
        self._ends = frozenset({*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id} - {None})
        self._placeholders = self._processor.placeholders if self._processor else frozenset()

    def skeleton(self) -> CausalModel:
        """For its size. A quantised model is counted as if it were not."""
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        return models.load_skeleton(self.source, config)

    def load(self, dtype: torch.dtype, device: torch.device) -> CausalModel:
        """On the host, to run on `device`."""
        model = models.load_model(self.source, self.config, dtype)
        if self.defaults.suppress_tokens:
            suppressed = torch.tensor(self.defaults.suppress_tokens, device=device)

            def suppress(_head: nn.Module, _hidden: Any, logits: Tensor) -> None:
                logits.index_fill_(-1, suppressed, -torch.inf)

            model.get_output_embeddings().register_forward_hook(suppress)
        return model

    def for_parity(self, device: torch.device) -> tuple[CausalModel, Probes]:
        """Its first layers in fp32, and prompts with pictures to try them on."""
        # These enlarge the check's small pictures too, and both paths run their towers as the library does.
        options = {"vision_config": {"num_hidden_layers": 0}} if family_of(self.config).tiles else {}
        model = first_layers_in_float32(replace(self.source, config_options=options), self.config, device)
        if not self._processor:
            return model, NO_PROBES
        return model, image_probes(
            model, lambda row: self._process(row.messages, [each.source for each in row.media], {}), self._placeholders
        )

    def request(self, chat: Chat, model: CausalModel) -> Request:
        ids, media = self._encode(chat, model)
        if len(ids) >= self.max_length:
            raise RequestError(
                f"The prompt has {len(ids):,} tokens, and the judge's context holds {self.max_length:,} "
                "(judge.max_length)."
            )
        top_k = self.defaults.top_k if chat.top_k is None else chat.top_k  # vLLM also applies the model's own
        return Request(
            ids,
            [secrets.randbits(63) if chat.seed is None else derive_key(chat.seed, "judge")],
            min(chat.max_tokens or self.max_length, self.max_length - len(ids)),
            self._ends | self._placeholders if media else self._ends,
            chat.temperature,
            min(max(0, top_k or 0), self.vocabulary.size),
            chat.top_p,
            media,
        )

    def completion(self, response: Response) -> Completion:
        tokens, has_ended = response.tokens, response.ending is Ending.END_TOKEN
        text = self._tokenizer.decode(tokens[:-1] if has_ended else tokens, skip_special_tokens=True)
        return Completion(text, "stop" if has_ended else "length", len(response.request.prompt_ids), tokens)

    def _encode(self, chat: Chat, model: CausalModel) -> tuple[list[int], Media | None]:
        if chat.prompt_ids:
            if max(chat.prompt_ids) >= self.vocabulary.size:  # on a GPU, this would end the process
                raise RequestError(f"input_ids has {max(chat.prompt_ids)}, which is not one of the judge's tokens.")
            return chat.prompt_ids, None
        if chat.images and not self._processor:
            raise RequestError(f"The judge, {self.path}, reads only text.")
        try:
            processed = self._process(list(map(self._inert, chat.messages)), chat.images, chat.template_options)
        except Exception as error:  # templates and processors each refuse in their own way
            raise RequestError(f"The judge's processor refused these messages: {error!r:.300}") from error
        if not (ids := processed["input_ids"][0].tolist()):
            raise RequestError("The judge's chat template makes no tokens of these messages.")
        return ids, Media.of(model, processed) if chat.images else None

    def _process(
        self, messages: list[dict[str, Any]], images: list[Any], options: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        conversation = messages if self._processor else list(map(as_text, messages))
        text = self._template.render(conversation, **{"add_generation_prompt": True, **options})
        if self._processor and images:
            return self._processor.process(text, images)
        return dict(self._tokenizer([text], add_special_tokens=False, verbose=False, return_tensors="pt"))

    def _inert(self, message: dict[str, Any]) -> dict[str, Any]:
        parts = message["content"]
        content = [{**part, "text": self._disarmed(part["text"])} if "text" in part else part for part in parts]
        return {**message, "content": content}


def _load_readers(source: Source, config: Any) -> tuple[Processor | None, Any, ChatTemplate]:
    """Its processor, if it reads pictures; its tokenizer; and its template."""
    path, trust = location(source.path), source.trust_remote_code
    if source.media_kinds:
        options = {"do_image_splitting": False} if family_of(config).tiles else {}
        processor, template = load_processor(path, config, trust, options)
        return processor, processor.tokenizer, template
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
    if not tokenizer.chat_template:
        raise UserError(f"{source.path} (judge.model) has no tokenizer with a chat template. Choose an instruct model.")
    return None, tokenizer, ChatTemplate(tokenizer, is_multimodal=False, adds_start=True)


def _max_length(recipe: Recipe, context: int | None) -> int:
    wish, usual = recipe.judge.max_length, LENGTH_FOR_PICTURES if recipe.is_diffusion else LENGTH_FOR_TEXT
    if wish and context and wish > context:
        raise UserError(f"judge.max_length is {wish:,}, but the judge's context holds {context:,} tokens. Lower it.")
    return wish or min(usual, context or usual)
