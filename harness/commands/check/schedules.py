"""The config's learning-rate schedule, shortened so that a few steps pass through all of it."""

from __future__ import annotations

import importlib.util
from typing import Any

from harness.commands.check.draft import Draft
from harness.commands.check.optimizers import Groups
from harness.scenario.vocabulary import SCHEDULERS, canonical, unknown

_SHORTER = "so that the run passes through the whole schedule"
# The most steps that each length may have, where leaving it out means thousands...
_LONG_BY_DEFAULT = {"warmup_num_steps": 5, "cycle_first_step_size": 3, "lr_range_test_step_size": 2, "step_size_up": 3}
# ... and where it does not.
_LENGTHS = {"total_num_steps": 12, "total_steps": 12, "total_iters": 12, "T_max": 12, "T_0": 5, "step_size": 3}
_LENGTHS |= {"cycle_second_step_size": 3, "step_size_down": 3, "decay_step_size": 2}
_LENGTHS |= {"cycle_first_stair_count": 2, "cycle_second_stair_count": 2}


def scheduler(draft: Draft, groups: Groups, fills_auto: bool) -> dict[str, Any] | None:
    """`fills_auto`: a front end is asked for, which fills the peak itself."""
    given = draft.get("scheduler.type")
    if given is None:
        if draft.take("scheduler"):
            raise draft.error("scheduler", "the key 'type' is required")
        return None
    if not (name := canonical(str(given), SCHEDULERS)):
        raise draft.error("scheduler.type", unknown("scheduler", given, SCHEDULERS))
    if name != given:
        raise draft.error("scheduler.type", f"DeepSpeed knows this scheduler only as {name!r}")
    for option, most in (_LONG_BY_DEFAULT | _LENGTHS).items():
        key = f"scheduler.params.{option}"
        if option in SCHEDULERS[name] and (option in _LONG_BY_DEFAULT or draft.get(key) is not None):
            draft.cap(key, most, _SHORTER)
    options = dict(draft.get("scheduler.params", {}))
    draft.take("scheduler")
    for option, value in list(options.items()):
        key = f"scheduler.params.{option}"
        if option in ("last_batch_iteration", "last_epoch"):
            draft.substitute(key, options.pop(option), -1, "the run starts at the schedule's beginning")
        elif option == "milestones":
            options[option] = draft.substitute(key, value, [3, 7], _SHORTER)
        elif value == "auto" and option in ("warmup_min_lr", "warmup_min_ratio"):
            options[option] = draft.substitute(key, value, 0, "a usual value")
        elif isinstance(value, list) and value and len(value) != len(groups):
            options[option] = draft.substitute(key, value, (value * 2)[: len(groups)], "one for each group that ran")
    if "warmup_max_lr" in SCHEDULERS[name]:
        _settle_peak(draft, name, options, [group.get("lr") for group in groups], fills_auto)
    return options | {"type": name}


def scripts_scheduler(draft: Draft, constant_rate: bool) -> dict[str, Any] | None:
    """For a config that has none. Trainer then makes this one, and so do most other scripts."""
    if constant_rate or importlib.util.find_spec("transformers") is None:
        why = "--constant-rate was given" if constant_rate else "Trainer's needs Transformers, which is not installed"
        draft.notes.unchecked.append(f"a scheduler that your script passes: the rate was constant, since {why}")
        return None
    draft.substitute("scheduler", None, "a linear warm-up and decay", "as Trainer makes; --constant-rate leaves it out")
    return {
        "type": "transformers:get_linear_schedule_with_warmup",
        "num_warmup_steps": _LONG_BY_DEFAULT["warmup_num_steps"],
        "num_training_steps": _LENGTHS["total_num_steps"],
    }


def pass_as_a_script_would(draft: Draft, names_optimizer: bool, has_muon: bool) -> None:
    """Accelerate steps a script's scheduler once for each process, unless the config has an optimizer section."""
    if names_optimizer:
        draft.rest.setdefault("optimizer", {})
    elif draft.get("optimizer.params.torch_adam", True) and not has_muon:
        draft.take("optimizer")  # it said only that the Adam is torch's, as a script's is
    else:
        draft.notes.unchecked.append(
            "a scheduler that accelerator.prepare steps once for each process: beside this optimizer it stepped once"
        )


def _settle_peak(draft: Draft, name: str, options: dict[str, Any], rates: list[Any], fills_auto: bool) -> None:
    peak, listed = options.get("warmup_max_lr"), " and ".join(f"{rate or 'its default'}" for rate in rates)
    is_uniform = rates[0] is not None and all(rate == rates[0] for rate in rates)
    if peak == "auto" and is_uniform and not fills_auto:
        key = "scheduler.params.warmup_max_lr"
        options["warmup_max_lr"] = draft.substitute(key, peak, rates[0], "the optimizer's rate, as Trainer fills it")
    elif isinstance(peak, int | float) and len(rates) > 1 and not is_uniform:
        draft.warn(
            f"One warmup_max_lr, {peak}, overrides the rate of every group ({listed}). Give a list with one peak for "
            "each group."
        )
    elif isinstance(peak, int | float) and is_uniform and peak != rates[0]:
        draft.warn(f"warmup_max_lr, {peak}, overrides the optimizer's rate ({rates[0]}) in every group.")
    elif peak is None and name == "WarmupDecayLR" and "warmup_max_lr" not in options:
        draft.warn(f"WarmupDecayLR without warmup_max_lr peaks at 0.001, whatever the optimizer's rate ({listed}).")
