"""What a script could look for to show a failure: a crash, or one state that is not what it should be."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from harness.commands.repro.facts import Facts
from harness.deepspeed_names import is_setting
from harness.optimizers.families.muon import MUON
from harness.results import Check, Crash, Difference, Result, is_narrowed
from harness.scenario import parallelism
from harness.scenario.expectation import Expectation
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting
from harness.state import names

Oracle = Literal["saved", "converted", "uninterrupted", "plain", "known"]

WEIGHTS = (names.MASTER, names.WORKING, names.FROZEN)
# Of a tensor's norm. Each is far above rounding, and a run with the cure must be seen to stay within it.
_TOLERANCES = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.05}
_WITH_MUON = 0.1  # for an update by Newton-Schulz, which may run in half precision
_OF_A_NORM, _OF_AN_OPTION = 0.02, 1e-6
_MOST_MISMATCHES = 8
_SCALE = "gradient_scale"  # the factor between a group's gradient and the right one
# These only the harness sees, or they are an engine's own notes on a group.
_UNREADABLE = ("loss", "gradient_norm", "clipped_norm", "newton_schulz_input", names.GROUP, names.ROUTES, "name", "moe")
_READABLE_OWNERS = (names.ENGINE, names.SCHEDULER, names.LOSS_SCALER, names.OPTIMIZER)
_MOMENTA = {"SGD": "momentum_buffer", "Adagrad": "sum", "RMSprop": "square_avg", "Adadelta": "square_avg"}
_FRAME = re.compile(r'^ *File "(.*)", line \d+,? in (\S+)$', re.MULTILINE)
_PASSES_ON = re.compile(r"/torch/|/deepspeed/comm/")
_OURS = re.compile(r"/harness/|/contextlib\.py|^<")


@dataclass(frozen=True)
class Stop:
    """A crash or a hang, known by the text of its error and by a function in its traceback."""

    phase: int
    stage: str
    error: str
    function: str
    is_hang: bool = False


@dataclass(frozen=True)
class Mismatch:
    """One state, after `step` steps, and what it is compared with."""

    phase: int
    step: int
    owner: str
    state: str
    oracle: Oracle
    is_tensor: bool
    tolerance: float = 0.0
    may_be_absent: bool = False
    is_scale: bool = False  # whether only its norm is compared, in which rounding shows far less
    rank: int | None = None  # one that holds it
    known: Any = field(default=None, compare=False)

    @property
    def is_change(self) -> bool:
        """A weight is large beside its update, so where rounding is allowed for, only the update is compared."""
        return self.state in WEIGHTS and self.tolerance > 0 and self.oracle in ("uninterrupted", "plain")

    @property
    def is_rounded(self) -> bool:
        """Whether it is a number that two right computations may round apart."""
        return not self.is_tensor and self.tolerance > 0


Witness = Stop | Mismatch


def witnesses(scenario: Scenario, facts: Facts, result: Result, expected: Expectation | None) -> list[Witness]:
    """The likeliest first. If a defect is `expected`, only those of the state or the error that it names."""
    found: list[Mismatch] = []
    if not expected or expected.check or expected.state:
        for check in result.failed_checks:
            for difference in _examples(scenario, facts, check, expected.state if expected else None):
                for state in _readable_states(scenario, facts, difference):
                    found += _mismatches(scenario, check, difference, state)
    found = [own for own in found if _is_fair(scenario, facts, own)]
    stops = _stops(result.crash, expected) if result.crash else []
    return [*list(dict.fromkeys(found))[:_MOST_MISMATCHES], *stops]


def _stops(crash: Crash, expected: Expectation | None) -> list[Stop]:
    if crash.phase is None or crash.kind == "killed":
        return []
    frames = [frame for frame in _FRAME.findall(crash.detail) if not _OURS.search(frame[0])]
    if crash.kind == "exception":
        frames.reverse()  # a stack begins at its innermost frame, and a traceback ends there
    named = [function for _, function in frames if expected and function in expected.inside]
    callers = [function for file, function in frames if not _PASSES_ON.search(file)]
    functions = named or callers or [function for _, function in frames]
    error = _lasting_error(crash, expected)
    return [Stop(crash.phase, crash.stage, error, function, crash.kind == "timeout") for function in functions[:1]]


def _lasting_error(crash: Crash, expected: Expectation | None) -> str:
    """As much of it as is the same in every run."""
    line = crash.message.partition("\n")[0]
    if expected and expected.error and expected.error in line:
        return expected.error
    lasting = re.split(r"(?<!\w)\d|'?/|[\[{]", line)[0][:80].rstrip(": '")
    return lasting if lasting in crash.detail else line.partition(":")[0]


def _examples(scenario: Scenario, facts: Facts, check: Check, wanted: str | None) -> list[Difference]:
    """One difference for each state. The largest tensor is taken, since rounding shows least in it."""
    by_state: dict[str, list[Difference]] = {}
    for found in check.differences:
        if found.state == _SCALE:
            found = _in_largest_member(scenario, facts, found)
        if check.name != "reference" or not _is_renamed_by_autoep(scenario, found.param):
            by_state.setdefault(found.state, []).append(found)
    chosen = [own for state, own in by_state.items() if wanted in (None, state)]
    return [max(own, key=lambda found: found.total) for own in chosen]


def _in_largest_member(scenario: Scenario, facts: Facts, found: Difference) -> Difference:
    members = facts.members[names.group_index(found.param) or 0]
    plain = [own for own in facts.parameters if own.name in members and not _is_renamed_by_autoep(scenario, own.name)]
    largest = max(plain or facts.parameters, key=lambda parameter: math.prod(parameter.shape))
    return replace(found, param=largest.name, total=math.prod(largest.shape))


def _is_renamed_by_autoep(scenario: Scenario, name: str) -> bool:
    """Plain PyTorch's model has no parameter of such a name."""
    return parallelism.uses_autoep(scenario) and (".experts." in name or ".router." in name)


def _readable_states(scenario: Scenario, facts: Facts, found: Difference) -> list[str]:
    """Those in which a script could see the difference."""
    if found.state in _UNREADABLE or found.kind == "shape":
        return []
    if not names.is_parameter(found.param):
        is_readable = found.param in _READABLE_OWNERS or names.group_index(found.param) is not None
        return [found.state] if is_readable and found.state.isidentifier() else []
    kind = _optimizer_of(scenario, facts, found.param)
    # In fp32 the model's own weights are the master's, and need no getter.
    weights = [names.WORKING, names.MASTER] if scenario.precision == "fp32" else [names.MASTER]
    if found.state in (names.GRADIENT, _SCALE):  # which is gone once the step is over, and lives on in these
        states = weights if kind == MUON else [_MOMENTA.get(kind, "exp_avg"), *weights]
    elif kind == MUON and found.state not in WEIGHTS:  # how it scales and lays out its momentum is the engine's affair
        states = [*weights, found.state]
    elif found.state == names.MASTER or "." in found.state:  # no getter gives a part of a nested state
        states = weights
    else:
        states = [found.state]
    configs = [phase_config(scenario, index) for index in range(len(scenario.phases))]
    if any(setting(config, "zero_optimization.round_robin_gradients") for config in configs):
        # DeepSpeed's getters then give other parameters' values.
        return [state for state in states if state in (names.WORKING, names.FROZEN, names.BUFFER, "step")]
    return states


def _optimizer_of(scenario: Scenario, facts: Facts, name: str) -> str:
    return next((group.type for group, own in zip(scenario.optimizer, facts.members, strict=True) if name in own), "")


def _mismatches(scenario: Scenario, check: Check, found: Difference, state: str) -> Iterator[Mismatch]:
    is_number = state == "step" or (state == found.state and isinstance(found.actual, int | float) and not found.index)
    is_tensor = names.is_parameter(found.param) and (state in WEIGHTS or not is_number)
    exact = Mismatch(check.phase, 0, found.param, state, "known", is_tensor, rank=max(found.ranks, default=None))
    exact = replace(exact, may_be_absent=found.kind in ("missing", "extra"))
    tolerance = _WITH_MUON if scenario.uses(MUON) and state in WEIGHTS else _TOLERANCES[scenario.precision]
    if found.state == _SCALE and state not in WEIGHTS:
        exact, tolerance = replace(exact, is_scale=True), min(tolerance, _OF_A_NORM)
    elif not is_tensor and not names.is_parameter(found.param):
        tolerance = _OF_AN_OPTION
    is_real = is_tensor or (state != "step" and _is_real(found.expected))
    rounded = replace(exact, tolerance=tolerance) if is_real else exact
    steps = list(dict.fromkeys(check.failed_steps[:1] + check.failed_steps[-1:]))
    is_whole_load = scenario.loads_everything(check.phase)
    if not steps:
        return
    if check.name == "convert":
        # No converter has a file for a frozen weight or a buffer, and each names the experts of MoE in its own way.
        has_file = is_tensor and state not in (names.FROZEN, names.BUFFER) and "deepspeed_experts" not in found.param
        if scenario.phases[0].is_deepspeeds and has_file:
            yield replace(exact, step=steps[0], oracle="converted")
    elif found.kind == "extra" and state == found.state:
        if state not in (*WEIGHTS, names.BUFFER):
            yield replace(exact, step=steps[0])
    elif is_setting((found.param, state)) or (check.name == "restore" and not is_whole_load and not is_tensor):
        if _is_shown_whole(found):
            yield replace(rounded, step=steps[0], known=found.expected)
    elif check.name == "restore":
        if check.phase and (is_whole_load or state in (*WEIGHTS, names.BUFFER)):
            yield replace(exact if is_whole_load else rounded, step=steps[0], oracle="saved")
    elif check.name == "continue":
        if check.phase:
            yield from (replace(exact if check.exact else rounded, step=step, oracle="uninterrupted") for step in steps)
    elif not names.is_parameter(found.param):
        if _is_shown_whole(found):
            # An option is checked both as a step finds it and as it leaves it.
            yield from (replace(rounded, step=step, known=found.expected) for step in (steps[0], steps[0] - 1))
    elif state != names.BUFFER:
        yield from (replace(rounded, step=step, oracle="plain") for step in steps if step)


def _is_shown_whole(found: Difference) -> bool:
    """A result sums up a long value and flattens an object. No run could ever give what it shows of those."""
    items = found.expected if isinstance(found.expected, list | tuple) else [found.expected]
    return all(isinstance(item, int | float | None) for item in items) and not found.index and not is_narrowed(found)


def _is_real(value: Any) -> bool:
    return all(map(_is_real, value)) if isinstance(value, list | tuple) else isinstance(value, float)


def _is_fair(scenario: Scenario, facts: Facts, witness: Mismatch) -> bool:
    """Whether a run without the defect would agree with the oracle."""
    if witness.is_change and (
        witness.step in scenario.overflow or witness.step <= scenario.steps_before(witness.phase)
    ):
        return False  # no such step is taken
    if witness.oracle == "plain":
        return _is_one_plain_run(scenario, witness.phase) and not facts.depends_on_layout
    is_across_layouts = witness.oracle == "uninterrupted" and witness.is_tensor and witness.tolerance > 0
    return not (is_across_layouts and facts.depends_on_layout)


def _is_one_plain_run(scenario: Scenario, phase: int) -> bool:
    """Whether the phases up to this one should end where one process does that trains straight through."""
    if scenario.scheduler and "auto" in scenario.scheduler.options.values():  # which only a front end fills in
        return False
    lineage = scenario.lineage(phase)
    has_one_clip = len(set(map(scenario.clip_in, lineage))) == 1
    is_whole = scenario.orthogonalize == "whole" and all(map(scenario.loads_everything, lineage[1:]))
    # zero.Init draws half-precision weights in half precision.
    return has_one_clip and is_whole and not (scenario.phases[0].zero_init and scenario.precision != "fp32")
