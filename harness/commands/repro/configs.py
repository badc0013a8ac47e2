"""The DeepSpeed configs that go with a script, and the arguments that Trainer wants to agree with them."""

from __future__ import annotations

from typing import Any

from harness.commands.repro.facts import Facts
from harness.commands.repro.runs import Run
from harness.results import json_safe
from harness.scenario.settings import offloads_optimizer, setting


def config_of(run: Run, facts: Facts, keeps_optimizer: bool) -> dict[str, Any]:
    """The harness's own, without what says nothing."""
    config = json_safe(facts.configs[run.index])
    if config["checkpoint"] == {"load_universal": False}:
        del config["checkpoint"]
    if not keeps_optimizer:
        config.pop("optimizer", None)
    if not offloads_optimizer(config):
        del config["zero_force_ds_cpu_optimizer"]
    if run.scenario.frontend == "trainer":
        config.setdefault("fp16", {"enabled": False})  # or Transformers 4 casts the inputs of an fp32 run to fp16
        if "optimizer" in config:
            config["optimizer"]["params"]["lr"] = _peak(run, facts)  # a schedule overrides it in any case
    return config


def trainer_arguments(run: Run, facts: Facts) -> dict[str, Any]:
    config, scenario = facts.configs[run.index], run.scenario
    optimizer, schedule = setting(config, "optimizer.params", {}), setting(config, "scheduler.params", {})
    beta1, beta2 = optimizer.get("betas", (None, None))
    arguments = {
        "per_device_train_batch_size": config["train_micro_batch_size_per_gpu"],
        "gradient_accumulation_steps": run.layout.get("accumulate"),
        "max_grad_norm": run.clip,
        "learning_rate": _peak(run, facts),
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_epsilon": optimizer.get("eps"),
        "weight_decay": optimizer.get("weight_decay"),
        "warmup_steps": schedule.get("warmup_num_steps"),
        "max_steps": schedule.get("total_num_steps", max(scenario.last_step, run.last)),
        "lr_scheduler_type": None if scenario.scheduler else "constant",
        scenario.precision: None if scenario.precision == "fp32" else True,
        "ignore_data_skip": True if run.index else None,  # the batches begin where the run does
        "use_cpu": True,
        "report_to": [],
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _peak(run: Run, facts: Facts) -> Any:
    config = facts.configs[run.index]
    peak = setting(config, "scheduler.params.warmup_max_lr", "auto")
    return setting(config, "optimizer.params.lr", facts.options[0].get("lr")) if peak == "auto" else peak
