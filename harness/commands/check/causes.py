"""Why a run fails without a fix. Of a fix that cures several things, only the one that this run met is told."""

from __future__ import annotations

import re

from harness.fixes.registry import record
from harness.results import Result
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting
from harness.state import names

_NOT_ADAMS_STATE = re.compile("KeyError: 'exp_avg|0-dim tensor|expected both Adam moments")


def cause_here(fix: str, without: Result, scenario: Scenario) -> str:
    """`without` is the run that lacked only this fix. Empty where that does not show which of the causes it is."""
    return _of_universal(without, scenario) if fix == "universal" else record(fix).wrong


def _of_universal(without: Result, scenario: Scenario) -> str:
    stages = [phase.zero for phase in scenario.phases[-2:]]
    differences = [found for check in without.failed_checks[:1] for found in check.differences]
    if differences:
        first = differences[0]
        if first.state == names.FROZEN:
            return "A universal checkpoint does not carry the frozen weights."
        if names.is_group(first.param) and stages[-1] == 3:
            return "ZeRO-3's universal loader gives every group the first one's options."
        if first.state == "step" and stages[-1] == 3:
            return "ZeRO-3's universal loader shares one step count among its sub-groups."
        is_scrambled = without.failed_checks[0].name == "convert"
        if is_scrambled and setting(scenario.deepspeed, "zero_optimization.round_robin_gradients"):
            return "DeepSpeed's converter scrambles the weights under round_robin_gradients."
    elif crash := without.crash:
        if crash.stage.startswith("converting") and _NOT_ADAMS_STATE.search(crash.message):
            return "DeepSpeed's converter knows only Adam's state, and this optimizer keeps another."
        if crash.place.startswith("check_ckpt_list") and stages.count(3) == 1:
            return f"A universal checkpoint from ZeRO-{stages[0]} does not load at ZeRO-{stages[1]}."
    return ""
