"""Hydra's command line and config files -> the keys that the user gave, with their values."""

import argparse
import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from covey.errors import UserError

Key = tuple[str, ...]  # not dotted text, since a map's own keys may hold dots

MOST_NESTED_FILES = 16

if not OmegaConf.has_resolver("now"):  # Hydra's own, which it registers only when it runs a program
    OmegaConf.register_new_resolver("now", time.strftime, use_cache=True)


class MissingConfigError(UserError):
    """It has the command without that file, which may say more about why covey cannot run it."""

    def __init__(self, message: str, command: "Command") -> None:
        super().__init__(message)
        self.command = command


class Command:
    """Interpolations are resolved only for the values that are read, and after all overrides."""

    def __init__(self, given: Mapping[Key, Any], defaults: Mapping[str, Any]) -> None:
        self.given = {".".join(key): value for key, value in given.items()}  # as written
        self._tree = OmegaConf.create(_nested({**{_split(key): value for key, value in defaults.items()}, **given}))

    def __getitem__(self, key: str) -> Any:
        try:
            value = OmegaConf.select(self._tree, key, throw_on_missing=True)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            raise UserError(f"Cannot work out the value of {key}: {str(error).splitlines()[0]}") from None


def parse(arguments: Sequence[str], base: str, defaults: Mapping[str, Any], is_set: Callable[[str], bool]) -> Command:
    """`base` names the program's own config. `is_set` says whether that surely gives a key a value."""
    flags, overrides = _parse_arguments(arguments)
    name = (flags.config_name or base).removesuffix(".yaml")
    path = _find(flags.config_path or flags.config_dir, name)
    given = _read_config(path, base) if path else {}
    for override in overrides:
        _apply(override, given, defaults, is_set)
    try:
        command = Command(given, defaults)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot read the value of {error.full_key}: {str(error).splitlines()[0]}") from None
    if path is None and name != base:
        _refuse_other_engines(name)
        folder = flags.config_path or flags.config_dir or "the working directory"
        raise MissingConfigError(f"There is no config {name}.yaml in {folder}. Check --config-path.", command)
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


def _apply(
    override: Override, given: dict[Key, Any], defaults: Mapping[str, Any], is_set: Callable[[str], bool]
) -> None:
    text, value = override.get_key_element().lstrip("+~"), override.value()
    key = _split(text)
    held = given.get(key, defaults.get(text))
    if override.is_delete():
        if value is not None and value != held:
            raise UserError(f"Cannot delete {text}={value}, because its value is {held!r}.")
        _assign(given, key, None)  # so that a misspelt key is still found out
        if text in defaults:
            del given[key]
        return
    holds_scalar = held is not None and not isinstance(held, list | dict) and (key in given or is_set(text))
    if override.is_add() and holds_scalar:
        raise UserError(f"Cannot add {text}, because it is {held!r} already. Leave out the +, or write ++.")
    _assign(given, key, value)


def _assign(given: dict[Key, Any], key: Key, value: Any) -> None:
    """A map merges. Anything else replaces what was there."""
    for leaf_key, leaf in _leaves(key, value):
        for other in [other for other in given if _is_within(leaf_key, other) or _is_within(other, leaf_key)]:
            del given[other]
        given[leaf_key] = leaf


def _leaves(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves((*key, str(name)), inner)
    else:
        yield key, value


def _is_within(key: Key, section: Key) -> bool:
    return key[: len(section)] == section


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


def _find(folder: str | None, name: str) -> Path | None:
    """verl counts a relative folder from its own source. Commands also give it from where they are run."""
    if folder is None and "/" not in name and name.endswith("_trainer"):
        return None
    relative = Path(folder or ".").expanduser() / f"{name}.yaml"
    candidates = [relative, Path("verl/trainer", relative)]
    # From verl/trainer/, "../../recipe" is the checkout's own, which is where the command runs.
    if relative.parts[:2] == ("..", ".."):
        candidates.insert(0, Path(*relative.parts[2:]))
    return next((path for path in candidates if path.is_file() and not _is_stock(path)), None)


def _is_stock(path: Path) -> bool:
    """In a checkout of verl, its own top-level configs are there. They hold only its defaults."""
    in_source = path.resolve().parts[-4:-1] == ("verl", "trainer", "config")
    return in_source and path.stem.startswith("ppo_") and path.stem.endswith("_trainer")


def _read_config(path: Path, base: str, depth: int = 0) -> dict[Key, Any]:
    if depth > MOST_NESTED_FILES:
        raise UserError(f"{path} includes itself through `defaults`.")
    try:
        tree = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {path} as YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not (isinstance(tree, dict) and tree):
        raise UserError(f"{path} should hold sections of settings, such as `data:` and `trainer:`.")
    entries = tree.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise UserError(f"In {path}, `defaults` should be a list, such as [{base}, _self_].")
    given: dict[Key, Any] = {}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        leaves = dict(_leaves((), tree)) if entry == "_self_" else _read_entry(entry, path, base, depth)
        for key, value in leaves.items():
            _assign(given, key, value)
    return given


def _read_entry(entry: Any, path: Path, base: str, depth: int) -> dict[Key, Any]:
    _refuse_other_engines(str(entry))
    name = entry.removeprefix("/").removesuffix(".yaml") if isinstance(entry, str) else None
    if name and (other := path.with_name(f"{Path(name).name}.yaml")) != path and name != base and other.is_file():
        return _read_config(other, base, depth + 1)
    if name == base or (isinstance(entry, dict) and all(option in _STOCK_OPTIONS for option in entry.values())):
        return {}
    raise UserError(f"In {path}, `defaults` lists {entry}. covey knows {base}, _self_, and files in the same folder.")


# What verl's own config picks in each of its groups. Together they are the defaults.
_STOCK_OPTIONS = (
    *("dp", "dp_actor", "dp_ref", "dp_critic", "dp_reward_model", "dp_reward_loop", "legacy_data", "rollout"),
    *("hf_model", "reward", "rollout_correction", "distillation", "${model_engine}_actor", "${model_engine}_ref"),
    "${model_engine}_critic",
)


def _refuse_other_engines(name: str) -> None:
    for engine in ("megatron", "veomni", "torchtitan"):
        if engine in name:
            raise UserError(
                f"{name} needs another training engine, {engine}, which covey does not have. Leave it out, with its "
                "keys, to train the same model on covey's own."
            )
