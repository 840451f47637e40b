"""The files of a run. Nothing that an earlier run wrote is ever replaced, except for steps that a resume runs again."""

import itertools
import json
import logging
import math
import platform
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

import pydantic_core
from safetensors import SafetensorError

from covey.errors import RunError, UserError
from covey.paths import obey_umask
from covey.recipe import Recipe
from covey.recipe.loading import to_yaml
from covey.report import ADVANTAGES, MAX_LINES, PAGE
from covey.run.lock import locked
from covey.run.shelf import BEST, LATEST, Shelf
from covey.run.trackers.file import metrics_line
from covey.types import Attachment, Column, Group, T
from covey.version import __version__

logger = logging.getLogger(__name__)

History = dict[int, dict[str, float]]

PROFILES = "profile"
_MODELS, _DUMPS = ("model", "model-unfinished"), ("samples", "validation")
_RESULTS = ("metrics.jsonl", *_DUMPS, *_MODELS)


def as_json(recipe: Recipe) -> dict[str, Any]:
    return json.loads(json.dumps(recipe.model_dump(), default=repr))  # options given in Python may be any object


def check_usable(recipe: Recipe, checkpoint: Path | None) -> None:
    """Whether this run, which starts from `checkpoint` or afresh, may use the folder that it names."""
    path = Path(recipe.run.dir or "").expanduser()
    settings, taken = path / "recipe.yaml", _results(path)
    is_ours = settings.is_file() and b"\nversions:\n" in settings.read_bytes()
    if settings.exists() and not is_ours:
        taken.append(settings.name)
    elif recipe.validation.only:
        return
    goes_on = is_ours and (recipe.run.reuse_dir or recipe.checkpoint.every)
    if taken and not goes_on and not (_is_within(checkpoint, path) and settings.name not in taken):
        reuse = ", or run.reuse_dir=true to move these aside" if is_ours else ""
        raise UserError(
            f"The run folder {path} already holds {', '.join(taken)}. Set run.dir to another folder{reuse}."
        )
    trained = (recipe.model.path, recipe.model.tokenizer, recipe.critic.path, recipe.lora.adapter)
    asked = (recipe.judge.model, recipe.reward_model.path, *(t.path for t in recipe.distillation.teachers.values()))
    for source in filter(None, (*trained, *asked)):
        if any(Path(source).expanduser().resolve().is_relative_to((path / name).resolve()) for name in taken):
            raise UserError(f"This run starts from {source}, which it would move or replace. Set run.dir to another.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.shelf = path, Shelf(path)
        self._metrics_path = path / "metrics.jsonl"

    @classmethod
    @contextmanager
    def claim(cls, recipe: Recipe) -> Iterator[Self]:
        """The folder is this run's alone until the block ends, or the process does. Nothing in it changes yet."""
        path = Path(recipe.run.dir or "runs").expanduser()
        with ExitStack() as stack:
            try:
                for missing in reversed([folder for folder in (path, *path.parents) if not folder.exists()]):
                    stack.callback(_remove_if_unused, missing)
                path.mkdir(parents=True, exist_ok=True)
                # Looking at a run's checkpoint must not disturb that run, which may still be going.
                if recipe.run.dir is None or (recipe.validation.only and _results(path)):
                    path = _claim_new(path, "validation-only" if recipe.run.dir else recipe.run.name)
                    stack.callback(_remove_if_unused, path)
                stack.enter_context(locked(path))
            except OSError as error:
                raise UserError(f"Cannot write the run folder {path}: {error.strerror}. Set run.dir.") from None
            yield cls(path)

    def begin(self, recipe: Recipe, checkpoint: Path | None, step: int) -> History:
        """Leave in the folder only what led up to `checkpoint`, of step `step`. Returns the metrics of that."""
        with self._writing():
            if _is_within(checkpoint, self.path):
                history = self._rewind(step)
            else:
                history = {}
                if (results := _results(self.path)) or (self.path / PAGE).exists():
                    self._set_aside([LATEST, BEST, *results, "trackers", PROFILES, PAGE, ADVANTAGES])
            self.shelf.sweep()
            _replace(self.path / "recipe.yaml", _resolved(recipe, self.path))
        return history

    def run_id(self) -> str:
        """It names this run in trackers, across restarts."""
        path = self.path / "trackers" / "run_id"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            _replace(path, secrets.token_hex(8))
        return path.read_text()

    def append_metrics(self, step: int, values: Mapping[str, float]) -> None:
        with self._writing(), self._metrics_path.open("a") as file:
            file.write(metrics_line(step, values))

    def rewrite_metrics(self, history: History) -> None:
        with self._writing():
            _replace(self._metrics_path, "".join(itertools.starmap(metrics_line, history.items())))

    def dump(self, folder: Path, step: int, groups: Sequence[Group[T]]) -> dict[T, Path]:
        with self._writing():
            return write_samples(folder / f"{step}.jsonl", step, groups)

    def dump_advantages(self, step: int, groups: Sequence[Group[T]]) -> None:
        """For the page: those of the responses that it can show. A dump has only what is the same on any machine."""
        if not groups or Column.ADVANTAGE not in groups[0].columns:
            return
        means = list(itertools.islice(itertools.chain.from_iterable(map(_mean_advantages, groups)), MAX_LINES))
        with suppress(OSError):  # the page does without, and is the one to tell of a folder that cannot be written
            (self.path / ADVANTAGES).mkdir(exist_ok=True)
            (self.path / ADVANTAGES / f"{step}.json").write_bytes(_json_line(means))

    def save_model(self, export: Callable[[Path], None], finished: bool) -> None:
        """It takes the place of any that this run saved before it was resumed."""
        path = self.path / _MODELS[not finished]
        partial = self.path / "model.partial"  # so that a folder with the real name is always whole
        with self._writing():
            shutil.rmtree(partial, ignore_errors=True)
            export(partial)
            obey_umask(partial)
            for name in _MODELS if finished else _MODELS[1:]:
                shutil.rmtree(self.path / name, ignore_errors=True)
            partial.rename(path)
        logger.info(f"Saved the model to {path}.")

    def set_validation_aside(self, step: int, dumps: Path) -> Path:
        """Before a resumed run replaces that step's result with another. `dumps` may be outside the run folder."""
        with self._writing():
            target = self._new_earlier()
            shutil.copy(self._metrics_path, target)
            for path in filter(Path.exists, (dumps / f"{step}.jsonl", dumps / str(step))):
                (target / "validation").mkdir(exist_ok=True)
                shutil.move(path, target / "validation")
        return target

    def _rewind(self, step: int) -> History:
        self.shelf.point(LATEST, step)
        dumps = [path for kind in _DUMPS for path in self.path.glob(f"{kind}/*.jsonl")]
        dumps = [path for path in dumps if path.stem.isdecimal() and int(path.stem) > step]
        attachments = [path.with_suffix("") for path in dumps]
        if later := [self.shelf.path(other).name for other in self.shelf.steps() if other > step]:
            names = [str(path.relative_to(self.path)) for path in (*dumps, *attachments)]
            self._set_aside([*names, *_MODELS, *later], copied=["metrics.jsonl", PAGE])
        for path, its_files in zip(dumps, attachments, strict=True):
            shutil.rmtree(its_files, ignore_errors=True)
            path.unlink(missing_ok=True)
        for path in self.path.glob(f"{ADVANTAGES}/*.json"):
            if path.stem.isdecimal() and int(path.stem) > step:
                path.unlink()
        history = {logged: values for logged, values in _read_metrics(self._metrics_path) if logged <= step}
        self.rewrite_metrics(history)
        return history

    def _set_aside(self, names: Sequence[str], copied: Sequence[str] = ()) -> None:
        target = self._new_earlier()
        for name in ("recipe.yaml", *copied):
            with suppress(FileNotFoundError):
                shutil.copy(self.path / name, target)
        for name in names:
            if (self.path / name).exists():
                (target / name).parent.mkdir(exist_ok=True)
                (self.path / name).rename(target / name)
        logger.warning(f"{self.path} held results that this run does not go on from. They are now in {target}.")

    def _new_earlier(self) -> Path:
        return _claim_new(self.path, "earlier", numbered_from_first=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write in {self.path}: {error}.") from error


def write_samples(path: Path, step: int, groups: Sequence[Group[T]]) -> dict[T, Path]:
    """One line for each response, in the order drawn. Returns where the outputs that are files went, beside `path`."""
    scored = [(g.draw, sample, score) for g in groups for sample, score in zip(g.samples, g.scores, strict=True)]
    files, attachments = {}, path.absolute().with_suffix("")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=2**20) as file:
        for row, (draw, sample, score) in enumerate(scored):
            record = sample.record()
            if not isinstance(output := record["output"], str) and isinstance(output, Attachment):
                attachments.mkdir(exist_ok=True)
                files[sample] = output.save(attachments / str(row))
                record["output"] = str(files[sample])
            rest = {"gts": _plain(draw.row.ground_truth), "score": score.value}
            rest |= {"reward": score.value} if draw.validation else {}
            file.write(_json_line({**score.details, **record, **rest, "step": step, "uid": draw.index}))
            time.sleep(0)  # or a thread that is launching kernels would wait 5 ms for the interpreter each time
    return files


def _results(path: Path) -> list[str]:
    shelf = Shelf(path)
    return [*(shelf.path(step).name for step in shelf.steps()), *(name for name in _RESULTS if (path / name).exists())]


def _is_within(checkpoint: Path | None, folder: Path) -> bool:
    shelf = Shelf(folder)
    return checkpoint is not None and checkpoint.resolve() in [shelf.path(step).resolve() for step in shelf.steps()]


def _claim_new(parent: Path, name: str, numbered_from_first: bool = False) -> Path:
    for number in itertools.count(1):
        path = parent / (f"{name}-{number}" if number > 1 or numbered_from_first else name)
        try:
            path.mkdir(parents=True)  # atomic, so two runs that start together get two folders
        except FileExistsError:
            continue
        return path
    raise AssertionError("unreachable")


def _remove_if_unused(path: Path) -> None:
    """A command that stopped at a mistake leaves no folder behind."""
    with suppress(OSError):
        path.rmdir()


def _resolved(recipe: Recipe, path: Path) -> str:
    settings = as_json(recipe)
    settings["run"]["dir"], settings["checkpoint"]["resume"] = str(path), "auto"  # running it again goes on from here
    settings["versions"] = {"covey": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "tokenizers", "triton", "peft", "diffusers"):
        try:
            settings["versions"][package] = version(package)
        except PackageNotFoundError:
            settings["versions"][package] = None
    return to_yaml(settings)


def _mean_advantages(group: Group[T]) -> list[float]:
    """Over the positions that each response learns from."""
    advantages, mask = group.columns[Column.ADVANTAGE].float().numpy(), group.columns[Column.MASK].numpy()
    return (advantages.sum(1, dtype=float, where=mask) / mask.sum(1).clip(min=1)).tolist()


def _plain(value: Any) -> Any:
    """In JSON's own types. What JSON has no form for becomes its `str`."""
    return value if value is None or isinstance(value, str) else json.loads(json.dumps(value, default=str))


def _json_line(values: Mapping[str, Any] | list[float]) -> bytes:
    try:
        return pydantic_core.to_json(values) + b"\n"  # several times as quick as `json` on lists of ids
    except pydantic_core.PydanticSerializationError:
        # A reward function may return half of a surrogate pair, which has no UTF-8 form but has a JSON escape.
        return json.dumps(values, separators=(",", ":"), default=str).encode() + b"\n"


def _read_metrics(path: Path) -> Iterable[tuple[int, dict[str, float]]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # the line that a run was writing when it was killed
            record = json.loads(line)
            yield record["step"], {name: math.nan if v is None else v for name, v in record["data"].items()}


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
