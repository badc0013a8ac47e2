"""warmup-lr: with `warmup_max_lr: "auto"`, each group warms up to its own learning rate.

The front ends leave "auto" in the config, and it is resolved when DeepSpeed creates the scheduler: on the optimizer
that trains, whose groups exist by then.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import ENGINE, Fix, Wrapper, overridden

_KEY = "scheduler.params.warmup_max_lr"


def _keep_auto(upstream: Wrapper, self: Any, ds_key_long: str, *arguments: Any, **keywords: Any) -> Any:
    if ds_key_long != _KEY or not self.is_auto(_KEY):
        upstream(self, ds_key_long, *arguments, **keywords)


def _scheduler(upstream: Wrapper, engine: Any, optimizer: Any) -> Any:
    options = engine.scheduler_params() or {}
    if options.get("warmup_max_lr") != "auto":
        return upstream(engine, optimizer)
    # A list, because older releases read only the first group when given None.
    peaks = [float(group["lr"]) for group in optimizer.param_groups]
    with overridden(engine, scheduler_params=lambda: options | {"warmup_max_lr": peaks}):
        return upstream(engine, optimizer)


FIX = Fix(
    name="warmup-lr",
    wrong='Accelerate and Trainer fill warmup_max_lr "auto" with one number, so every group gets the same peak.',
    link="https://github.com/deepspeedai/DeepSpeed/issues/7713",
    remove_when='Accelerate and Transformers resolve "auto" from the optimizer\'s groups.',
    wraps={f"{ENGINE}._scheduler_from_config": _scheduler},
    wraps_on_import={
        "accelerate.utils.dataclasses:DeepSpeedPlugin.fill_match": _keep_auto,
        "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig.fill_match": _keep_auto,
    },
    uses=(f"{ENGINE}.scheduler_params",),
)
