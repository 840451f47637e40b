"""Files -> records, each with the place that a message about it should name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey.errors import UserError

Record = tuple[str, dict[str, Any]]


def read_records(path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".json", ".jsonl", ".ndjson"):
        raise UserError(f"Cannot tell the format of {path}. Data files end in .parquet, .jsonl or .json.")
    try:
        for place, record in _read_parquet(path) if suffix == ".parquet" else _read_json(path):
            if not isinstance(record, dict):
                raise UserError(f"{place} should be an object with named fields, but is a {type(record).__name__}.")
            yield place, record
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


def read_text(path: Path) -> str:
    """In whichever form of Unicode it was saved, with every line ending in a line feed."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # it is slow to import, and JSON has no need of it

    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from None
    return _numbered(path, records)


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """One array, or objects one after another. Either suffix is used for both, so the content decides."""
    text = read_text(path)
    try:
        if text.lstrip().startswith("["):
            yield from _numbered(path, json.loads(text))
        else:
            yield from _consecutive_objects(path, text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}.") from None


def _consecutive_objects(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decoder, line, previous, start = json.JSONDecoder(), 1, 0, 0
    while start < len(text):
        if text[start].isspace() or text[start] == "\ufeff":  # joined files have byte-order marks in the middle
            start += 1
            continue
        line += text.count("\n", previous, start)
        record, end = decoder.raw_decode(text, start)
        yield f"{path}, line {line}", record
        previous, start = start, end


def _numbered(path: Path, records: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{path}, row {number}", record) for number, record in enumerate(records, start=1))
