"""One JSON array, or values one after another -> those values. Either suffix is used for both, so the text decides."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey import limits
from covey.data.text_files import TextFile, open_text, too_long
from covey.errors import UserError

PIECE_SIZE = 2**20

_VISIBLE = re.compile(r"[^\s\ufeff]")  # joined files have byte-order marks in the middle
_LONGEST_TOKEN = len("\\ud83d\\ude00")  # but for a string
_decode = json.JSONDecoder().raw_decode


def read_json(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        cursor = _Cursor(file)
        if cursor.skip("["):
            yield from _elements(cursor, str(path))
            return
        while cursor.peek():
            place = f"{path}, line {cursor.line}"
            yield place, cursor.value(place)


def _elements(cursor: "_Cursor", name: str) -> Iterator[tuple[str, Any]]:
    number = 0
    while not cursor.skip("]"):
        if number and not cursor.skip(","):
            raise cursor.invalid("Expecting ',' or ']'")
        number += 1
        cursor.peek()
        place = f"{name}, row {number}" + f" (line {cursor.line})" * (cursor.line > 1)
        yield place, cursor.value(place)
    if cursor.peek():
        raise cursor.invalid('There is more after the array. Each row should be an object, like {"prompt": "..."}')


class _Cursor:
    """A position in the file. It holds only the text from there to the end of the last piece that it read."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._text, self._at = file, "", 0
        self.line = 1
        self._line_start = 0  # in `_text`, so negative if it was in an earlier piece

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it. There is none at the end."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                offset = error.pos - self._at
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if may_go_on and len(self._text) - self._at > limits.ROW_SIZE:
                    raise too_long(place) from None
                if not (may_go_on and self._read_more()):
                    start = self.line
                    self._move(self._at + offset)
                    whose = f", in the row that starts on line {start}" * (self.line > start)
                    raise self.invalid(error.msg.removesuffix(" at").removesuffix(" starting") + whose) from None
            except RecursionError:
                raise UserError(f"{place} is nested too deeply to be read. Flatten it, or remove the row.") from None
            except ValueError:
                raise UserError(f"{place} has a number with too many digits. Put it in quotes.") from None
            else:
                if end - self._at > limits.ROW_SIZE:
                    raise too_long(place)
                self._move(end)
                return value

    def invalid(self, problem: str) -> UserError:
        column = self._at - self._line_start + 1
        return UserError(f"{self._file.path}, line {self.line}, column {column} is not valid JSON: {problem}.")

    def _move(self, to: int) -> None:
        if count := self._text.count("\n", self._at, to):
            self.line += count
            self._line_start = self._text.rfind("\n", self._at, to) + 1
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is held, so that all the tries at a long row cost no more than twice the last."""
        rest = self._text[self._at :]
        piece = self._file.read(max(PIECE_SIZE, min(len(rest), limits.ROW_SIZE - len(rest))))
        self._text, self._line_start, self._at = rest + piece, self._line_start - self._at, 0
        return bool(piece)
