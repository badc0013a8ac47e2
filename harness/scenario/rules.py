"""Rules that span several keys of a scenario."""

from __future__ import annotations

import math

from harness.scenario import vocabulary
from harness.scenario.engine_rules import check_engines
from harness.scenario.group_rules import check_groups, check_value
from harness.scenario.loads import LoadOptions
from harness.scenario.model_rules import check_model
from harness.scenario.models import Tensors
from harness.scenario.parallel_rules import check_parallelism
from harness.scenario.parameters import assign_groups, declared_parameters, matching
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario, Scheduler
from harness.scenario.vocabulary import brief, unknown

_SCHEDULERS_CHOICES = {
    "warmup_type": ("log", "linear"),
    "mode": ("triangular", "triangular2", "exp_range"),
    "scale_mode": ("cycle", "iterations"),
    "anneal_strategy": ("cos", "linear"),
}
_MAX_ELEMENTS = 2_000_000_000  # a built-in model larger than this is a typing mistake


def check_rules(scenario: Scenario) -> None:
    """Raises the first `Problem`. Globs on `hf` and `custom` models wait until the model is built."""
    check_groups(scenario)
    if scenario.scheduler and not scenario.scheduler.is_imported:
        _check_scheduler(scenario.scheduler, len(scenario.optimizer))
    check_model(scenario)
    check_engines(scenario)
    check_parallelism(scenario)
    _check_phases(scenario)
    for index, expectation in enumerate(scenario.expect):
        if not (expectation.check or expectation.state or expectation.error):
            raise Problem(("expect", index), "say what must fail: a 'check', a 'state' or an 'error'")
        if left_out := [name for name in expectation.check if name not in scenario.checks]:
            raise Problem(("expect", index, "check"), f"{left_out[0]} cannot fail, since 'checks' leaves it out")
        if expectation.inside and not expectation.error:
            raise Problem(("expect", index, "inside"), "this says where an 'error' happens, so give that too")
    for index, mark in enumerate(scenario.marks):
        if not mark.isidentifier() or mark.startswith("_") or mark in ("skip", "skipif", "xfail", "parametrize"):
            raise Problem(("marks", index), f"{brief(mark)} cannot be a marker; use a plain word of your own")
    if (parameters := declared_parameters(scenario.model)) is not None:
        if (elements := sum(math.prod(parameter.shape) for parameter in parameters)) > _MAX_ELEMENTS:
            raise Problem(("model",), f"the model has {elements:,} elements, and the limit is {_MAX_ELEMENTS:,}")
        assign_groups(scenario, parameters)
        if isinstance(scenario.model, Tensors):
            matching(scenario.model.unused, parameters, ("model", "unused"))


def _check_scheduler(scheduler: Scheduler, groups: int) -> None:
    known = vocabulary.SCHEDULERS[scheduler.type]
    for option, value in scheduler.options.items():
        keys = ("scheduler", option)
        if option not in known:
            raise Problem(keys, unknown("key", option, ["type", *known]))
        if option == "warmup_max_lr" and value in ("auto", None):
            continue
        if isinstance(value, list) and option != "milestones" and len(value) != groups:
            raise Problem(keys, f"{len(value)} values for {groups} optimizer groups; give one for each, or one number")
        if option.endswith("num_steps") and not (isinstance(value, int) and value > 0):
            raise Problem(keys, f"expected a whole number of steps above 0, not {brief(value)}")
        check_value(keys, value, _SCHEDULERS_CHOICES)
    for option, required in known.items():
        if required and option not in scheduler.options:
            raise Problem(("scheduler",), f"{scheduler.type} needs {option!r}")


def _check_phases(scenario: Scenario) -> None:
    for index, phase in enumerate(scenario.phases):
        if scenario.rows % (phase.dp * phase.accumulate):
            raise Problem(
                ("batch",),
                f"{scenario.rows} rows cannot be divided among phase {index}'s {phase.dp} DP ranks "
                f"x {phase.accumulate} accumulation steps",
            )
        if phase.zero_init and phase.zero != 3:
            raise Problem(("phases", index, "zero_init"), "zero.Init needs 'zero: 3'")
        if index:
            _check_load(scenario, index)
        elif phase.load != LoadOptions():
            raise Problem(("phases", 0, "load"), "the first phase has no save to load")
    if scenario.overflow and scenario.precision != "fp16":
        raise Problem(("overflow",), "an overflow needs 'precision: fp16'")
    if scenario.overflow and max(scenario.overflow) > scenario.last_step:
        raise Problem(("overflow",), f"the run has only {scenario.last_step} steps")


def _check_load(scenario: Scenario, index: int) -> None:
    phase, keys = scenario.phases[index], ("phases", index, "load")
    if scenario.source_of(index) >= index:
        raise Problem((*keys, "phase"), f"phase {index} can load only an earlier phase's save, and the first is 0")
    source = scenario.phases[scenario.source_of(index)]
    # Below ZeRO-3 the model's file holds all the weights, whatever the number of ranks.
    reads_model_file = phase.load.module_only and max(phase.zero, source.zero) < 3 and phase.tp == source.tp
    if phase.resume == "native" and not (reads_model_file or phase.layout.holds_state_like(source.layout)):
        raise Problem(
            ("phases", index, "resume"),
            f"a native resume needs the layout that saved, {source}, and this is {phase}; "
            "use 'resume: universal' or 'resume: direct'",
        )
    if scenario.frontend == "trainer" and not (phase.load.takes_optimizer and phase.load.takes_scheduler):
        raise Problem(keys, "Trainer's resume_from_checkpoint always loads everything; use 'frontend: deepspeed'")
    if scenario.prepares_scheduler and not phase.load.takes_scheduler:
        raise Problem(keys, "Accelerate's load_state always loads a prepared scheduler; use 'frontend: deepspeed'")
