"""GSM8K as OpenAI published it -> Parquet files with the columns and wording of verl's."""

import re
from pathlib import Path
from typing import Any

from covey.data.preparer import Preparer, Problem

SOURCE = "openai/gsm8k"
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def prepare(out: Path, source: Path | None = None) -> dict[Path, int]:
    """Write `train.parquet` and `test.parquet`, from a local folder or the Hub. Returns each file's row count."""
    needs = "a 'question', and an 'answer' that ends in '#### <number>'"
    return Preparer(SOURCE, hub_folder="main", parse=_parse, needs=needs).prepare(out, source)


def _parse(record: dict[str, Any]) -> Problem | None:
    question, answer = record.get("question"), record.get("answer")
    number = re.search(r"#### (-?[0-9.,]+)", answer) if isinstance(answer, str) else None
    if not (isinstance(question, str) and question.strip() and number):
        return None
    return Problem(
        prompt=f"{question} {INSTRUCTION}",
        truth=number[1].replace(",", ""),
        extra_info={"answer": answer, "question": question},
        other_columns={},
    )
