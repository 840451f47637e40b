"""Files -> records, each with the place that a message about it should name."""

import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from covey import limits
from covey.data.columns import PROMPT_NAMES
from covey.data.csv_files import read_csv
from covey.data.json_files import read_json
from covey.errors import UserError

Record = tuple[str, dict[str, Any]]

_ROWS_AT_ONCE = 1024


def read_records(path: Path, header_names: Collection[str] = PROMPT_NAMES) -> Iterator[Record]:
    """A CSV file's header has one of `header_names`."""
    try:
        for place, record in _read(path, header_names):
            if not isinstance(record, dict):
                raise UserError(f"{place} should be an object with named fields, but is a {type(record).__name__}.")
            yield place, record
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short: {error}.") from None


def _read(path: Path, header_names: Collection[str]) -> Iterator[tuple[str, Any]]:
    name = path.name.lower()
    if name.endswith(".parquet"):
        return _read_parquet(path)
    if name.removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson")):
        return read_json(path)
    if name.removesuffix(".gz").endswith((".csv", ".tsv")):
        return read_csv(path, header_names)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name its files, as in {path / 'train*.parquet'}.")
    raise UserError(
        f"Cannot tell the format of {path}. Data files end in .parquet, .jsonl, .json, .csv or .tsv. From a "
        'spreadsheet, save it as "CSV UTF-8".'
    )


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow  # it is slow to import, and text has no need of it

    number = 0
    try:
        for batch in _batches(path):
            for index in range(len(batch) if batch.nbytes > limits.ROW_SIZE else 0):
                if batch.slice(index, 1).nbytes > limits.ROW_SIZE:
                    raise _too_large(f"{path}, row {number + index + 1}")
            for record in pyarrow.table(list(map(_as_typed, batch.columns)), batch.schema.names).to_pylist():
                number += 1
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from None


def _batches(path: Path) -> Iterator[Any]:
    """It may be a folder of parts, as Spark writes."""
    import pyarrow.dataset

    dataset, num_rows = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive"), 0
    for group in (group for part in dataset.get_fragments() for group in part.row_groups):
        if group.num_rows and group.total_byte_size > group.num_rows * limits.ROW_SIZE:
            raise _too_large(f"{path}, row {num_rows + 1}" + " or a later one" * (group.num_rows > 1))
        num_rows += group.num_rows
    return dataset.to_batches(batch_size=_ROWS_AT_ONCE, batch_readahead=1, fragment_readahead=1)


def _as_typed(column: Any) -> Any:
    """Widened in the usual way, a float32 of 0.1 would be 0.10000000149011612."""
    return column.cast("string").cast("float64") if column.type == "float32" else column


def _too_large(place: str) -> UserError:
    return UserError(
        f"{place} has over {limits.ROW_SIZE:,} bytes, which is the limit. Move what is large to a file of its own, and "
        "give its path."
    )
