"""What `covey eval` is given -> the weights to score, and the recipe that came with them. This only reads."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from covey.errors import UserError
from covey.recipe import bundled_names
from covey.recipe.model import LoraSettings
from covey.run.shelf import Shelf, is_verls
from covey.run.storage import MANIFEST, Checkpoint

_RECIPE, _PEFT_CONFIG, _DIFFUSERS_ADAPTER = "recipe.yaml", "adapter_config.json", "pytorch_lora_weights.safetensors"
_SAVED_MODELS = ("model", "model-unfinished")


@dataclass(frozen=True)
class Subject:
    name: str | None  # None for the model that the recipe starts from
    recipe: str | Mapping[str, Any] | None = None
    overrides: Sequence[str] = field(default_factory=list)  # that make any recipe's model this one
    checkpoint: Checkpoint | None = None
    run: Path | None = None  # the run folder that it is in


def find_subject(name: str, recipe: str | None = None) -> Subject:
    """`recipe` takes the place of the one that it came with, if any."""
    path = Path(name).expanduser()
    if path.is_dir() and (name not in bundled_names() or (path / _RECIPE).exists()):
        subject = _in_folder(path, has_recipe=recipe is not None)
    elif path.is_file() or name in bundled_names():
        if recipe:
            raise UserError(f"With --recipe, {name} should be a model, an adapter or a run: a folder, or on the Hub.")
        return Subject(None, name)
    elif name.startswith((".", "/", "~")) or path.suffix in (".yaml", ".yml") or _is_beyond_hub(path):
        raise UserError(f"There is no {name}. Give a run folder, a checkpoint, a model, an adapter or a recipe.")
    else:
        subject = _model(name)
    return replace(subject, recipe=recipe or subject.recipe)


def _is_beyond_hub(path: Path) -> bool:
    return len(path.parts) > 2 or (len(path.parts) == 2 and path.parent.is_dir())


def _in_folder(path: Path, has_recipe: bool) -> Subject:
    latest = Shelf(path).latest() or path
    if (latest / MANIFEST).exists():
        return _checkpoint(Checkpoint.open(latest))
    if is_verls(latest) and latest.name.startswith("global_step_"):
        command = f"covey export {shlex.quote(str(latest))} OUT --merge"
        raise UserError(f"{latest} was written by verl. Run `{command}`, and score OUT.")
    if (path / _RECIPE).exists() and not (path / "config.json").exists():
        if not (saved := [path / name for name in _SAVED_MODELS if (path / name).is_dir()]):
            raise UserError(
                f"{path} has no checkpoint and no saved model. To score the model that it started from, give "
                f"{path / _RECIPE}."
            )
        path = saved[0]

    run = path.absolute().parent
    if path.name in _SAVED_MODELS and (run / _RECIPE).exists():
        return replace(_weights_in(path, has_recipe=True), recipe=str(run / _RECIPE), run=run)
    return _weights_in(path, has_recipe)


def _checkpoint(checkpoint: Checkpoint) -> Subject:
    settings = checkpoint.recipe
    overrides = [_section("model", settings["model"]), _section("lora", LoraSettings().model_dump() | settings["lora"])]
    if "media" in settings:  # it decides where an adapter goes
        overrides.append(f"media.freeze_encoders={settings['media']['freeze_encoders']}")
    return Subject(str(checkpoint.path), settings, overrides, checkpoint, checkpoint.path.absolute().parent)


def _weights_in(folder: Path, has_recipe: bool) -> Subject:
    if not has_recipe and any((folder / name).exists() for name in ("model_index.json", _DIFFUSERS_ADAPTER)):
        raise UserError(f"{folder} is for diffusion, so it needs a reward and sizes. Give them with --recipe.")
    if not any((folder / name).exists() for name in (_PEFT_CONFIG, _DIFFUSERS_ADAPTER)):
        return _model(str(folder))
    overrides = [_section("lora", LoraSettings(adapter=str(folder)).model_dump())]
    if base := _base_of(folder):
        overrides.append(f"model.path={base}")
    if not has_recipe and (folder / "tokenizer_config.json").exists():
        overrides.append(f"model.tokenizer={folder}")
    return Subject(str(folder), None, overrides)


def _model(name: str) -> Subject:
    return Subject(name, None, [f"model.path={name}", _section("lora", LoraSettings().model_dump())])


def _base_of(adapter: Path) -> str | None:
    try:
        return dict(json.loads((adapter / _PEFT_CONFIG).read_bytes())).get("base_model_name_or_path")
    except FileNotFoundError:  # Diffusers' file names none
        return None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {adapter / _PEFT_CONFIG}: {error}. Save the adapter again.") from None


def _section(name: str, settings: Mapping[str, Any]) -> str:
    return f"{name}={json.dumps(settings, ensure_ascii=False)}"
