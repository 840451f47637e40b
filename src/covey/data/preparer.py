"""A dataset as it was published -> Parquet files with the columns of verl's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from covey.data.readers import read_records
from covey.errors import UserError

SPLITS = ("train", "test")


@dataclass(frozen=True)
class Problem:
    prompt: str
    truth: str
    extra_info: dict[str, Any]
    other_columns: dict[str, Any]


@dataclass(frozen=True)
class Preparer:
    name: str  # the Hub's name for the dataset, and its rows' `data_source`
    hub_folder: str  # where the Hub keeps the wanted configuration
    parse: Callable[[dict[str, Any]], Problem | None]
    needs: str  # what a record must have for `parse` to accept it

    def prepare(self, out: Path, source: Path | None) -> dict[Path, int]:
        source = source or self._download()
        tables: dict[Path, pyarrow.Table] = {}
        for split in SPLITS:  # both are read first, so that a bad record leaves no half-made dataset
            paths, target = self._find(source, split), out / f"{split}.parquet"
            if target.resolve() in map(Path.resolve, paths):
                raise UserError(f"Writing to {out} would replace the files that are read. Choose another folder.")
            tables[target] = self._convert(paths, split)
        return write_tables(out, tables)

    def _download(self) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.name, repo_type="dataset", allow_patterns=f"{self.hub_folder}/*"))
        except Exception as error:  # the client lets its transport's errors through, and they share no base class
            raise UserError(
                f"Cannot download {self.name} from the Hugging Face Hub ({type(error).__name__}). Give a folder that "
                "holds its train.jsonl and test.jsonl: with --source, or with --local_dataset_path in the scripts."
            ) from error

    def _find(self, source: Path, split: str) -> list[Path]:
        shards = f"{split}-*.parquet"
        for pattern in (f"{split}.jsonl", f"{self.hub_folder}/{shards}", shards, f"{split}.parquet"):
            if paths := sorted(source.glob(pattern)):
                return paths
        raise UserError(
            f"{source} should be a folder with {split}.jsonl, or with the Hub's {self.hub_folder}/{shards}."
        )

    def _convert(self, paths: list[Path], split: str) -> pyarrow.Table:
        rows: list[dict[str, Any]] = []
        for place, record in (entry for path in paths for entry in read_records(path)):
            if (problem := self.parse(record)) is None:
                raise UserError(f"{place} should have {self.needs}.")
            rows.append(
                {
                    **problem.other_columns,
                    "data_source": self.name,
                    "prompt": [{"role": "user", "content": problem.prompt}],
                    "ability": "math",
                    "reward_model": {"style": "rule", "ground_truth": problem.truth},
                    "extra_info": {"split": split, "index": len(rows), **problem.extra_info},
                }
            )
        if not rows:
            raise UserError(f"{paths[0]} has no rows.")
        try:
            return pyarrow.Table.from_pylist(rows)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{paths[0]} holds broken text, or a column of mixed types: {error}.") from None


def write_tables(out: Path, tables: dict[Path, pyarrow.Table]) -> dict[Path, int]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        for target, table in tables.items():
            pyarrow.parquet.write_table(table, target)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror or error}. Choose another folder.") from None
    return {target: table.num_rows for target, table in tables.items()}
