"""A command -> a recipe, by a program's key tables and the functions that read its other keys."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.compat.grammar import Command
from covey.compat.keys import KeyTables, Values
from covey.compat.ppo_keys import ENVIRONMENT
from covey.compat.translation import Translation, in_verls_words
from covey.errors import UserError
from covey.recipe import load_recipe
from covey.recipe.loading import every_setting

Settings = dict[str, Any]  # by dotted name


@dataclass
class Reading:
    values: Values
    settings: Settings
    notices: list[str] = field(default_factory=list)

    def no_effect(self, patterns: Sequence[str], switch: str, word: str = "without") -> None:
        if keys := self.values.given(*patterns):
            shown = ", ".join([keys[0], *(key.rpartition(".")[2] for key in keys[1:])])
            self.notices.append(f"{shown} {'has' if len(keys) == 1 else 'have'} no effect {word} {switch}.")

    def choice(self, key: str, choices: Sequence[str]) -> str:
        if (value := self.values[key]) not in choices:
            raise UserError(f"{key} is {value!r}, but covey takes only {', '.join(choices)}.")
        return value


def read(command: Command, tables: KeyTables, readers: Sequence[Callable[[Reading], None]]) -> Translation:
    """Most keys go straight to one setting, by the table. Each reader works out settings that depend on several."""
    ignored = list(tables.ignored_keys(command))
    keys = {name: f"+covey.{name}" for name, _ in every_setting()}
    keys |= {mapped.setting: key for key, mapped in tables.mapped.items()}

    values = Values(command, tables)
    reading = Reading(values, {m.setting: m.convert(values[key]) for key, m in tables.mapped.items() if m.convert})
    for reader in readers:
        reader(reading)
    own = dict(_flattened(values["covey"] or {}))
    try:
        recipe = load_recipe({name: value for name, value in reading.settings.items() if name not in own} | own)
    except UserError as error:
        raise UserError(in_verls_words(str(error), keys)) from None
    environment = {name: str(value) for name, value in (values[ENVIRONMENT] or {}).items()}
    if environment:
        reading.notices.append(f"The launcher sets {', '.join(environment)} in the environment. A recipe does not.")
    return Translation(recipe, [*reading.notices, *ignored], keys, environment)


def _flattened(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
