"""The command line of verl's preprocessing scripts, for those in `examples/data_preprocess`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from covey.data import remote
from covey.errors import UserError


def main(prepare: Callable[[Path, Path | None], dict[Path, int]], default_out: str) -> None:
    parser = argparse.ArgumentParser(description="Write the dataset as train.parquet and test.parquet.")
    parser.add_argument("--local_save_dir", default=default_out, help="the folder to write to (%(default)s)")
    parser.add_argument("--local_dir", help="an older name for --local_save_dir, which it overrides")
    parser.add_argument("--local_dataset_path", help="a folder with the dataset, to read in place of the Hub")
    parser.add_argument("--hdfs_dir", help="a URL, such as hdfs://... or s3://..., to copy the written folder into")
    flags = parser.parse_args()

    out = flags.local_dir or flags.local_save_dir
    try:
        if not out or "://" in out:
            raise UserError(f"--local_save_dir should be a local folder, but is {out!r}. A URL goes in --hdfs_dir.")
        source = Path(flags.local_dataset_path).expanduser() if flags.local_dataset_path else None
        written = prepare(Path(out).expanduser(), source)
        for path, num_rows in written.items():
            print(f"Wrote {num_rows:,} rows to {path}.")
        if flags.hdfs_dir:
            for path in written:
                _upload(path, flags.hdfs_dir)
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")


def _upload(path: Path, url: str) -> None:
    # verl puts the folder itself into --hdfs_dir, so users' later commands expect its name in the path.
    target = f"{url.removesuffix('/')}/{path.parent.resolve().name}/{path.name}"
    try:
        remote.copy(str(path), target)
    except Exception as error:  # each store's driver fails in its own way
        raise UserError(f"Cannot copy {path} to {target}: {str(error).rstrip('.')}. Check --hdfs_dir.") from None
    print(f"Copied {path} to {target}.")
