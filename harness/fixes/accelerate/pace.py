"""Keeps a prepared scheduler at the pace of the run that saved it.

Nothing changes at the load. The pace is settled at the scheduler's first step, so that a script which has meanwhile put
its scheduler right itself is left alone.
"""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.fixes.accelerate import notes
from harness.fixes.patching import Wrapper, overridden, warn
from harness.scenario.vocabulary import SCHEDULERS

FIX = "accelerate-scheduler"
_MARK = "_roundtrip_pace"
_TORCH = "torch.optim.lr_scheduler"
_FAR_STEPS = [round(1.5**power) for power in range(45)]


class Pace(NamedTuple):
    ticks: int  # in each step
    unit: int  # how many ticks the script's own function of the rate takes a step to be


@dataclass
class _Loaded:
    note: dict[str, Any]
    state: Any  # as it was loaded
    loaders: list[Any]


def note_of(given: dict[str, Any]) -> list[dict[str, Any] | None] | None:
    rows = _rows_in_a_step(given["dataloaders"])
    own = [_note(scheduler, rows) if _ticks_for_each_process(scheduler) else None for scheduler in given["schedulers"]]
    return own if any(own) else None


def load(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
    result = upstream(*arguments, **keywords)
    given = notes.named(upstream, arguments, keywords)
    saved = dict(enumerate(notes.read_note(FIX, given["input_dir"]) or []))
    for index, scheduler in enumerate(given["schedulers"]):
        vars(scheduler).pop(_MARK, None)
        if not _ticks_for_each_process(scheduler):
            continue
        if note := saved.get(index):
            vars(scheduler)[_MARK] = _Loaded(note, _state(scheduler), given["dataloaders"])
        elif (savers := len(notes.state_files(given["input_dir"]))) not in (0, _processes()):
            _leave(savers, "so the checkpoint's files suggest, and it was saved without this fix")
    return result


def step(upstream: Wrapper, scheduler: Any, *arguments: Any, **keywords: Any) -> Any:
    pace = _kept_pace(scheduler)
    if pace is None or not scheduler.gradient_state.sync_gradients:
        return upstream(scheduler, *arguments, **keywords)
    inner = scheduler.scheduler
    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(scheduler, split_batches=True))  # which makes upstream tick once
        if pace.unit != pace.ticks:
            stretched = [functools.partial(_stretched, function, pace) for function in inner.lr_lambdas]
            stack.enter_context(overridden(inner, lr_lambdas=stretched))
        for _ in range(pace.ticks):
            # Upstream does not tick a one-cycle schedule beyond its end.
            if not hasattr(inner, "total_steps") or inner._step_count <= inner.total_steps:
                upstream(scheduler, *arguments, **keywords)
    return None


def _stretched(function: Any, pace: Pace, tick: int) -> Any:
    return function(tick * pace.unit // pace.ticks)


def _kept_pace(scheduler: Any) -> Pace | None:
    """None where Accelerate's own pace stands."""
    found = vars(scheduler).get(_MARK)
    if isinstance(found, _Loaded):
        pace = _settle(scheduler.scheduler, found) if _state(scheduler) == found.state else None
        found = vars(scheduler)[_MARK] = None if pace == (_processes(), _processes()) else pace
    return found if _ticks_for_each_process(scheduler) else None


def _settle(inner: Any, loaded: _Loaded) -> Pace | None:
    note = loaded.note
    saved = Pace(*note["pace"])
    if note["processes"] == _processes():
        return saved
    if _class_of(inner) == f"{_TORCH}.LambdaLR":
        unit = _unit_of_lambdas(inner, saved, note["lengths"])
        if unit is None:
            return _leave(saved.ticks, "it cannot be told whether the script's lengths follow the number of processes")
        if unit == _processes():  # the script's lengths follow the processes, and so it means steps
            return Pace(saved.ticks, unit)
    elif not _saves_its_lengths(inner):
        return _leave(saved.ticks, f"the fix does not cover the class {_class_of(inner)}")
    # By Accelerate's design a tick is one process's batch. That is a loss only where a step is still the same.
    rows = _rows_in_a_step(loaded.loaders)
    if rows is None or note["rows"] is None:
        return _leave(saved.ticks, "no prepared loader says how large the global batch is")
    if rows != note["rows"]:
        return _leave(saved.ticks, f"the global batch has changed as well, from {note['rows']} to {rows}")
    return saved


def _unit_of_lambdas(inner: Any, saved: Pace, saved_lengths: list[int]) -> int | None:
    """A checkpoint does not hold the functions. The right unit makes the script's new ones give the saved rates."""
    steps, rest = divmod(inner.last_epoch, saved.ticks)
    if rest:
        return None

    def rates(step: int, unit: int) -> list[float]:
        pairs = zip(inner.base_lrs, inner.lr_lambdas, strict=True)
        return [float(base * function(step * unit)) for base, function in pairs]

    def gives_the_saved_rates(unit: int) -> bool:
        pairs = zip(rates(steps, unit), inner.get_last_lr(), strict=True)
        return all(math.isclose(rate, last, rel_tol=1e-9) for rate, last in pairs)

    try:
        units = [unit for unit in dict.fromkeys((saved.unit, _processes())) if gives_the_saved_rates(unit)]
        if len(units) < 2:
            return units[0] if units else None
        # The save lies on a plateau.
        if all(rates(steps + far, units[0]) == rates(steps + far, units[1]) for far in _FAR_STEPS):
            return _processes()
    except Exception:  # a table of rates may end, for example
        return None
    for unit in units:
        if saved_lengths and [own * saved.unit for own in _lengths(inner)] == [own * unit for own in saved_lengths]:
            return unit
    return None


def _lengths(inner: Any) -> list[int]:
    """Those that Transformers' schedules bind to their function."""
    functions = getattr(inner, "lr_lambdas", [])
    bound = functions[0].keywords if functions and isinstance(functions[0], functools.partial) else {}
    return [value for name, value in bound.items() if name.endswith("_steps") and isinstance(value, int)]


def _saves_its_lengths(inner: Any) -> bool:
    """After the load it is then the saving run's scheduler, whatever the script built."""
    if _class_of(inner) in (f"{_TORCH}.SequentialLR", f"{_TORCH}.ChainedScheduler"):
        return all(map(_saves_its_lengths, inner._schedulers))
    is_torchs = type(inner).__module__ == _TORCH and type(inner).__name__ in SCHEDULERS
    return is_torchs and getattr(inner, "_scale_fn_custom", None) is None


def _leave(saved_ticks: int, reason: str) -> Pace | None:
    warn(
        FIX,
        f"the scheduler ticked {saved_ticks} times a step before the save, and ticks {_processes()} times from now on: "
        f"{reason}. To count steps, pass step_scheduler_with_optimizer=False and call scheduler.step() once a step",
    )
    return None


def _note(scheduler: Any, rows: int | None) -> dict[str, Any]:
    pace = _kept_pace(scheduler) or Pace(_processes(), _processes())
    return {"processes": _processes(), "pace": list(pace), "rows": rows, "lengths": _lengths(scheduler.scheduler)}


def _rows_in_a_step(loaders: list[Any]) -> int | None:
    """Without DeepSpeed, the first loader that was prepared is taken to be the one that trains."""
    from accelerate.state import AcceleratorState, GradientState

    try:
        if plugin := AcceleratorState().deepspeed_plugin:
            replicas = _processes() // (plugin.get_value("tensor_parallel.autotp_size") or 1)
            rows = plugin.get_value("train_micro_batch_size_per_gpu") * replicas
        else:
            rows = loaders[0].total_batch_size
        return int(rows) * GradientState().num_steps
    except (AttributeError, IndexError, TypeError, ValueError):  # no loader, or one whose batches have no one size
        return None


def _ticks_for_each_process(scheduler: Any) -> bool:
    return getattr(scheduler, "step_with_optimizer", False) and not scheduler.split_batches


def _state(scheduler: Any) -> str:
    from harness.state.values import plain

    return repr(plain(scheduler.state_dict()))


def _class_of(inner: Any) -> str:
    return f"{type(inner).__module__}.{type(inner).__qualname__}"


def _processes() -> int:
    from accelerate import PartialState

    return PartialState().num_processes
