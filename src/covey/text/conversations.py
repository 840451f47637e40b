"""A conversation -> the tokens that the model would have read and written, had it spoken the assistant's turns.

A turn is what the chat template adds, for that message, to the prompt that asks for it, up to the end token. Turns
share a stream while each one's prompt goes on from the turn before. Some templates rewrite earlier turns, as Qwen3's
does when it drops their thinking. A new stream then starts, so that no turn is trained in a context it would not have.
"""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from covey.errors import UserError
from covey.text.tokenizer import Tokenizer
from covey.types import Row

Messages = Sequence[dict[str, Any]]

_CONTEXT = 64  # characters before a piece of text that may decide how it is tokenised


@dataclass(frozen=True, eq=False)
class Stream:
    ids: np.ndarray
    mask: np.ndarray  # true for the assistant's tokens
    prompt_length: int  # of the first ids, none of which is the assistant's

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, head: int, tail: int) -> Self | None:
        """Only so many tokens from its start and from its end, unless that leaves nothing to learn."""
        kept = np.r_[:head, len(self) - tail : len(self)]
        ids, mask = self.ids[kept], self.mask[kept]
        mask[0] = False  # nothing predicts it
        if not len(trained := mask.nonzero()[0]):
            return None
        end = trained[-1] + 1
        prompt_length = self.prompt_length if self.prompt_length <= head else int(trained[0])
        return replace(self, ids=ids[:end], mask=mask[:end], prompt_length=prompt_length)


class _Piece(NamedTuple):
    text: str
    is_turn: bool


class Conversations:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        ends = [tokenizer.decode_prompt([token], verbatim=True) for token in sorted(tokenizer.end_tokens)]
        end = "|".join(re.escape(text) for text in ends if text) or "(?!)"
        self._ends = re.compile(rf"({end})(?:\s*(?:{end}))*")

    def streams(self, row: Row, rest: Messages) -> list[Stream]:
        """`row` has the messages before the first turn, and their ids. `rest` starts with that turn."""
        prompt = self._render(row, [], asks=True)
        if self._quotes_arguments(row, rest):
            rest = [_with_read_arguments(row, message) for message in rest]
        return [self._encoded(row, prompt, pieces) for pieces in self._pieces(row, prompt, rest)]

    def _quotes_arguments(self, row: Row, rest: Messages) -> bool:
        """OpenAI's form has them as JSON text. Some templates want that, but Qwen2.5's would make JSON of it again."""
        given = (function.get("arguments") for message in rest for function in _functions_in(message))
        quoted = [json.dumps(text, ensure_ascii=False) for text in given if isinstance(text, str)]
        whole = self._render(row, rest, asks=False) if quoted else ""
        return any(text in whole for text in quoted)

    def _pieces(self, row: Row, prompt: str, rest: Messages) -> list[list[_Piece]]:
        streams: list[list[_Piece]] = []
        written = ""
        for index in (index for index, message in enumerate(rest) if message["role"] == "assistant"):
            before = self._render(row, rest[:index], asks=True) if index else prompt
            turn = self._turn(row, before, rest[: index + 1])
            if not streams or not before.startswith(written):
                written = prompt if before.startswith(prompt) else before
                streams.append([_Piece(written, False)])
            streams[-1] += [_Piece(before[len(written) :], False), _Piece(turn, True)]
            written = before + turn
        return streams

    def _turn(self, row: Row, before: str, messages: Messages) -> str:
        whole, number = self._render(row, messages, asks=False), len(row.messages) + len(messages)
        if not whole.startswith(before):
            raise UserError(
                f"{row.place}: the chat template asks for message {number} with a prompt that ends {before[-60:]!r}, "
                "but does not write the message after that prompt, so the model could not have said it. Check "
                "enable_thinking against the row's thinking, or set model.chat_template."
            )
        turn = whole[len(before) :]
        if ends := list(self._ends.finditer(turn)):
            turn = turn[: ends[-1].end(1)]  # the model would have stopped at the first of that run
        if not turn or not all(sign in turn for sign in _signs_of(messages[-1])):
            raise UserError(
                f"{row.place}: the chat template leaves out the text or the tool calls of message {number}, the "
                "assistant's, so the model would learn to say nothing there. Fix the row, or set model.chat_template."
            )
        return turn

    def _encoded(self, row: Row, prompt: str, pieces: Sequence[_Piece]) -> Stream:
        """No token spans two pieces, since none would in sampling."""
        first, *later = pieces
        if first.text == prompt:
            ids = row.prompt_ids.tolist()
        elif row.media:
            raise UserError(
                f"{row.place} has media, and the chat template rewrites their prompt once later turns follow. "
                "Keep only the first of the assistant's turns, or set model.chat_template."
            )
        else:
            ids = self._tokenizer.encode([first.text])[0]
        prompt_length, mask, context = len(ids), [False] * len(ids), first.text
        for text, is_turn in later:
            added = self._following(context[-_CONTEXT:], text) if text else []
            ids, mask, context = ids + added, mask + [is_turn] * len(added), context[-_CONTEXT:] + text
        if not self._tokenizer.placeholders.isdisjoint(ids[prompt_length:]):
            raise UserError(
                f"{row.place} has media, or a token that stands for them, after the assistant has begun to speak. "
                "Only the messages before its first turn may."
            )
        if max(ids) >= self._tokenizer.size:
            raise UserError(
                f"{row.place} holds token {max(ids)}, but the model has only {self._tokenizer.size}. "
                "Set model.tokenizer to the model's own."
            )
        return Stream(np.array(ids, np.int32), np.array(mask), prompt_length)

    def _following(self, context: str, text: str) -> list[int]:
        """Not the text alone, if that can be helped: some tokenizers put a space before whatever they are given."""
        known, both = self._tokenizer.encode([context, context + text])
        return both[len(known) :] if both[: len(known)] == known else self._tokenizer.encode([text])[0]

    def _render(self, row: Row, more: Messages, asks: bool) -> str:
        options = {**row.template_options, **({} if asks else {"add_generation_prompt": False})}
        return self._tokenizer.render(replace(row, messages=[*row.messages, *more], template_options=options))


def _functions_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [call.get("function") or call for call in message.get("tool_calls") or ()]


def _with_read_arguments(row: Row, message: dict[str, Any]) -> dict[str, Any]:
    message = copy.deepcopy(message)
    for function in _functions_in(message):
        if isinstance(text := function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(text.strip() or "{}")
            except (ValueError, RecursionError):
                raise UserError(
                    f"{row.place}: the arguments of its call of {function['name']!r:.80} should be an object, or that "
                    f"as JSON, but are {text!r:.80}."
                ) from None
    return message


def _signs_of(message: dict[str, Any]) -> list[str]:
    """What any template writes of a message. It may trim the text, move its thinking, or drop it beside a call."""
    if functions := _functions_in(message):
        return [function["name"] for function in functions]
    content = message["content"]
    return (content if isinstance(content, str) else " ".join(part["text"] for part in content)).split()[-1:]
