"""The files of a run. Nothing that an earlier run wrote is ever replaced."""

import fcntl
import itertools
import json
import logging
import math
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self, TextIO

import yaml

from covey.errors import UserError
from covey.recipe import Recipe
from covey.recipe.settings import RunSettings
from covey.types import Group, T
from covey.version import __version__

logger = logging.getLogger(__name__)

_RESULTS = ("metrics.jsonl", "samples", "validation", "model", "model-unfinished")


def check_unused(settings: RunSettings) -> None:
    if settings.dir is None:
        return
    path = Path(settings.dir).expanduser()
    taken = [name for name in _RESULTS if (path / name).exists()]
    recipe = path / "recipe.yaml"  # one that we wrote, for a run that got nowhere, may go; the user's own may not
    if recipe.is_file() and b"\nversions:\n" not in recipe.read_bytes():
        taken.append(recipe.name)
    if taken:
        raise UserError(f"The run folder {path} already holds {', '.join(taken)}. Set run.dir to another folder.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model"
        self.unfinished_model_path = path / "model-unfinished"

    @classmethod
    @contextmanager
    def create(cls, recipe: Recipe) -> Iterator[Self]:
        """The folder is this run's alone until the block ends, or the process does."""
        path = Path(recipe.run.dir or "runs").expanduser()
        with ExitStack() as stack:
            try:
                path.mkdir(parents=True, exist_ok=True)
                if recipe.run.dir is None:
                    path = _claim_new(path, recipe.run.name)
                check_unused(recipe.run)
                file = stack.enter_context((path / "recipe.yaml").open("a", encoding="utf-8"))
                _lock(file, path)
                file.truncate(0)
                print(_resolved(recipe, path), end="", file=file, flush=True)
            except OSError as error:
                raise UserError(f"Cannot write the run folder {path}: {error.strerror}. Set run.dir.") from None
            yield cls(path)

    def append_metrics(self, step: int, values: Mapping[str, float]) -> None:
        data = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        _append_lines(self.path / "metrics.jsonl", [{"step": step, "data": data}])

    def dump(self, kind: str, step: int, groups: Sequence[Group[T]]) -> None:
        """One line for each response, in training order."""
        lines = (
            {
                **score.details,
                **sample.record(),
                "gts": group.draw.row.ground_truth,
                "score": score.value,
                **({"reward": score.value} if group.draw.validation else {}),
                "step": step,
                "uid": group.draw.index,
            }
            for group in groups
            for sample, score in zip(group.samples, group.scores, strict=True)
        )
        (self.path / kind).mkdir(exist_ok=True)
        _append_lines(self.path / kind / f"{step}.jsonl", lines)


def _lock(file: TextIO, folder: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another run is using the folder {folder}. Set run.dir to another.") from None
    except OSError as error:  # some cluster file systems have no locks
        logger.warning(f"Cannot lock {folder} ({error.strerror}). Take care that no other run uses it.")


def _claim_new(parent: Path, name: str) -> Path:
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)  # atomic, so two runs that start together get two folders
        except FileExistsError:
            continue
        return path
    raise AssertionError("unreachable")


def _resolved(recipe: Recipe, path: Path) -> str:
    settings = json.loads(json.dumps(recipe.model_dump(), default=repr))  # options given in Python may be any object
    settings["run"]["dir"] = str(path)
    settings["versions"] = {"covey": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "tokenizers", "triton"):
        try:
            settings["versions"][package] = version(package)
        except PackageNotFoundError:
            settings["versions"][package] = None
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    # A reward function may return half of a surrogate pair, which has no UTF-8 form but has a JSON escape.
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
