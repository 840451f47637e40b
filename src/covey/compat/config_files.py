"""`--config-path` and `--config-name` -> the values in the user's own config files, composed by Hydra."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from covey.errors import UserError
from covey.recipe.bounds import read_yaml

# What verl's own config picks in each of its groups. Together they are its defaults, which the key tables have.
_STOCK_OPTIONS = {
    "actor": ["dp_actor"],
    "ref": ["dp_ref"],
    "critic": ["dp_critic"],
    "data": ["legacy_data"],
    "rollout": ["rollout"],
    "model": ["hf_model"],
    "model_engine": ["dp"],
    "reward": ["reward"],
    "reward_model": ["dp_reward_model", "dp_reward_loop"],
    "algorithm": ["rollout_correction"],
    "distillation": ["distillation"],
    "diffusion/actor": ["dp_diffusion_actor"],
    "diffusion/ref": ["dp_diffusion_ref"],
    "diffusion/rollout": ["diffusion_rollout"],
    "diffusion/model": ["diffusion_model"],
    "diffusion/model_engine": ["dp_diffusion"],
}


class MissingConfigError(UserError):
    pass


def read_config(folder: str | None, name: str | None, home: str, base: str) -> dict[str, Any]:
    """With interpolations as written. `base` names the program's own config, which is empty unless it is there."""
    name = (name or base).removesuffix(".yaml")
    if folder is None and name == base:
        return {}
    path = _find(home, folder or ".", name)
    if path is None:
        if name == base and Path(home, folder or "").match(f"{home}/config"):
            return {}
        _refuse_other_engines(name)
        raise MissingConfigError(f"There is no config {name}.yaml in {folder or 'this folder'}. Check --config-path.")

    store = ConfigStore.instance()  # Hydra looks here last
    for stock in {base, "ppo_trainer"}:
        store.store(stock, {})
    for group, options in _STOCK_OPTIONS.items():
        for option in options:
            store.store(option, {}, group=group)
    root = path.parents[name.count("/")]
    try:
        _check_limits(path, [root], set())
        if not OmegaConf.load(path):
            raise UserError(f"{path} is empty. It should hold sections of settings, such as `data:` and `trainer:`.")
        with warnings.catch_warnings(), initialize_config_dir(str(root), version_base=None):
            warnings.simplefilter("ignore")  # such as that hydra.searchpath names verl's source, which is not here
            tree = OmegaConf.to_container(compose(name))
    except MissingConfigException as error:
        _refuse_other_engines(error.missing_cfg_file or "")
        raise UserError(
            f"{path} needs {error.missing_cfg_file}.yaml, through `defaults`, but it is not there."
        ) from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException, HydraException) as error:
        raise UserError(f"Cannot read {path} as a config in UTF-8: {' '.join(str(error).split())[:400]}") from None
    assert isinstance(tree, dict)
    return {str(key): value for key, value in tree.items()}


def _check_limits(path: Path, roots: list[Path], seen: set[Path]) -> None:
    """Of this file, and of every one that Hydra may take its `defaults` to name."""
    seen.add(path)
    try:
        tree = yaml.compose(read_yaml(path), yaml.SafeLoader)
    except yaml.YAMLError:
        return  # if Hydra needs the file, it says where the fault is
    sections = {str(key.value): node for key, node in tree.value} if isinstance(tree, yaml.MappingNode) else {}
    searched = [word for word in _words(sections.get("hydra")) if word.startswith("file://")]
    roots = [*roots, *(Path(word.removeprefix("file://")) for word in searched)]
    for folder, name in itertools.product((path.parent, *roots), list(_words(sections.get("defaults")))):
        other = (folder / f"{name.lstrip('/').removesuffix('.yaml')}.yaml").resolve()
        if other not in seen and other.is_file():
            _check_limits(other, roots, seen)


def _words(node: yaml.Node | None, group: str = "") -> Iterator[str]:
    """The texts in it. An entry such as `optional group@package: option` gives `group/option` as well."""
    if isinstance(node, yaml.ScalarNode):
        yield from (node.value.partition("@")[0], f"{group}/{node.value}")
    elif isinstance(node, yaml.SequenceNode):
        yield from (word for inner in node.value for word in _words(inner, group))
    elif isinstance(node, yaml.MappingNode):
        for key, inner in node.value:
            yield from _words(inner, str(key.value).partition("@")[0].rpartition(" ")[2])


def _find(home: str, folder: str, name: str) -> Path | None:
    """verl counts a relative folder from its own source. Commands also give it from where they are run."""
    places = (Path(home, Path(folder).expanduser()), Path(folder).expanduser())
    paths = (Path(os.path.normpath(place / f"{name}.yaml")).absolute() for place in places)
    return next((path for path in paths if path.is_file()), None)


def _refuse_other_engines(name: str) -> None:
    if "veomni" in name:
        raise UserError(
            f"covey does not have verl's {name}.yaml. To train on VeOmni, leave that out, and give model_engine=veomni "
            "on the command line."
        )
    for engine in ("megatron", "torchtitan"):
        if engine in name:
            raise UserError(
                f"{name} needs another training engine, {engine}, which covey does not have. Leave it out, with its "
                "keys, to train the same model on covey's own."
            )
