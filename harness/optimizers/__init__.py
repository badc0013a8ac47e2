"""Optimizer families: what each one's options and states are, and how its step is predicted.

A family is one module of `families`, with a `FAMILY`. Scenarios are read without torch, so such a module imports
what needs torch inside its functions.
"""

from __future__ import annotations

import importlib

from harness.catalogue import modules_in
from harness.optimizers.family import Family, StateKind

USERS_OWN = "module:Class"

_FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.families.{module}").FAMILY for module in modules_in("optimizers.families")
]
_BY_TYPE = {name: family for family in _FAMILIES for name in family.types}

# The options that a scenario may give each type of optimizer.
OPTIONS = {name: tuple(family.types[name].split()) for name, family in sorted(_BY_TYPE.items()) if name != USERS_OWN}
# The states that are known to be the same for a parameter however it is split.
COUNTS = {name for family in _FAMILIES for name, kind in family.states.items() if kind == StateKind.SCALAR}


def family_of(optimizer_type: str) -> Family:
    return _BY_TYPE[USERS_OWN if ":" in optimizer_type else optimizer_type]
