"""A row's images, videos and sounds: finding them in its record, and their places in its messages."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from covey.data.media_items import MediaError, Reach, read_item
from covey.errors import UserError
from covey.recipe.media import MediaSettings
from covey.types import Medium, MediumKind

Messages = list[dict[str, Any]]

KINDS: tuple[MediumKind, ...] = get_args(MediumKind)
_PART_KINDS = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}


def attach_media(
    place: str, record: dict[str, Any], messages: Messages, settings: MediaSettings
) -> tuple[Messages, tuple[Medium, ...]]:
    """The messages with a part in place of each mark, and what those parts stand for.

    A mark is one only if the record has its column. Elsewhere, as in a question about HTML, `<video>` is text.
    """
    keys = dict(zip(KINDS, (settings.image_key, settings.video_key, settings.audio_key), strict=True))
    columns = {kind: _as_list(record[key]) for kind, key in keys.items() if record.get(key) is not None}
    if not columns and not any(isinstance(message.get("content"), list) for message in messages):
        return messages, ()

    _check_numbering(place, messages, columns)
    marks = marks_of(columns)
    messages = [_with_parts(place, message, marks) for message in messages]
    slots = [
        part
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if part["type"] in KINDS
    ]
    wanted = Counter(slot["type"] for slot in slots if len(slot) == 1)
    for kind, key in keys.items():
        given = len(columns.get(kind, ()))
        only_repeats_parts = not wanted[kind] and given == sum(slot["type"] == kind for slot in slots)
        if wanted[kind] != given and not only_repeats_parts:
            raise UserError(
                f"{place}: the prompt has {wanted[kind]} <{kind}> {'mark' if wanted[kind] == 1 else 'marks'}, but "
                f"{key!r} holds {given}. Give one {kind} for each mark, or set media.{kind}_key to their column."
            )

    reach = Reach(Path(place.rpartition(", ")[0]).parent, settings.allow_urls)  # a place starts with its file
    waiting, media = {kind: iter(items) for kind, items in columns.items()}, list[Medium]()
    for slot in slots:
        kind = slot["type"]
        try:
            media.append(Medium(kind, read_item(kind, next(waiting[kind]) if len(slot) == 1 else slot, reach)))
        except MediaError as error:
            raise UserError(f"{place}: {name_of(kind, media)} {error}") from None
        slot.clear()  # a template needs to know no more than its kind
        slot["type"] = kind
    return messages, tuple(media)


def marks_of(kinds: Iterable[MediumKind]) -> re.Pattern[str]:
    """Like `<image>` and `<image_1>`. The group is the kind."""
    return re.compile(rf"<({'|'.join(kinds) or '(?!)'})(?:_\d+)?>")


def name_of(kind: MediumKind, earlier: Sequence[Medium]) -> str:
    """As a message calls the one that follows those: "image 2"."""
    return f"{kind} {1 + sum(medium.kind == kind for medium in earlier)}"


def texts_of(messages: Messages) -> Iterator[str]:
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            yield from (str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
        elif content:
            yield str(content)


def _check_numbering(place: str, messages: Messages, kinds: Iterable[MediumKind]) -> None:
    """Some data sets write `<image_1>`. Items are matched to marks by their order alone."""
    for kind in kinds:
        numbers = [int(number) for text in texts_of(messages) for number in re.findall(rf"<{kind}_(\d{{1,9}})>", text)]
        if numbers != sorted(set(numbers)):
            raise UserError(f"{place}: the <{kind}_N> marks are numbered {numbers}. Use each once, in rising order.")


def _as_list(column: Any) -> list[Any]:
    """A row's only item need not be in a list."""
    is_list = isinstance(column, list | tuple) or (isinstance(column, np.ndarray) and column.dtype == object)
    return list(column) if is_list else [] if isinstance(column, str) and not column else [column]


def _with_parts(place: str, message: dict[str, Any], marks: re.Pattern[str]) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, str) and marks.search(content):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        return message
    return {**message, "content": [piece for part in content for piece in _pieces(place, part, marks)]}


def _pieces(place: str, part: Any, marks: re.Pattern[str]) -> Iterator[dict[str, Any]]:
    if isinstance(part, str):
        part = {"text": part}
    if not isinstance(part, dict):
        raise UserError(f'{place}: a part of a message should be like {{"type": "text", "text": "..."}}: {part!r:.80}')
    # Parquet gives each part every field that any part has, and templates test for a field's presence.
    part = {name: value for name, value in part.items() if value is not None}
    stated = str(part.get("type") or next((name for name in ("text", *_PART_KINDS) if name in part), ""))
    if stated in _PART_KINDS:
        yield {**part, "type": _PART_KINDS[stated]}
    elif stated == "text" and marks.search(text := str(part.get("text"))):
        for index, piece in enumerate(marks.split(text)):
            if piece:
                yield {"type": piece} if index % 2 else {"type": "text", "text": piece}
    else:
        yield {**part, "type": stated}
