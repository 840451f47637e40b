"""Messages -> prompt ids, and sampled ids -> text."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from covey.data.media import marks_of, texts_of
from covey.data.media_items import MediaError
from covey.errors import UserError
from covey.paths import location
from covey.recipe import Recipe
from covey.text.models import Config, Source, generation_defaults, is_multimodal
from covey.text.processor import Processor
from covey.text.processor_files import ProcessorFiles
from covey.text.templates import ChatTemplate
from covey.training.pretrained import loading
from covey.types import MediumKind, Row

logger = logging.getLogger(__name__)

_BATCH_SIZE = 1024
_MOST_THREADS = 16  # each holds one row's pixels
_FEWEST_TOKENS = 32  # given no files, Transformers makes a tokenizer of a few special tokens
_USUAL_ROLES = ("system", "user", "assistant", "tool")


class Tokenizer:
    def __init__(self, recipe: Recipe, config: Config, media_kinds: frozenset[MediumKind] = frozenset()) -> None:
        settings = recipe.model
        setting, path = ("model.tokenizer", settings.tokenizer) if settings.tokenizer else ("model.path", settings.path)
        with loading("tokenizer", setting, path):
            self.library = transformers.AutoTokenizer.from_pretrained(
                location(path), trust_remote_code=settings.trust_remote_code
            )
        ids = self.library.get_vocab().values()
        if len(ids) <= len(self.library.all_special_ids):  # given no files, Transformers makes an empty one
            raise UserError(f"{path} has no tokenizer files. Set model.tokenizer to where they are.")

        self._files = _processor_files(recipe) if is_multimodal(config) else None
        own, processors = self.library.chat_template, self._files.chat_template if self._files else None
        self.library.chat_template = settings.chat_template or (processors or own if media_kinds else own or processors)
        if not self.library.chat_template:
            raise UserError(
                f"The tokenizer of {path} has no chat template. Use an instruction-tuned model, or set "
                "model.chat_template, for example to {% for m in messages %}{{ m.content }}{% endfor %}"
            )
        self._template = ChatTemplate(self.library, bool(self._files), bool(self._files and not settings.chat_template))
        self._processor: Processor | None = None
        if self._files and media_kinds:
            with loading("processor", setting, self._files.path):
                self._processor = Processor(
                    self._files, self.library, config, settings.trust_remote_code, recipe.media.processor_options
                )
        # The tokens that the model replaces with features. In a run without media, they are like any other.
        self.placeholders = self._processor.placeholders if self._processor else frozenset[int]()
        self._model, self._media_kinds = settings.path, media_kinds
        self._template_options = recipe.data.template_options
        self._keep_special_tokens = recipe.reward.keep_special_tokens
        self._num_embeddings = config.get_text_config().vocab_size
        self.size: int = min(max(ids) + 1, self._num_embeddings)
        self.end_tokens = _end_tokens(location(settings.path), config, self.library.eos_token_id)
        self._never_shown = self.end_tokens | {self.library.pad_token_id}
        self._backend = _bare_backend(self.library)
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self._special = frozenset(index for index, token in added.items() if token.special)
        self._hidden = self._never_shown if self._keep_special_tokens else self._never_shown | self._special

    def encode_prompts(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """Media are decoded, which checks them and tells how many tokens they take, and then let go."""
        self._check_marks(rows)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "covey-media") as threads:
            for start in range(0, len(rows), _BATCH_SIZE):
                batch = rows[start : start + _BATCH_SIZE]
                plain = iter(self.encode([self.render(self._checked(row)) for row in batch if not row.media]))
                expanded = threads.map(
                    lambda row: self.process(row)["input_ids"][0].tolist(), [row for row in batch if row.media]
                )
                for row, ids in zip(batch, [next(expanded if row.media else plain) for row in batch], strict=True):
                    if ids and max(ids) >= self._num_embeddings:
                        raise UserError(
                            f"{row.place}: the prompt holds token {max(ids)}, but the model has only "
                            f"{self._num_embeddings}. Set model.tokenizer to the model's own."
                        )
                    yield ids

    def process(self, row: Row) -> dict[str, Tensor]:
        """What the model's processor makes of a row with media, as a batch of one. Any thread may call this.

        Every family gives `input_ids` and `attention_mask`, [1, tokens]. Besides those:

        - Qwen2.5-VL, Qwen3-VL and Qwen3.5: `mm_token_type_ids` [1, tokens]. For images, `pixel_values` [patches,
          features] and `image_grid_thw` [images, 3]. For videos, `pixel_values_videos` and `video_grid_thw`, and from
          Qwen2.5-VL `second_per_grid_ts` [videos].
        - Qwen3-Omni: the same pixels and grids, and `video_second_per_grid` [videos]. For sounds, `input_features`
          [sounds, bins, frames] and `feature_attention_mask` [sounds, frames].
        - Idefics3 and SmolVLM: `pixel_values` [1, tiles, 3, side, side], `pixel_attention_mask` [1, tiles, side, side].
        - LLaVA and Gemma 3: `pixel_values` [images, 3, side, side], and from Gemma `token_type_ids` [1, tokens].
        """
        kinds = self._processor.kinds if self._processor else frozenset()
        if refused := next((medium.kind for medium in row.media if medium.kind not in kinds), None):
            raise UserError(
                f"{row.place} has {refused} input, but covey can give {self._model} only "
                f"{' and '.join(['text', *sorted(kinds)])}. Set model.path to a model that takes it, or remove it."
            )
        assert self._processor
        try:
            return self._processor.encode(self.render(self._checked(row)), row.media)
        except MediaError as error:
            raise UserError(f"{row.place}: {error}") from error.__cause__

    def render(self, row: Row) -> str:
        """The template's text, in which each medium is still one mark."""
        options = {"add_generation_prompt": True, **self._template_options, **row.template_options}
        try:
            text = self._template.render(row.messages, **options)
            text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"{row.place}: the chat template failed on this prompt: {error}. Fix the row, or model.chat_template."
            ) from error
        for message in row.messages:  # many templates pass over a role that they do not know
            if message["role"] not in _USUAL_ROLES and any(said.strip() not in text for said in texts_of([message])):
                raise UserError(
                    f"{row.place}: the chat template leaves out the message whose role is {message['role']!r}. "
                    f"Use one of {', '.join(_USUAL_ROLES)}."
                )
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The template writes the special tokens, so the tokenizer must not add its own as well."""
        return self.library(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def vocabulary(self) -> dict[str, int]:
        return self.library.get_vocab()

    def decode_prompt(self, ids: list[int], verbatim: bool = False) -> str:
        return self._decode(ids if verbatim else _without(ids, self._special), skip_special_tokens=not verbatim)

    def decode_response(self, ids: list[int]) -> str:
        return self._decode(_without(ids, self._hidden), skip_special_tokens=not self._keep_special_tokens)

    def check_shared_with(self, critic: Source, config: Config) -> None:
        """The critic reads the policy's ids, so they must mean the same to it."""
        theirs, ours = vocabulary_in(critic), self.vocabulary()
        num_different = sum(ours.get(token) != index for token, index in theirs.items())
        if num_different > len(theirs) / 2 or config.get_text_config().vocab_size < self.size:
            raise UserError(
                f"The critic, {critic.path}, has another vocabulary than the policy, whose token ids it must read. "
                "Set critic.path to a model with the same tokenizer."
            )

    def save(self, folder: Path) -> None:
        self.library.save_pretrained(folder)
        if processor := self._processor or self._files:
            processor.save(folder)

    def _decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if self._backend:  # the special tokens are gone already. It would look for them by their text, which is slow
            return self._backend.decode(ids, skip_special_tokens=False)
        return self.library.decode(ids, skip_special_tokens=skip_special_tokens)

    def _checked(self, row: Row) -> Row:
        """The model would put a medium's features in the place of a placeholder that is only text."""
        for token in self._processor.reserved if self._processor else ():
            if any(token in text for text in texts_of(row.messages)):
                raise UserError(
                    f"{row.place}: the text spells {token}, which this model keeps for the place of an image, a video "
                    "or a sound, and the row has none for it. Take it out of the text, or add what it stands for."
                )
        return row

    def _check_marks(self, rows: Sequence[Row]) -> None:
        """A mark is text in a row that lacks its column. For a model that can see, that is most likely a slip."""
        kinds: set[MediumKind] = {"image", *self._media_kinds}
        for kind in sorted(kinds) if self._files else ():
            marks = marks_of([kind])
            marked = [row for row in rows if any(map(marks.search, texts_of(row.messages)))]
            if not marked:
                continue
            problem = f"{marked[0].place} has an <{kind}> mark, but no {kind} for it"
            fix = f"Add one, or set media.{kind}_key to their column."
            if kind in self._media_kinds:
                raise UserError(f"{problem}. {fix}")
            logger.warning(f"{problem}, so the mark stays text, as in {len(marked):,} rows in all. {fix}")


def _processor_files(recipe: Recipe) -> ProcessorFiles:
    """Those beside the tokenizer, or else the model's."""
    for setting, path in (("model.tokenizer", recipe.model.tokenizer), ("model.path", recipe.model.path)):
        if path:
            with loading("processor", setting, path):
                if (files := ProcessorFiles.read(location(path))).parts:
                    break
    return files


def _bare_backend(tokenizer: Any) -> Any:
    """The Rust tokenizer within, if decoding adds nothing to it but a check of every id's type, or else None."""
    stock = transformers.PreTrainedTokenizerFast
    is_stock = all(getattr(type(tokenizer), name, None) is getattr(stock, name, ...) for name in ("decode", "_decode"))
    return tokenizer.backend_tokenizer if is_stock and not tokenizer.clean_up_tokenization_spaces else None


def _without(ids: list[int], hidden: frozenset[int | None]) -> list[int]:
    rest = ids[:-1] if ids and ids[-1] in hidden else ids  # most often, the end token is the only one
    return rest if hidden.isdisjoint(rest) else [token for token in rest if token not in hidden]


def vocabulary_in(source: Source) -> dict[str, int]:
    """Of another model than the policy. It is empty if that comes with no tokenizer, as it may."""
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(
            location(source.path), trust_remote_code=source.trust_remote_code
        ).get_vocab()
    except Exception:  # each kind fails differently without its files
        return {}
    return theirs if len(theirs) > _FEWEST_TOKENS else {}


def _end_tokens(path: str, config: Config, tokenizer_end: int | None) -> frozenset[int]:
    generation = generation_defaults(path, config)
    listed = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return frozenset(token for token in [*listed, tokenizer_end] if token is not None)
