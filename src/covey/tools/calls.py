"""What a model asks of a tool, what the tool is, and what it gives back."""

import json
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

from covey.tools.schemas import ToolResponse, ToolSchema

OPENING = "<tool_call>"
_CALL = re.compile(rf"{OPENING}(.*?)</tool_call>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Context:
    """What a tool class may know of its episode. It is verl's `agent_data`."""

    request_id: str
    messages: list[dict[str, Any]]
    tools_kwargs: Mapping[str, Any]
    extra_fields: dict[str, Any]  # reaches the reward function


@dataclass(frozen=True)
class Reply:
    text: str
    reward: float | None = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    has_media: bool = False

    @classmethod
    def of(cls, returned: Any) -> Self:
        """From a value, or a tuple of it, a reward and metrics."""
        parts: tuple[Any, ...] = returned if isinstance(returned, tuple) else (returned,)
        try:
            value, reward, metrics = parts + (0.0, None)[len(parts) - 1 :]
            reward = None if reward is None else float(reward)
            numbers = {name: float(number) for name, number in (metrics or {}).items() if isinstance(number, Real)}
        except (AttributeError, TypeError, ValueError):
            raise TypeError(f"the tool returned {returned!r:.80}, but a tuple means (reply, reward, metrics)") from None
        return cls(_as_text(value), reward, numbers, _has_media(value))


@dataclass(frozen=True)
class Tool:
    schema: ToolSchema
    run: Callable[[dict[str, Any], Context], Awaitable[Any]]
    concurrency: int | None = None  # its own limit on calls at once

    @property
    def name(self) -> str:
        return self.schema.function.name


def parse_calls(text: str) -> list[Call]:
    """The well-formed ones, in Hermes' format."""
    return [call for call in map(_parse, _CALL.findall(text)) if call]


def shorten(text: str, limit: int, keep: Literal["start", "end", "ends"]) -> str:
    if len(text) <= limit:
        return text
    if keep == "start":
        return f"{text[:limit]}...(truncated)"
    if keep == "end":
        return f"(truncated)...{text[-limit:]}"
    return f"{text[: limit // 2]}...(truncated)...{text[len(text) - limit // 2 :]}"


def without_nulls(values: Mapping[str, Any] | None) -> dict[str, Any]:
    """Parquet gives each row every key that any row has."""
    return {name: value for name, value in (values or {}).items() if value is not None}


def _parse(text: str) -> Call | None:
    try:
        match json.loads(text):
            case {"name": str(name), "arguments": dict(arguments)}:
                return Call(name, arguments)
    except (ValueError, RecursionError):
        pass
    return None


def _has_media(value: Any) -> bool:
    """As text, a picture would be its address in memory."""
    if isinstance(value, ToolResponse):
        return bool(value.image or value.video)
    if isinstance(value, dict | list):
        return any(map(_has_media, value.values() if isinstance(value, dict) else value))
    pillow = sys.modules.get("PIL.Image")  # which is optional. If no tool has loaded it, there is no picture
    return pillow is not None and isinstance(value, pillow.Image)


def _as_text(value: Any) -> str:
    if isinstance(value, ToolResponse):
        return value.text or ""
    if isinstance(value, bytes):  # such as a program's output
        return value.decode(errors="replace")
    return json.dumps(value, ensure_ascii=False, default=_as_json) if isinstance(value, dict | list) else str(value)


def _as_json(value: Any) -> Any:
    """NumPy's numbers stay numbers, and its long arrays keep their middles."""
    return value.tolist() if hasattr(value, "tolist") else _as_text(value)
