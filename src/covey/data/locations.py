"""A name in `data.train_files` or `data.val_files` -> the files that it stands for, on this machine."""

import glob
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from covey.errors import UserError

HUB_EXAMPLE = "hf://datasets/openai/gsm8k/main/train-*.parquet"

_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?/?(.*)")
_PREPARED = ("gsm8k", "geo3k", "mmk12")
_DATA_FILE = re.compile(r"\.(parquet|jsonl?|ndjson|[ct]sv)(\.gz)?$")


def find_files(name: str, setting: str) -> list[Path]:
    """In the order of their names, so that it is the same in every run."""
    if "://" in name:
        return _from_hub(name, setting)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises an error for the home of no user)
    if path.exists():
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (pathlib's takes no absolute pattern)
        return list(map(Path, matches))
    hint = next((f" `covey data {known}` prepares it." for known in _PREPARED if known in name.lower()), "")
    if not path.is_absolute():
        hint += f" Paths are read from the current folder, {Path.cwd()}."
    if re.fullmatch(r"[\w.-]+/[\w-]+", name):
        hint += f" If it is on the Hugging Face Hub, write hf://datasets/{name}."
    raise UserError(f"data.{setting} names {path}, which does not exist.{hint}")


def _from_hub(name: str, setting: str) -> list[Path]:
    """The library keeps what it fetches, and uses that when the Hub cannot be reached."""
    from huggingface_hub import HfApi, snapshot_download

    if not (parts := _HUB.fullmatch(name)):
        raise UserError(
            f"data.{setting} names an address that covey does not read. Download the file, or name files on the "
            f"Hugging Face Hub, like {HUB_EXAMPLE}."
        )
    repository, revision, pattern = parts[1], parts[2] and unquote(parts[2]), parts[3]
    try:
        if pattern:
            folder = Path(snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=pattern))
            held = sorted(path for path in folder.rglob("*") if path.is_file())
            if matches := [path for path in held if fnmatchcase(path.relative_to(folder).as_posix(), pattern)]:
                return matches
        files = HfApi().list_repo_files(repository, repo_type="dataset", revision=revision)
    except Exception as error:  # the client lets its transport's errors through, and they share no base class
        raise UserError(
            f"data.{setting} names {name}, which cannot be fetched ({type(error).__name__}). Check the name and the "
            "network. For a private or gated dataset, run `hf auth login`."
        ) from error
    shards = dict.fromkeys(re.sub(r"\d+-of-\d+[^./]*", "*", file) for file in sorted(files) if _DATA_FILE.search(file))
    raise UserError(
        f"data.{setting} names {name}, which picks none of that dataset's files. After the dataset's name, put a slash "
        f"and one of: {', '.join(shards) or '(it has no data files)':.1000}"
    )
