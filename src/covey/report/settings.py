"""A run's settings by their dotted names. They are not checked, so that a folder of any version can be read."""

import json
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from covey.errors import UserError

Settings = Mapping[str, Any]

_SECRET_NAME = re.compile(r"api_?key|access_?key|secret|passw|credential|authorization|(^|[._-])(token|key)$", re.I)
_COLUMN_NAME = re.compile(r"(data|dpo|media|supervised)\.\w+_key")
_SECRET_IN_URL = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=[?&])[\w-]+=[^\s&]+")
_HIDDEN = "(hidden)"


def flatten(sections: Mapping[str, Any]) -> Settings:
    settings: dict[str, Any] = {}
    for name, section in sections.items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[str(name)] = section
    return settings


def read_settings(folder: Path) -> Settings:
    path = folder / "recipe.yaml"
    try:
        sections = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Name a run folder, which has recipe.yaml and metrics.jsonl."
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not the YAML that its run wrote: {error}") from None
    if not isinstance(sections, dict):
        raise UserError(f"{path} holds no settings. Restore the file that its run wrote.")
    return flatten(sections)


def uses_rewards(settings: Settings) -> bool:
    """Whether its responses are sampled and scored, and are not the data's own."""
    return not (settings.get("supervised.method") or settings.get("diffusion.offline"))


def as_shown(settings: Settings) -> dict[str, str]:
    """Pages get passed around, so what looks like a credential is left out."""
    shown = {name: _safe(name, value) for name, value in settings.items()}
    return {name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in shown.items()}


def _safe(name: str, value: Any, depth: int = 0) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if _SECRET_NAME.search(name) and not _COLUMN_NAME.fullmatch(name):
        return _HIDDEN
    if not isinstance(value, dict | list):
        return _SECRET_IN_URL.sub(_HIDDEN, str(value)[:2000])
    if depth == 3:
        return "..."
    if isinstance(value, list):
        return [_safe("", item, depth + 1) for item in value[:30]]
    return {str(key): _safe(str(key), item, depth + 1) for key, item in islice(value.items(), 30)}
