"""MATH (Hendrycks et al., 2021) -> Parquet files with the columns and wording of verl's."""

from pathlib import Path
from typing import Any

from covey.data.boxes import boxed_answer
from covey.data.preparer import Preparer, Problem

SOURCE = "DigitalLearningGmbH/MATH-lighteval"
INSTRUCTION = "Let's think step by step and output the final answer within \\boxed{}."


def prepare(out: Path, source: Path | None = None) -> dict[Path, int]:
    """Write `train.parquet` and `test.parquet`, from a local folder or the Hub. Returns each file's row count."""
    needs = "a 'problem', and a 'solution' with its answer in \\boxed{...}"
    return Preparer(SOURCE, hub_folder="data", parse=_parse, needs=needs).prepare(out, source)


def _parse(record: dict[str, Any]) -> Problem | None:
    problem, solution = record.get("problem"), record.get("solution")
    truth = boxed_answer(solution) if isinstance(solution, str) else None
    if not (isinstance(problem, str) and problem.strip()) or truth is None:  # a few of MATH's boxes are empty
        return None
    return Problem(
        prompt=f"{problem} {INSTRUCTION}",
        truth=truth,
        extra_info={},
        other_columns={"level": record.get("level"), "type": record.get("type")},
    )
