"""Prompts that ask for some text in a picture, one a line -> Parquet files with the columns of VeRL-Omni's."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import pyarrow

from covey.data.preparer import SPLITS, write_tables
from covey.data.quotes import first_quoted
from covey.data.text_files import read_lines
from covey.errors import UserError

logger = logging.getLogger(__name__)

Layout = Literal["qwen_image", "sd3"]

SOURCE = "flow_grpo/ocr"
PUBLISHED_AT = "https://github.com/yifan123/flow_grpo/tree/main/dataset/ocr"
SYSTEM_PROMPT = (  # the one that Qwen-Image was trained with
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)


def prepare(out: Path, source: Path, layout: Layout = "qwen_image") -> dict[Path, int]:
    """Write `train.parquet` and `test.parquet`, from `train.txt` and `test.txt`. Returns each file's row count."""
    tables = {}
    for split in SPLITS:
        path = source / f"{split}.txt"
        rows = [
            {
                "data_source": SOURCE,
                **_prompt_columns(prompt, layout),
                "ability": "ocr",
                "reward_model": {"style": "model", "ground_truth": target},
                "extra_info": {"split": split, "index": index},
            }
            for index, (prompt, target) in enumerate(_prompts_with_targets(path))
        ]
        if not rows:
            raise UserError(f'{path} has no prompt with a target. Each line should be like: a sign that says "Open"')
        tables[out / f"{split}.parquet"] = pyarrow.Table.from_pylist(rows)
    return write_tables(out, tables)


def _prompt_columns(prompt: str, layout: Layout) -> dict[str, Any]:
    if layout == "sd3":
        return {"prompt": [{"role": "user", "content": prompt}]}
    return {
        column: [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": text}]
        for column, text in (("prompt", prompt), ("negative_prompt", " "))
    }


def _prompts_with_targets(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(_read_lines(path), start=1):
        quoted = first_quoted(line)
        if quoted and quoted.strip():
            yield line, quoted
        elif line.strip():
            problem = "it has no text in double quotes" if quoted is None else "its first quotes are empty"
            logger.warning(f"{path}, line {number} is left out, since {problem}: {line!r:.100}")


def _read_lines(path: Path) -> list[str]:
    try:
        return list(read_lines(path))
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Give a folder with train.txt and test.txt, which hold one prompt a "
            f"line. Flow-GRPO's are at {PUBLISHED_AT}"
        ) from None
