"""Rules on a scenario's optimizer groups."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from harness.optimizers import family_of
from harness.scenario import vocabulary
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.scenario.source import KeyPath
from harness.scenario.vocabulary import brief, unknown

_SWITCHES = {"amsgrad", "maximize", "nesterov", "centered", "foreach", "fused", "capturable", "differentiable"}
_SWITCHES |= {"bias_correction", "decoupled_weight_decay", "cycle_momentum", "three_phase", "lr_range_test_staircase"}
_PAIRS = ("betas", "etas", "step_sizes")


def check_groups(scenario: Scenario) -> None:
    for index, group in enumerate(scenario.optimizer):
        if group.type not in vocabulary.OPTIMIZERS:
            continue
        for option, value in group.options.items():
            keys = ("optimizer", index, option)
            if option not in vocabulary.OPTIMIZERS[group.type]:
                raise Problem(keys, unknown("key", option, ["params", "type", *vocabulary.OPTIMIZERS[group.type]]))
            is_pair = option in _PAIRS or (group.type, option) == ("Adafactor", "eps")
            if is_pair != isinstance(value, list) or (is_pair and len(value) != 2):
                raise Problem(keys, f"expected {'two numbers' if is_pair else 'one value'}, not {brief(value)}")
            check_value(keys, value, family_of(group.type).choices)


def check_value(keys: KeyPath, value: Any, choices: Mapping[str, tuple[str, ...]]) -> None:
    option = str(keys[-1])
    if option in choices:
        if value not in choices[option]:
            raise Problem(keys, unknown(option, value, choices[option]))
    elif option in _SWITCHES:
        if not isinstance(value, bool):
            raise Problem(keys, f"expected true or false, not {brief(value)}")
    else:
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < math.inf:
                raise Problem(keys, f"expected a number of 0 or more, not {brief(number)}")
