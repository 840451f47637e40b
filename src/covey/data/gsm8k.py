"""GSM8K as OpenAI published it -> Parquet files with the columns and wording of verl's."""

import re
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from covey.data.readers import read_records
from covey.errors import UserError

SOURCE = "openai/gsm8k"
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def prepare(out: Path, source: Path | None = None) -> dict[Path, int]:
    """Write `train.parquet` and `test.parquet`, from a local folder or the Hub. Returns each file's row count."""
    source = source or _download()
    splits = {out / f"{split}.parquet": _convert(_find(source, split), split) for split in ("train", "test")}
    if out.resolve() == source.resolve() and any(path.exists() for path in splits):
        raise UserError(
            f"Writing to {out} would replace the Parquet files that are read from it. Choose another --out."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path, rows in splits.items():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror or error}. Choose another --out.") from None
    return {path: len(rows) for path, rows in splits.items()}


def _download() -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(SOURCE, repo_type="dataset", allow_patterns="main/*"))
    except Exception as error:  # the client lets its transport's errors through, and they share no base class
        raise UserError(
            f"Cannot download {SOURCE} from the Hugging Face Hub ({type(error).__name__}). "
            "With --source, give a folder that holds its train.jsonl and test.jsonl."
        ) from error


def _find(source: Path, split: str) -> list[Path]:
    for pattern in (f"{split}.jsonl", f"main/{split}-*.parquet", f"{split}-*.parquet", f"{split}.parquet"):
        if paths := sorted(source.glob(pattern)):
            return paths
    raise UserError(f"{source} should be a folder with {split}.jsonl, or with the Hub's main/{split}-*.parquet.")


def _convert(paths: list[Path], split: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for place, record in (entry for path in paths for entry in read_records(path)):
        question, answer = record.get("question"), record.get("answer")
        number = re.search(r"#### (-?[0-9.,]+)", answer) if isinstance(answer, str) else None
        if not (isinstance(question, str) and number):
            raise UserError(f"{place} should have a 'question', and an 'answer' that ends in '#### <number>'.")
        rows.append(
            {
                "data_source": SOURCE,
                "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": number[1].replace(",", "")},
                "extra_info": {"split": split, "index": len(rows), "answer": answer, "question": question},
            }
        )
    if not rows:
        raise UserError(f"{paths[0]} has no rows.")
    return rows
