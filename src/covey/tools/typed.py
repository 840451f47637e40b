"""A typed Python function as a tool."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from covey.errors import UserError
from covey.functions import describe_error, load_module
from covey.tools.calls import Context, Tool
from covey.tools.schemas import ToolSchema
from covey.tools.threads import call_either

_MARK = "_covey_tool"
_HEADING = re.compile(r"^(Args|Arguments|Returns|Raises|Examples?):[ \t]*$", re.MULTILINE)
_ENTRY = re.compile(r"^\s*(\w+)(?: \(.*?\))?:(.*)")

Function = Callable[..., Any]


def tool(name: str | Function | None = None, *, schema: Mapping[str, Any] | ToolSchema | None = None) -> Any:
    """Mark a function as a tool, as `@tool` or `@tool("name")`, so that `episode.tools` need only name its file.

    `schema`, in OpenAI's form, takes the place of the one that its signature and docstring give.
    """

    def mark(function: Function) -> Function:
        setattr(function, _MARK, (name if isinstance(name, str) else None, schema))
        return function

    return mark(name) if callable(name) else mark


def load_functions(references: Sequence[str]) -> list[Tool]:
    """The tools of one file share one import of it, and so its variables."""
    load, tools = cache(load_module), []
    for reference in references:
        location, _, name = reference.rpartition(":") if ":" in reference else (reference, "", "")
        try:
            members = vars(load(location))
        except (Exception, SystemExit) as error:
            raise UserError(f"episode.tools names {reference}, which failed to load: {describe_error(error)}") from None
        if name:
            functions = [members[name]] if callable(members.get(name)) else []
        else:
            functions = [value for value in members.values() if _is_marked(value)]
        if not functions:
            lack = f"has no function {name!r}" if name else "marks no function with @covey.tool"
            raise UserError(f"episode.tools names {location}, which {lack}. Name each tool as file.py:name.")
        for function in dict.fromkeys(functions):
            try:
                tools.append(as_tool(function))
            except Exception as error:  # a type hint can be any expression
                what = getattr(function, "__name__", name)
                raise UserError(f"{what} in {location} cannot be a tool: {error}") from None
    return tools


def as_tool(function: Function) -> Tool:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValueError("it yields, so a call would not run it. Make it return its whole reply.")
    name, given = getattr(function, _MARK, (None, None))
    if given:
        schema, checked = ToolSchema.model_validate(given), function
    else:
        schema, checked = _schema_of(function, name or function.__name__), _checking(function)

    async def run(arguments: dict[str, Any], _: Context) -> Any:
        return await call_either(checked, **arguments)

    return Tool(schema, run)


def _is_marked(value: object) -> bool:
    """Not through `getattr`, which a lazy module or a proxy answers in its own way."""
    return inspect.getattr_static(value, _MARK, None) is not None


def _checking(function: Function) -> Function:
    """Pydantic takes only a true function, and a decorator such as `lru_cache` gives an object."""
    plain = function if inspect.isfunction(function) else wraps(function)(lambda **arguments: function(**arguments))
    return pydantic.validate_call(config=pydantic.ConfigDict(coerce_numbers_to_str=True))(plain)


def _schema_of(function: Function, name: str) -> ToolSchema:
    summary, *rest = _HEADING.split(inspect.getdoc(function) or "")
    if not summary.strip():
        raise ValueError("it has no docstring. Write one, since that is how the model learns what the tool does.")
    parameters, hints = inspect.signature(function).parameters, typing.get_type_hints(function, include_extras=True)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    descriptions = _descriptions(sections.get("Args") or sections.get("Arguments", ""), list(parameters))
    properties: dict[str, Any] = {}
    definitions: dict[str, Any] = {}
    required = []
    for key, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"its parameter {key} is {parameter.kind.description}. Give it only named parameters.")
        if key not in hints:
            raise ValueError(f"its parameter {key} has no type. Add one, as in `{key}: str`.")
        properties[key] = pydantic.TypeAdapter(hints[key]).json_schema()
        definitions |= properties[key].pop("$defs", {})
        field = parameter.default if isinstance(parameter.default, FieldInfo) else None
        if description := descriptions.get(key) or (field and field.description):
            properties[key]["description"] = description
        if field.is_required() if field else parameter.default is parameter.empty:
            required.append(key)
    arguments = {"type": "object", "properties": properties, "required": required, "$defs": definitions or None}
    described = {"name": name, "description": summary.strip(), "parameters": arguments}
    return ToolSchema.model_validate({"type": "function", "function": described})


def _descriptions(section: str, names: Sequence[str]) -> dict[str, str]:
    """From a docstring's `Args:`, in Google's style."""
    words: dict[str, list[str]] = {}
    current: list[str] = []
    for line in section.splitlines():
        if (entry := _ENTRY.match(line)) and entry[1] in names:
            current = words[entry[1]] = entry[2].split()
        else:
            current += line.split()
    return {name: " ".join(its_words) for name, its_words in words.items()}
