"""The CPU time and peak memory of start-up, up to where the weights would load, as the data grows.

    python benchmarks/start_up.py --rows 100000 1000000 --formats parquet jsonl json csv

Each case runs in a fresh process. It reads made-up word problems, checks their answers against GSM8K's rule, applies
the chat template, tokenizes, and draws the first batch. Imports are not counted, in time or in memory.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

FORMATS = ("parquet", "jsonl", "json", "csv")
PROBLEM = (
    "A farm has {} hens, and each lays {} eggs a week. The farmer keeps {} eggs every week for the kitchen, and takes "
    "the rest to the market on Saturday. How many eggs does she take to the market? Give the answer after ####."
)


def problems(count: int) -> Iterator[tuple[str, str]]:
    generator = random.Random(0)
    for _ in range(count):
        hens, eggs, kept = (generator.randrange(*span) for span in ((100, 1000), (2, 8), (10, 100)))
        yield PROBLEM.format(hens, eggs, kept), str(hens * eggs - kept)


def records(count: int) -> Iterator[dict[str, Any]]:
    for index, (question, answer) in enumerate(problems(count)):
        yield {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"split": "train", "index": index},
        }


def write(path: Path, count: int) -> None:
    """A CSV file has two columns, and the others have verl's."""
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(itertools.chain([("Question", "Answer")], problems(count)))
        elif path.suffix == ".json":
            json.dump(list(records(count)), file)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(count))


def measure(path: Path, model: str) -> tuple[float, float]:
    """In seconds, on all threads, and in MiB."""
    from covey.assemble.text.preparation import prepare
    from covey.recipe import load_recipe

    source = {"data.default_source": "openai/gsm8k"} if path.suffix == ".csv" else {}
    recipe = load_recipe({"model.path": model, "data.train_files": path, "reward.workers": 1, **source})
    before, started = psutil.Process().memory_info().rss, time.process_time()
    with prepare(recipe) as preparation:
        preparation.plan.draws(1)
        seconds = time.process_time() - started
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=FORMATS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its weights are not read")
    flags = parser.parse_args()
    print("| Format | Rows | File, MiB | CPU time, s | Peak memory, MiB |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for suffix, count in itertools.product(flags.formats, flags.rows):
            with tempfile.TemporaryDirectory() as folder:
                fresh.submit(write, path := Path(folder, f"train.{suffix}"), count).result()
                seconds, memory = fresh.submit(measure, path, flags.model).result()
                size = path.stat().st_size / 2**20
                print(f"| {suffix} | {count:,} | {size:,.0f} | {seconds:.1f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
