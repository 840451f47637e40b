"""Classes in verl's form, from its YAML files: tools, and interactions, which answer as the user."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from covey.errors import UserError
from covey.functions import describe_error, load_module
from covey.recipe.bounds import check_references, read_yaml
from covey.recipe.loading import load_yaml
from covey.tools.calls import Context, Tool, without_nulls
from covey.tools.schemas import ToolSchema
from covey.tools.threads import call_either


def load_tools(path: str) -> list[Tool]:
    load, tools = cache(load_module), []
    for place, entry in _entries(path, "episode.tool_config", "tools"):
        if (kind := entry["config"].get("type", "native")) != "native":
            raise UserError(f"{place} has the type {kind!r}. covey has only `native` tools; call the server from one.")
        with _building(place, entry):
            schema = ToolSchema.model_validate(entry["tool_schema"]) if entry.get("tool_schema") else None
            instance = _find(entry["class_name"], load)(config=entry["config"], tool_schema=schema)
            tools.append(_as_tool(instance))
    return tools


def load_interactions(path: str) -> dict[str, Any]:
    load, interactions = cache(load_module), {}
    for place, entry in _entries(path, "episode.interaction_config", "interaction"):
        with _building(place, entry):
            kind = _find(entry["class_name"], load)
            name = str(entry.get("name") or kind.__name__.removesuffix("Interaction").lower())
            instance = kind(config={**entry["config"], "name": name})
            _check_method(instance, "start_interaction", "instance_id")
            _check_method(instance, "generate_response", "instance_id", "messages")
            _check_method(instance, "finalize_interaction", "instance_id")
        if name in interactions:
            raise UserError(f"{place} is the second named {name!r}. Give each a name of its own.")
        interactions[name] = instance
    return interactions


def _as_tool(instance: Any) -> Tool:
    schema = ToolSchema.model_validate(instance.tool_schema)
    _check_method(instance, "create", create_kwargs=None)
    _check_method(instance, "execute", "instance_id", "parameters", agent_data=None)
    _check_method(instance, "release", "instance_id")

    async def run(arguments: dict[str, Any], context: Context) -> Any:
        options = without_nulls(context.tools_kwargs.get(schema.function.name))
        created = await call_either(instance.create, create_kwargs=without_nulls(options.get("create_kwargs")))
        handle = created[0] if isinstance(created, tuple) else created
        try:
            return await call_either(instance.execute, handle, arguments, agent_data=context)
        finally:
            await call_either(instance.release, handle)

    return Tool(schema, run, getattr(instance, "calls_at_once", None))


def _check_method(instance: Any, name: str, *arguments: str, **keywords: None) -> None:
    """Or else every call would fail, and the model would learn to make none."""
    try:
        inspect.signature(getattr(instance, name), follow_wrapped=False).bind_partial(*arguments, **keywords)
    except (AttributeError, TypeError):
        raise TypeError(f"it needs `async def {name}({', '.join(['self', *arguments])}, **kwargs)`") from None


def _entries(name: str, setting: str, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{setting} names {name}, but there is no file {path.absolute()}.")
    try:
        content: dict[str, Any] = load_yaml(read_yaml(path))
        is_listed = isinstance(content, dict) and isinstance(content.get(key), list) and content[key]
        if is_listed:
            check_references(content, name)
        entries = OmegaConf.to_container(OmegaConf.create(content)[key], resolve=True) if is_listed else None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{setting} names {name}, which cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(entries, list):
        raise UserError(f"{setting} names {name}, which should hold `{key}:` and then a list of classes.")
    for number, entry in enumerate(entries, 1):
        place = f"Entry {number} of {name}"
        if not (isinstance(entry, dict) and isinstance(entry.get("class_name"), str)):
            raise UserError(f"{place} needs a class_name, such as package.module.Class or file.py:Class.")
        if not isinstance(entry.get("config"), dict | None):
            raise UserError(f"{place}: config should be a map, but is {entry['config']!r:.80}.")
        yield place, {**entry, "config": entry.get("config") or {}}


def _find(class_name: str, load: Callable[[str], ModuleType]) -> Any:
    location, _, name = class_name.rpartition(":" if ":" in class_name else ".")
    if not location:
        raise LookupError("name it as package.module.Class or file.py:Class")
    return getattr(load(location), name)


@contextmanager
def _building(place: str, entry: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        is_schema = isinstance(error, pydantic.ValidationError) and error.title == ToolSchema.__name__
        cause = f"in its tool_schema, {brief(error)}" if is_schema else describe_error(error)
        lacks_shim = isinstance(error, ModuleNotFoundError) and error.name == "verl"
        fix = " verl's module names come from the package in covey's shim/ folder; install it." * lacks_shim
        raise UserError(f"{place}, {entry['class_name']}, cannot be used: {cause}.{fix}") from None


def brief(error: BaseException) -> str:
    """Pydantic's own text has several lines and a link for each mistake."""
    if not isinstance(error, pydantic.ValidationError):
        return str(error) or type(error).__name__
    return "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
