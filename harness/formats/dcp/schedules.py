"""DeepSpeed's own schedulers save nothing but their step, and count it in another way than torch's do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.formats.contents import Checkpoint
from harness.formats.run_state import RunState
from harness.scenario.settings import setting


def is_deepspeeds(scheduler: dict[str, Any] | None) -> bool:
    return "last_batch_iteration" in (scheduler or {})


def has_only_its_step(scheduler: dict[str, Any] | None) -> bool:
    """As torchtitan saves its LambdaLR. `loadable` adds the `lr_lambdas`, which that class asks for."""
    return {key for key, value in (scheduler or {}).items() if key != "lr_lambdas" or value} == {"last_epoch"}


def loadable(scheduler: dict[str, Any] | None) -> dict[str, Any] | None:
    return scheduler | {"lr_lambdas": []} if scheduler and has_only_its_step(scheduler) else scheduler


def steps_taken(scheduler: dict[str, Any]) -> Any:
    return scheduler["last_batch_iteration"] + 1 if is_deepspeeds(scheduler) else scheduler.get("last_epoch")


def has_no_twin(checkpoint: Checkpoint) -> str:
    return f"DeepSpeed's {setting(checkpoint.header, 'ds_config.scheduler.type', 'scheduler')} has no twin in torch"


def as_a_lambda_lr(checkpoint: Checkpoint, state: RunState, notes: list[str]) -> RunState:
    """That is what Trainer and torchtitan build. Any scheduler but DeepSpeed's is left as it is."""
    if not state.scheduler or not is_deepspeeds(state.scheduler):
        return state
    notes.append(
        f"{has_no_twin(checkpoint)}. Only its step and the next step's rates cross; after that step the resuming "
        "script's own schedule sets the rates"
    )
    steps, rates = steps_taken(state.scheduler), [options["lr"] for options in state.groups]
    scheduler = {"last_epoch": steps, "_step_count": steps + 1, "_last_lr": rates, "lr_lambdas": []}
    return replace(with_initial_rates(state), scheduler=scheduler)


def with_initial_rates(state: RunState) -> RunState:
    """A template has an `initial_lr`, which only a scheduler that is built after the load reads."""
    return replace(state, groups=[{"initial_lr": options["lr"]} | options for options in state.groups])
