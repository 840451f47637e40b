"""Hydra's command line -> the keys that the user gave, with their values."""

import argparse
import copy
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from covey.compat.config_files import MissingConfigError, read_config
from covey.errors import UserError
from covey.recipe.bounds import check_depth, check_references

Key = tuple[str, ...]  # not dotted text, since a map's own keys may hold dots


class Command:
    """Interpolations are resolved only for the values that are read, and after all overrides."""

    def __init__(self, given: Mapping[Key, Any], defaults: Mapping[str, Any]) -> None:
        # Hydra's own, which work only while it runs a program.
        OmegaConf.register_new_resolver("now", lambda pattern: time.strftime(pattern), use_cache=True, replace=True)
        OmegaConf.register_new_resolver("hydra", lambda key: {"runtime.cwd": str(Path.cwd())}[key], replace=True)
        self.given = {".".join(key): value for key, value in given.items()}  # as written
        tree = _nested({**{_split(key): value for key, value in defaults.items()}, **given})
        check_references(tree, "The command")
        self._tree = OmegaConf.create(tree)

    def __getitem__(self, key: str) -> Any:
        try:
            value = OmegaConf.select(self._tree, key, throw_on_missing=True)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            raise UserError(f"Cannot work out the value of {key}: {str(error).splitlines()[0]}") from None


class Program(NamedTuple):
    home: str  # its folder in verl's source
    config: str  # the name of its own
    defaults: Mapping[str, Any]
    is_set: Callable[[str], bool]  # whether that config surely gives this key a value
    is_stock: Callable[[str, Any], bool]  # whether this value, in a file, is only a copy of a default that is not read
    check_features: Callable[[Command], None]


def parse(arguments: Sequence[str], program: Program) -> Command:
    flags, overrides = _parse_arguments(arguments)
    folder = flags.config_path or flags.config_dir
    try:
        tree, missing = read_config(folder, flags.config_name, program.home, program.config), None
    except MissingConfigError as error:
        tree, missing = {}, error
    given = {key: value for key, value in _leaves((), tree) if not program.is_stock(".".join(key), value)}
    for override in overrides:
        _apply(override, given, program)
    try:
        command = Command(given, program.defaults)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot read the value of {error.full_key}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError("A value has too many ${...} within one another. Write it out.") from None
    program.check_features(command)  # which tells the user more than that a file of verl's is not here
    if missing:
        raise missing
    return command


class _Flags(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Give key=value overrides, --config-path and --config-name.")


def _parse_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[Override]]:
    flags = _Flags(add_help=False, allow_abbrev=False)
    for long, short in (("--config-path", "-cp"), ("--config-name", "-cn"), ("--config-dir", "-cd")):
        flags.add_argument(long, short)
    flags.add_argument("overrides", nargs="*")
    found = flags.parse_intermixed_args([argument for argument in arguments if argument.strip()])
    parser, overrides = OverridesParser.create(), []
    for text in found.overrides:
        check_depth(_depth(text), f"{text:.80}")
        try:
            (override,) = parser.parse_overrides([text])
        except HydraException as error:
            raise UserError(
                f"Cannot read {text!r}: {str(error).splitlines()[0]}. Write key=value. A value that holds ~ , = or ( "
                "needs quotes that the shell leaves in place, as in \"key='~/a,b'\"."
            ) from None
        if override.is_sweep_override():
            raise UserError(f"{text!r} is a sweep, and covey does one run. For a list, put [ ] around the values.")
        overrides.append(override)
    return found, overrides


def _depth(override: str) -> int:
    """The parsers call themselves for each level. Brackets within quotes are text."""
    key, _, value = override.partition("=")
    bare = re.sub(r"""(["'])(?:\\.|(?!\1)[^\\])*+\1""", "", value)
    steps = (1 if bracket in "[{(" else -1 for bracket in re.findall(r"[][{}()]", bare))
    return key.count(".") + max(itertools.accumulate(steps), default=0)


def _apply(override: Override, given: dict[Key, Any], program: Program) -> None:
    text, value = override.get_key_element().lstrip("+~"), override.value()
    key = _split(text)
    held = given.get(key, program.defaults.get(text))
    if override.is_delete():
        if value is not None and value != held:
            raise UserError(f"Cannot delete {text}={value}, because its value is {held!r}.")
        _assign(given, key, None)  # so that a misspelt key is still found out
        if text in program.defaults:
            del given[key]
        return
    holds_scalar = held is not None and not isinstance(held, list | dict) and (key in given or program.is_set(text))
    if override.is_add() and holds_scalar:
        raise UserError(f"Cannot add {text}, because it is {held!r} already. Leave out the +, or write ++.")
    _assign(given, key, value)


def _assign(given: dict[Key, Any], key: Key, value: Any) -> None:
    """A map merges. Anything else replaces what was there."""
    leaves = dict(_leaves(key, value))
    sections = {section for leaf_key in leaves for section in _sections(leaf_key)}
    for other in [other for other in given if other[0] == key[0]]:
        if other in sections or not leaves.keys().isdisjoint(_sections(other)):
            del given[other]
    given |= leaves


def _leaves(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves((*key, str(name)), inner)
    else:
        yield key, value


def _sections(key: Key) -> Iterator[Key]:
    """That it is within, itself among them."""
    return (key[:length] for length in range(1, len(key) + 1))


def _split(key: str) -> Key:
    return tuple(key.split("."))


def _nested(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, name), value in leaves.items():
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        if not (value is None and isinstance(node.get(name), dict)):  # a section set to null keeps its defaults
            node[name] = copy.deepcopy(value)  # a default may be a map, which later keys go into
    return tree
