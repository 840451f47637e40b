"""A YAML file, a bundled name or a dictionary, with `key=value` overrides -> a checked recipe."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from covey.errors import UserError
from covey.recipe.bounds import check_depth, check_yaml, read_yaml
from covey.recipe.section import Section
from covey.recipe.settings import Recipe
from covey.recipe.suggestions import suggest

_BUNDLED = files("covey.recipe") / "bundled"


def bundled_names() -> list[str]:
    return sorted(entry.name.removesuffix(".yaml") for entry in _BUNDLED.iterdir() if entry.name.endswith(".yaml"))


def every_setting(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from every_setting(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


_SETTINGS = dict(every_setting())
_SECTIONS = {key.partition(".")[0] for key in _SETTINGS if "." in key}
_TEXTS = {key for key, field in _SETTINGS.items() if field.annotation in (str, str | None)}
_TEXTS_OR_LISTS = {
    key for key, field in _SETTINGS.items() if field.annotation in (list[str], str | list[str], str | list[str] | None)
}
_TAG = "tag:yaml.org,2002:"
_MOST_NAMED = 10  # a file with more unknown keys is no recipe


def load_recipe(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    tree: dict[str, Any] = {section: {} for section in _SECTIONS}
    if not isinstance(source, Mapping):
        tree["run"]["name"] = Path(source).stem
        source = _read(os.fspath(source))
    unknown: list[str] = []
    for key, value in source.items():
        if key != "versions":  # a run folder's recipe.yaml records them
            _assign(tree, str(key), value, unknown)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _assign(tree, *_parse_override(override), unknown)
    if unknown:
        lines = [f"There is no setting {key}. {suggest(key.lstrip('-'), _SETTINGS)}" for key in unknown[:_MOST_NAMED]]
        raise UserError("\n".join(lines))
    if tree.get("seed") is None:
        tree.pop("seed", None)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None


class _Loader(yaml.SafeLoader):
    """PyYAML, without its traps: `1e-6` is a number, `010` is not 8 nor `1:30` 90, and a repeated key is an error."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag in (f"{_TAG}int", f"{_TAG}float") and re.fullmatch(r"[-+]?0[\d_]+|.*:.*", str(node.value)):
            return node.value  # a setting that is a number makes one of it, in base 10
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """It must know what the loader takes for a number, to put quotes around text such as `1e5`."""


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        f"{_TAG}float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _read(source: str) -> Mapping[str, Any]:
    path = Path(source).expanduser()
    try:
        is_bundled = source in bundled_names() and not path.is_file()
        tree = load_yaml((_BUNDLED / f"{source}.yaml").read_bytes() if is_bundled else read_yaml(path))
    except OSError as error:
        raise UserError(
            f"Cannot read the recipe {source}: {error.strerror}. "
            f"Give a YAML file, or a bundled recipe: {', '.join(bundled_names())}."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{source} should hold sections of settings, such as `model:` and `data:`.")
    return tree


def load_yaml(content: bytes | str, key: str = "") -> Any:
    """`key` is the setting whose value it is, if it is not a whole file."""
    loader = _Loader(content)
    node = loader.get_single_node()
    return node and loader.construct_document(_as_typed(key, node))


def _as_typed(key: str, node: yaml.Node) -> yaml.Node:
    """A setting that is text keeps it, where YAML would make 1.5 of `1.50`, or a date of `2025-01-31`."""
    if isinstance(node, yaml.MappingNode) and (not key or key in _SECTIONS):
        node.value = [(name, _as_typed(f"{key}.{name.value}".lstrip("."), inner)) for name, inner in node.value]
    elif isinstance(node, yaml.SequenceNode) and key in _TEXTS_OR_LISTS:
        return yaml.SequenceNode(node.tag, [_as_typed(key, inner) for inner in node.value], node.start_mark)
    elif key in _TEXTS | _TEXTS_OR_LISTS and node.tag.removeprefix(_TAG) in ("int", "float", "timestamp"):
        return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark)  # a new one, since it may have aliases
    return node


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals and key.startswith("-"):
        raise UserError(
            f"There is no option {key}; --help lists them. Is it a setting? Write it as key=value, such as "
            "optimizer.lr=1e-6."
        )
    if not equals or not key:
        raise UserError(
            f"Cannot read the override {override!r}. Write it as key=value, such as optimizer.lr=1e-6, and in quotes "
            "if it has a space, such as 'data.train_files=My Problems.csv'."
        )
    is_text = key in _TEXTS or (key in _TEXTS_OR_LISTS and not text.startswith("["))
    if is_text and text not in ("null", ""):
        return key, text  # as typed: YAML would make a number of `007` and a mapping of a template
    if key.count(".") > 1 and not text.startswith(("[", "{", '"', "'")):
        # An option has no type to go by, and YAML would make null of `####`, false of `no` and 8 of `010`.
        try:
            return key, json.loads(text.lower())
        except ValueError:
            return key, text
    try:
        check_yaml(text, f"The override of {key:.200}")
        return key, load_yaml(text, key)
    except (yaml.YAMLError, ValueError):
        raise UserError(
            f"Cannot read the value in {override!r}. It should be YAML, such as 3, true or [a, b]."
        ) from None


def _assign(tree: dict[str, Any], key: str, value: Any, unknown: list[str]) -> None:
    """A key that is no setting joins `unknown`, so that one error can name them all."""
    if key in _SECTIONS and (value is None or isinstance(value, Mapping)):
        for name, inner in (value or {}).items():
            _assign(tree, f"{key}.{name}", inner, unknown)
        return
    if key in _SECTIONS:
        example = next(setting for setting in _SETTINGS if setting.startswith(f"{key}."))
        raise UserError(f"{key} is a section, not a setting, but was given {value!r:.60}. Did you mean {example}?")
    *parents, name = key.split(".")
    check_depth(len(parents), f"{key:.80}")
    if ".".join(key.split(".")[:2]) not in _SETTINGS:
        unknown.append(key)
        return
    for parent in parents:
        inner = tree.get(parent, {})
        if not isinstance(inner, Mapping):
            raise UserError(f"Cannot set {key}, because {parent} holds a single value.")
        tree[parent] = dict(inner)  # a copy, so that the caller's dictionary is left alone
        tree = tree[parent]
    tree[name] = _paths_as_text(value)


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_paths_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "missing":
        return f"{key} is not set, and has no default."
    if error["type"] == "string_type" and isinstance(error["input"], bool):
        return f"{key} should be text, but is {error['input']}. To use a word like yes or off, put it in quotes."
    if not key:
        return f"{problem}."
    if key in _SECTIONS:
        return f"{problem}." if problem.startswith(f"{key}.") else f"In {key}: {problem}."
    if error["loc"][-1] == "[key]":
        return f"{'.'.join(map(str, error['loc'][:-2]))} has the key {error['input']!r}, but its keys {problem}."
    return f"{key} is {error['input']!r:.300}, but {problem}."
