"""A command -> a recipe, by a program's key tables and the functions that read its other keys."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from covey.compat.grammar import Command
from covey.compat.keys import KeyTables, Values
from covey.compat.ppo_keys import ENVIRONMENT, RAY_ADDRESS
from covey.compat.translation import Translation, in_verls_words
from covey.errors import UserError
from covey.recipe import load_recipe
from covey.recipe.cluster import Movable
from covey.recipe.loading import every_setting

Settings = dict[str, Any]  # by dotted name


@dataclass
class Reading:
    values: Values
    settings: Settings
    own: Settings  # those given as +covey.KEY=VALUE, which win
    keys: dict[str, str]  # for each setting, how to give it in this command
    notices: list[str] = field(default_factory=list)

    def setting(self, name: str) -> Any:
        return self.own.get(name, self.settings.get(name))

    @property
    def has_critic(self) -> bool:
        enabled = self.setting("critic.enabled")
        return self.setting("algorithm.advantage") == "gae" if enabled is None else enabled

    def no_effect(self, patterns: Sequence[str], switch: str, word: str = "without") -> None:
        if keys := self.values.given(*patterns):
            shown = ", ".join([keys[0], *(key.rpartition(".")[2] for key in keys[1:])])
            self.notices.append(f"{shown} {'has' if len(keys) == 1 else 'have'} no effect {word} {switch}.")

    def choice(self, key: str, choices: Sequence[str]) -> str:
        if (value := self.values[key]) not in choices:
            raise UserError(f"{key} is {value!r}, but covey takes only {', '.join(choices)}.")
        return value

    def count(self, key: str, least: int = 1) -> int:
        if type(value := self.values[key]) is not int or value < least:
            raise UserError(f"{key} is {value!r}, but should be a whole number, {least} or more.")
        return value


Reader = Callable[[Reading], None]


def read(command: Command, tables: KeyTables, readers: Sequence[Reader]) -> Translation:
    """Most keys go straight to one setting, by the table. Each reader works out settings that depend on several."""
    ignored = list(tables.ignored_keys(command))
    names = [*dict(every_setting()), *(f"cluster.pools.{role}" for role in get_args(Movable))]
    keys = {name: f"+covey.{name}" for name in names}
    keys |= {mapped.setting: key for key, mapped in tables.mapped.items()}

    values = Values(command, tables)
    own = dict(_flattened(values["covey"] or {}))
    settings = {m.setting: m.convert(values[key]) for key, m in tables.mapped.items() if m.convert}
    reading = Reading(values, settings, own, keys)
    for reader in readers:
        reader(reading)
    try:
        recipe = load_recipe({name: value for name, value in reading.settings.items() if name not in own} | own)
    except UserError as error:
        raise UserError(in_verls_words(str(error), keys)) from None
    environment = {name: str(value) for name, value in (values[ENVIRONMENT] or {}).items()}
    if values[RAY_ADDRESS]:
        environment["RAY_ADDRESS"] = str(values[RAY_ADDRESS])
    if environment:
        reading.notices.append(f"The launcher sets {', '.join(environment)} in the environment. A recipe does not.")
    return Translation(recipe, [*reading.notices, *ignored], keys, environment)


def _flattened(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
