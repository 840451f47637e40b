"""A table as a spreadsheet saves it -> records. A cell stays text, so `007` and `1.50` are as they were typed."""

import ast
import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from covey import limits
from covey.data.columns import folded
from covey.data.text_files import read_lines, too_long
from covey.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
MOST_LINES_ABOVE = 100  # the header

_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[,;\t ]*', re.IGNORECASE)  # which Excel obeys
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NESTED_COLUMNS = frozenset(("reward_model", "extra_info", "tools", "images", "videos", "audios"))
_BOOLEANS = {"true": True, "false": False}


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(folded(cell.strip().strip('"')) for cell in self.cells)

    @property
    def num_filled(self) -> int:
        return sum(map(bool, self.keys))


def read_csv(path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The header is the first line with one of the `known` names, which are folded."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_SIZE))
    lines = read_lines(path)
    top = list(itertools.islice(lines, MOST_LINES_ABOVE + 1))
    if not (header := _find_header(path, top, known)):
        return
    names = _names(path, header)
    keys = list(map(folded, names))
    is_padded = any(cell != cell.strip() for cell in header.cells)  # as in `prompt, answer`, and then so are the rows
    lowered = [name.lower() for name in names]
    for place, cells in _rows(path, itertools.chain(top[header.line :], lines), header, is_padded):
        if is_padded:
            cells = [cell.strip() for cell in cells]
        if not any(map(str.strip, cells)) or (cells[0].lower() in lowered and _is_header(place, cells, lowered)):
            continue
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{place} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header on line {header.line} has "
                f"{len(names)}: {names!r:.200}. Give each row one for each column, with double quotes around any that "
                f"holds {header.delimiter!r} or a line break."
            )
        yield (
            place,
            {name: _value(place, key, cell) for name, key, cell in zip(names, keys, cells, strict=False) if key},
        )


def _is_header(place: str, cells: list[str], lowered: list[str]) -> bool:
    """Joined files repeat it."""
    again = [cell.lower() for cell in cells[: len(lowered)]]
    if again != lowered and sorted(again) == sorted(lowered):
        raise UserError(f"{place} repeats the header with its columns in another order. Start a second file there.")
    return again == lowered


def _find_header(path: Path, top: list[str], known: Collection[str]) -> _Header | None:
    """With no known name it is the first line, whose names the message about a missing column will list."""
    filled = [(number, line) for number, line in enumerate(top, 1) if line.strip(f'{DELIMITERS} "\xa0')]
    delimiters = "\t" + DELIMITERS if ".tsv" in path.name.lower() else DELIMITERS
    if filled and (stated := _SEPARATOR_LINE.fullmatch(filled[0][1])):
        delimiters, filled = stated[1], filled[1:]

    def readings(number: int, line: str) -> list[_Header]:
        """That with the most cells first."""
        ways = [_Header(number, each, next(csv.reader([line], delimiter=each))) for each in delimiters]
        return sorted(ways, key=lambda way: -len(way.cells))

    ways = (way for number, line in filled for way in readings(number, line))
    candidates = [way for way in ways if any(key in known for key in way.keys)]
    for header in candidates:
        is_first = header.line == filled[0][0]
        next_line = next((number for number, _ in filled if number > header.line), None)
        if _is_title(header, candidates, next_line) or (not is_first and _is_row(header, candidates, known)):
            continue
        if not is_first:
            logger.warning(f"{path}: line {header.line} is taken for the header, and what is above it is not read.")
        return header
    return readings(*filled[0])[0] if filled else None


def _is_title(line: _Header, candidates: list[_Header], next_line: int | None) -> bool:
    """One such as `Question`, just over a wider header."""
    return line.num_filled == 1 and any(other.line == next_line and other.num_filled > 1 for other in candidates)


def _is_row(line: _Header, candidates: list[_Header], known: Collection[str]) -> bool:
    """One whose `question` or `problem` is a label, which another row has in that column too."""
    keys = line.keys
    others = {other.keys for other in candidates if len(other.cells) == len(keys) and other.num_filled > 1} - {keys}
    return all(any(other[column] == key for other in others) for column, key in enumerate(keys) if key in known)


def _names(path: Path, header: _Header) -> list[str]:
    """A column with no name, such as pandas' index, is not read. Those at the end are no columns at all."""
    names = [cell.strip().strip('"') for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise UserError(f"{path}, line {header.line}: two columns are named {repeated[0]!r:.80}. Rename one.")
    return names


def _rows(path: Path, lines: Iterable[str], header: _Header, is_padded: bool) -> Iterator[tuple[str, list[str]]]:
    """Each with the line that it starts on."""
    size, place = 0, ""  # of the row that is being read

    def within_limit() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line) + 1) > limits.ROW_SIZE:
                raise too_long(place)
            yield line + "\n"

    reader = csv.reader(within_limit(), delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        size, place = 0, f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fault = "is never closed" if "end of data" in str(error) else "is closed before its cell ends"
            raise UserError(
                f"{place} has a double quote that {fault}. Put quotes around the whole cell, and double those within "
                'it: "A sign with ""Open"" on it".'
            ) from None
        if cells is None:
            return
        yield place, cells


def _value(place: str, column: str, cell: str) -> Any:
    """Messages and verl's nested columns are written as JSON, or by pandas as Python."""
    if column == "enable_thinking":
        return _BOOLEANS.get(cell.strip().lower(), cell or None)
    if not (_MESSAGES.match(cell) or (column in _NESTED_COLUMNS and cell.lstrip().startswith(("[", "{")))):
        return cell or None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UserError(f"{place}: {column!r} starts like JSON, but is not valid: {cell!r:.80}. Write it as JSON.")
