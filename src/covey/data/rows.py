"""Records -> checked rows, with the prompt ids that sampler and trainer will both use."""

import gc
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from covey import limits
from covey.data import counting, lookup
from covey.data.columns import Columns, truth_in
from covey.data.custom import ClassReader, Loaders
from covey.data.locations import find_files
from covey.data.media import attach_media, texts_of
from covey.data.order import permutation
from covey.data.readers import Record, read_records
from covey.errors import UserError
from covey.recipe.data import DataSettings
from covey.recipe.media import MediaSettings
from covey.types import Row

logger = logging.getLogger(__name__)

_ROLES = ("system", "user", "assistant", "tool")
_MISTAKEN_ROLES = ("", "human", "gpt", *_ROLES)  # some models have others, such as `developer`
_NO_IDS = torch.empty(0, dtype=torch.long)

PromptEncoder = Callable[[Sequence[Row]], Iterable[list[int]]]


@dataclass(frozen=True)
class Dataset:
    train: list[Row]
    validation: list[Row]


def read_dataset(
    settings: DataSettings,
    seed: int,
    keep_other_columns: bool = False,
    media: MediaSettings | None = None,
    loaders: Loaders | None = None,
    conversation_key: str | None = None,
) -> Dataset:
    """With no `media`, prompts must be plain text. `loaders` are for a dataset class.

    With a `conversation_key`, a row's messages are a whole conversation: that column, or else its prompt and answer.
    """
    named = DataSettings(task=settings.task) if settings.task else settings
    columns = Columns(named, media, conversation_key)

    def parsed(records: Iterable[Record], file: int = 0) -> list[Row]:
        key, source = columns.prompt_key, settings.default_source
        with nullcontext() if settings.dataset_class else _collector_paused():
            rows = [
                _parse(place, columns.arrange(place, record), key, source, keep_other_columns, media, file)
                for place, record in records
            ]
        if columns.has_answers and (without := [row.place for row in rows if row.ground_truth is None]):
            logger.warning(f"{len(without):,} of {len(rows):,} rows have no answer. The first is {without[0]}.")
        _check_roles(rows)
        return rows

    if settings.task:
        train, validation = map(parsed, {"lookup": lookup, "counting": counting}[settings.task].generate())
    else:
        read: Callable[[Sequence[str], str], Iterable[Record]] = partial(_read_files, columns)
        if settings.dataset_class:
            for_class = settings.model_copy(update={"prompt_key": columns.prompt_key})
            read = ClassReader(for_class, media or MediaSettings(), seed, loaders or {})
        parts = [[name] for name in settings.train_files] if settings.weights else [settings.train_files]
        train = [row for file, names in enumerate(parts) for row in parsed(read(names, "train_files"), file)]
        validation = parsed(read(settings.val_files, "val_files"))
    return Dataset(
        _subset(train, settings.max_train_rows, settings.shuffle, seed),
        _subset(validation, settings.max_val_rows, settings.shuffle_val, seed),
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes no cycles, and the collector would search the growing rows for them over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_roles(rows: Sequence[Row]) -> None:
    """Many templates write out any role, so the model would get a prompt in a form that it never learnt."""
    odd = {message["role"]: row for row in reversed(rows) for message in row.messages if message["role"] not in _ROLES}
    for role, row in odd.items():
        if role.strip(" .:").casefold() in _MISTAKEN_ROLES:
            logger.warning(f"{row.place} is the first with the role {role!r}. Models expect {', '.join(_ROLES)}.")


def _subset(rows: list[Row], size: int | None, at_random: bool, seed: int) -> list[Row]:
    if not (size and at_random):
        return rows[:size]
    return [rows[index] for index in sorted(permutation(len(rows), seed, "subset")[:size])]


def encode_dataset(dataset: Dataset, encode: PromptEncoder, settings: DataSettings) -> Dataset:
    return Dataset(
        _encode(dataset.train, "training", encode, settings),
        _encode(dataset.validation, "validation", encode, settings),
    )


def _read_files(columns: Columns, names: Sequence[str], setting: str) -> Iterator[Record]:
    for name in names:
        paths = find_files(name, setting)
        records = (record for path in paths for record in read_records(path, columns.header_names))
        if not (first := next(records, None)):
            raise UserError(f"data.{setting} names {paths[0]}, which has no rows.")
        yield first
        yield from records


def _parse(
    place: str,
    record: dict[str, Any],
    prompt_key: str,
    default_source: str,
    keep_other_columns: bool,
    settings: MediaSettings | None,
    file: int,
) -> Row:
    messages = as_messages("" if record[prompt_key] is None else record[prompt_key], place, prompt_key)
    is_blank = not any(str(message.get("content") or "").strip() for message in messages)
    messages, media = attach_media(place, record, messages, settings) if settings else (messages, ())
    if is_blank and not media:
        raise UserError(f"{place}: the prompt is empty. Fill it in, or remove the row.")
    if not settings and any(record.get(column) for column in ("images", "videos")):
        raise UserError(
            f"{place} has images or videos. covey takes only text as a prompt; remove that column to go on."
        )
    for column, example in (("reward_model", '{"ground_truth": "42"}'), ("extra_info", '{"level": 3}')):
        if not isinstance(record.get(column), dict | None):
            raise UserError(f"{place}: {column!r} should be an object like {example}, but is {record[column]!r:.80}.")
    return Row(
        place=place,
        messages=messages,
        data_source=sys.intern(str(record.get("data_source") or default_source)),
        ground_truth=truth_in(place, record.get("reward_model") or {}),
        extra_info=record.get("extra_info") or {},
        prompt_ids=_NO_IDS,
        others=record if keep_other_columns else {},
        media=media,
        agent=str(record.get("agent_name") or "") or None,
        file=file,
    )


def as_messages(prompt: Any, place: str, column: str) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise UserError(
            f'{place}: {column!r} should be text, or a list like [{{"role": "user", "content": "..."}}], '
            f"but is {prompt!r:.80}."
        )
    if (length := sum(map(len, texts_of(messages)))) > limits.MESSAGE_CHARACTERS:
        raise UserError(
            f"{place}: {column!r} has {length:,} characters, and the limit is {limits.MESSAGE_CHARACTERS:,}. Shorten "
            "it, or remove the row."
        )
    return messages


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return message.get("content") is not None or bool(message.get("tool_calls"))


def _encode(rows: Sequence[Row], split: str, encode: PromptEncoder, settings: DataSettings) -> list[Row]:
    limit, kept, num_overlong = settings.max_prompt_length, [], 0
    for row, ids in zip(rows, encode(rows), strict=True):
        if not ids:
            raise UserError(f"{row.place}: the chat template made an empty prompt of it. Check model.chat_template.")
        if len(ids) > limit:
            num_overlong += 1
            if settings.overlong == "error":
                raise UserError(
                    f"{row.place}: the prompt has {len(ids)} tokens, and data.max_prompt_length is {limit}. "
                    "Raise that, or set data.overlong to drop, left, right or middle."
                )
            if settings.overlong == "drop":
                continue
            if row.media:
                raise UserError(
                    f"{row.place}: the prompt has {len(ids)} tokens, and data.max_prompt_length is {limit}. One with "
                    f"{row.media[0].kind} tokens cannot be cut. Raise the limit, or set data.overlong=drop."
                )
            head = {"left": 0, "middle": limit // 2, "right": limit}[settings.overlong]
            ids = ids[:head] + ids[len(ids) - (limit - head) :]
        kept.append(
            replace(row, prompt_ids=torch.from_numpy(np.array(ids, np.int64)))
        )  # torch.tensor is 8 times slower
    if rows and not kept:
        raise UserError(f"Every {split} prompt is over {limit} tokens. Raise data.max_prompt_length.")
    if num_overlong:
        verb = "Dropped" if settings.overlong == "drop" else "Cut"
        logger.warning(f"{verb} {num_overlong} of {len(rows)} {split} prompts for being over {limit} tokens.")
    return kept
