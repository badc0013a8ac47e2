"""A config on its way to being a scenario, with a record of every change made to it."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from harness.errors import ScenarioError
from harness.scenario.settings import setting
from harness.scenario.source import Document
from harness.scenario.vocabulary import brief

_Value = TypeVar("_Value")


@dataclass
class Substitution:
    key: str
    given: Any  # None where the config says nothing
    used: Any
    reason: str


@dataclass
class Notes:
    substitutions: list[Substitution] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what the verdict says nothing about
    warnings: list[str] = field(default_factory=list)  # documented behaviour that is seldom meant
    undecided: list[str] = field(default_factory=list)  # the settings left out that decide what is saved or loaded


class Draft:
    """`rest` is what has not been taken. It goes to DeepSpeed as it stands."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.rest: dict[str, Any] = copy.deepcopy(document.data)
        self.notes = Notes()
        self.is_accelerates = False  # whether it was made of an Accelerate config
        self.has_zero_init = False  # whether the script builds its model under zero.Init, at ZeRO-3

    def get(self, key: str, default: Any = None) -> Any:
        return setting(self.rest, key, default)

    def has(self, key: str) -> bool:
        """Even as null."""
        section, _, name = key.rpartition(".")
        return name in (self.get(section, {}) if section else self.rest)

    def take(self, key: str, default: Any = None) -> Any:
        value = self.get(key, default)
        section, _, name = key.rpartition(".")
        holder = self.get(section) if section else self.rest
        if isinstance(holder, dict):
            holder.pop(name, None)
        return value

    def put(self, key: str, value: Any) -> None:
        *sections, name = key.split(".")
        holder = self.rest
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value

    def number(self, key: str) -> Any:
        """A number, "auto" or None."""
        value = self.get(key)
        if value in (None, "auto") or (type(value) in (int, float) and 0 <= value < 1e30):
            return int(value) if isinstance(value, float) and value.is_integer() else value
        raise self.error(key, f'expected a number of 0 or more, or "auto", not {brief(value)}')

    def take_number(self, key: str) -> Any:
        value = self.number(key)
        self.take(key)
        return value

    def substitute(self, key: str, given: Any, used: _Value, reason: str) -> _Value:
        if given != used:
            self.notes.substitutions.append(Substitution(key, given, used, reason))
        return used

    def cap(self, key: str, most: int, reason: str) -> None:
        """Lowers a value in place. One that is "auto" or left out, and so is DeepSpeed's large default, too."""
        given = self.number(key)
        self.put(key, self.substitute(key, given, most if given in (None, "auto") else min(given, most), reason))

    def leave_out(self, key: str, reason: str, *, decides: bool) -> None:
        """`decides`: it bears on what is saved or loaded, so a pass without it is no verdict on the config."""
        self.take(key)
        if decides:
            self.notes.undecided.append(key)
        self.notes.unchecked.append(f"{key}: {reason}")

    def warn(self, warning: str) -> None:
        self.notes.warnings.append(warning)

    def line(self, key: str) -> int:
        return self.document.line(tuple(key.split(".")))

    def error(self, key: str, cause: str) -> ScenarioError:
        return ScenarioError(f"{self.document.path}:{self.line(key)}: {key}: {cause}")
