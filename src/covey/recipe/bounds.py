"""Holds settings to their limits. A few lines of aliases or references can stand for billions of values.

So nothing is expanded here: each part is measured once, and a mention of it adds that measure.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from covey import limits
from covey.errors import UserError

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([\w.\[\]-]*)")  # OmegaConf's, as in ${data.files[0]}


class _Extent(NamedTuple):
    values: int = 1
    characters: int = 0
    depth: int = 0

    def holding(self, part: "_Extent") -> "_Extent":
        return _Extent(self.values + part.values, self.characters + part.characters, max(self.depth, part.depth + 1))

    def checked(self, place: str) -> "_Extent":
        check_depth(self.depth, place)
        if self.values > limits.CONFIG_VALUES or self.characters > limits.CONFIG_SIZE:
            raise UserError(
                f"{place}: with their aliases and references written out, the settings pass the limit of "
                f"{limits.CONFIG_VALUES:,} values or {limits.CONFIG_SIZE:,} characters. Repeat less, or move data to a "
                "file of its own."
            )
        return self


def check_depth(depth: int, place: str) -> None:
    if depth > limits.CONFIG_DEPTH:
        raise UserError(f"{place}: the settings are nested over {limits.CONFIG_DEPTH} deep, the limit. Flatten them.")


def read_yaml(path: Path) -> bytes:
    """Its content, once that is known to be safe to load. A fault in reading or parsing is the caller's to explain."""
    with path.open("rb") as file:
        content = file.read(limits.CONFIG_SIZE + 1)
    if len(content) > limits.CONFIG_SIZE:
        raise UserError(f"{path} has over {limits.CONFIG_SIZE:,} bytes, the limit for settings. Is it a data file?")
    try:
        check_yaml(content, str(path))
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise UserError(f"{path}, line {line} is not valid YAML in UTF-8: {error.reason}. Save it as UTF-8.") from None
    return content


def check_yaml(content: bytes | str, name: str) -> None:
    """A file's bytes, or the text of an override, which has no lines to name."""
    anchored: dict[str | None, _Extent] = {}
    anchors: list[str | None] = []  # of the lists and maps that are open
    extents = [_Extent()]  # of the document, and then of those
    for event in yaml.parse(content, yaml.SafeLoader):
        place = f"{name}, line {event.start_mark.line + 1}" if event.start_mark and isinstance(content, bytes) else name
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.append(event.anchor)
            extents.append(_Extent())
            check_depth(len(anchors), place)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            part = anchored[anchors.pop()] = extents.pop()
        elif isinstance(event, yaml.ScalarEvent):
            part = anchored[event.anchor] = _Extent(1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor in anchors:
                raise UserError(f"{place}: *{event.anchor} is within &{event.anchor}, so it has no end. Remove it.")
            part = anchored.get(event.anchor, _Extent())
        else:
            continue
        extents[-1] = extents[-1].holding(part)
        if anchors:
            extents[-1].checked(place)


def check_references(tree: dict[str, Any], name: str) -> None:
    """For a tree whose `${...}` OmegaConf is going to resolve. It finds those that are circular or lead nowhere."""
    measured: dict[tuple[str, ...], _Extent] = {}

    def measure(key: tuple[str, ...], value: Any, depth: int) -> _Extent:
        if key not in measured:
            place = f"{name}, at {'.'.join(key):.200}" if key else name
            check_depth(depth, place)
            extent = measured[key] = _Extent(1, len(value) if isinstance(value, str) else 0)
            for inner_key, inner in _parts(tree, key, value):
                extent = extent.holding(measure(inner_key, inner, depth + 1)).checked(place)
            measured[key] = extent
        return measured[key]

    measure((), tree, 0)


def _parts(tree: dict[str, Any], key: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict | list):
        inners: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (((*key, str(name)), inner) for name, inner in inners)
    elif isinstance(value, str):
        for dots, path in _REFERENCE.findall(value):
            target, found = _follow(tree, [*key[: -len(dots)], *re.findall(r"[\w-]+", path)])
            if target:
                yield target, found


def _follow(tree: dict[str, Any], names: list[str]) -> tuple[tuple[str, ...], Any]:
    """It stops at text, which may be a reference through which the path goes on."""
    node: Any = tree
    for count, name in enumerate(names):
        if isinstance(node, str):
            return tuple(names[:count]), node
        if isinstance(node, dict) and name in node:
            node = node[name]
        elif isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            node = node[int(name)]
        else:
            return (), None
    return tuple(names), node
