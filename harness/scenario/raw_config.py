"""The `deepspeed` key: a raw config, merged over the generated one.

The reference is computed from the scenario. So a raw value for something that the scenario also describes either
fills in what the scenario left out or agrees with it; if it won silently, the run would not be the one declared.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import ScenarioError
from harness.optimizers.families.muon import MUON
from harness.scenario import vocabulary
from harness.scenario.config_file import read_json
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting
from harness.scenario.source import KeyPath
from harness.scenario.values import RawConfig
from harness.scenario.vocabulary import brief

# Keys of optimizer.params that choose a kernel and leave the mathematics alone.
KERNEL_OPTIONS = ("torch_adam", "foreach", "fp32_optimizer_states")
_SECTIONS = (
    *("zero_optimization", "optimizer", "scheduler", "fp16", "bf16"),
    *("tensor_parallel", "expert_parallel", "checkpoint"),
)


def merged(base: RawConfig, over: RawConfig) -> RawConfig:
    result = copy.deepcopy(base)
    for key, value in over.items():
        both_sections = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_sections else copy.deepcopy(value)
    return result


def without_auto(config: RawConfig) -> RawConfig:
    """`config` without its "auto" values, so that the generated value or DeepSpeed's default stands."""
    return {
        key: without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto" or key == "warmup_max_lr"
    }


def phase_config(scenario: Scenario, phase: int) -> RawConfig:
    return merged(scenario.deepspeed, scenario.phases[phase].deepspeed)


def resolve_raw_configs(data: dict[str, Any], folder: Path) -> None:
    """Replaces each path with its file's content, and fills keys that the scenario left out from the shared config."""
    phases: list[Any] = data["phases"] if isinstance(data.get("phases"), list) else [data.get("phases")]
    holders: list[tuple[KeyPath, Any]] = [((), data), *((("phases", n), phase) for n, phase in enumerate(phases))]
    for keys, holder in holders:
        if isinstance(holder, dict) and isinstance(holder.get("deepspeed"), str):
            try:
                holder["deepspeed"] = read_json(folder / holder["deepspeed"].replace("\\", "/")).data
            except ScenarioError as error:
                raise Problem((*keys, "deepspeed"), str(error)) from None
        if isinstance(holder, dict) and isinstance(holder.get("deepspeed"), dict):
            holder["deepspeed"] = without_auto(holder["deepspeed"])
    shared = data.get("deepspeed")
    if not isinstance(shared, dict):
        return
    for key, value in _scenario_values(shared):
        if value != "fp32":
            data.setdefault(key, value)
    for phase in filter(lambda phase: isinstance(phase, dict), phases):
        own = phase["deepspeed"] if isinstance(phase.get("deepspeed"), dict) else {}
        for key, value in _phase_values(merged(shared, own)):
            phase.setdefault(key, value)


def _scenario_values(config: RawConfig) -> Iterator[tuple[str, Any]]:
    if (clip := setting(config, "gradient_clipping")) is not None:
        yield "clip", clip
    for section, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        if setting(config, f"{section}.enabled"):
            yield "precision", precision
    name, options = setting(config, "scheduler.type"), setting(config, "scheduler.params", {})
    if name and isinstance(options, dict):
        yield "scheduler", {"type": name, **options}


def _phase_values(config: RawConfig) -> Iterator[tuple[str, Any]]:
    sources = {
        "zero": "zero_optimization.stage",
        "accumulate": "gradient_accumulation_steps",
        "tp": "tensor_parallel.autotp_size",
    }
    for key, dotted in sources.items():
        if (value := setting(config, dotted)) is not None:
            yield key, (value or 1) if key == "tp" else value
    if setting(config, "expert_parallel.enabled") and (ep := setting(config, "expert_parallel.autoep_size")):
        yield "ep", ep


def check_agreement(scenario: Scenario) -> None:
    for index, phase in enumerate(scenario.phases):
        for keys, config in ((("deepspeed",), scenario.deepspeed), (("phases", index, "deepspeed"), phase.deepspeed)):
            for section in _SECTIONS:
                if not isinstance(config.get(section, {}), dict):
                    raise Problem((*keys, section), f"expected a mapping, not {brief(config[section])}")
            for key in config:
                if meant := vocabulary.misspelt_config_key(key):
                    raise Problem((*keys, key), f"DeepSpeed would ignore {brief(key)}; did you mean {meant!r}?")
            for dotted in ("communication_data_type", "data_types.grad_accum_dtype"):
                if setting(config, dotted, "fp32") not in ("fp32", scenario.precision):
                    raise Problem(
                        (*keys, *dotted.split(".")),
                        f"the reference allows for rounding to {scenario.precision}, and to no other half precision",
                    )
        config = phase_config(scenario, index)
        place = ("phases", index, "deepspeed") if phase.deepspeed else ("deepspeed",)
        for name, raw, declared in _claims(scenario, index, config):
            if raw != declared:
                raise Problem(
                    place,
                    f"the raw config has {name} {brief(raw)}, and phase {index} of the scenario has {brief(declared)}; "
                    'make them agree, or set it to "auto" in the raw config',
                )


def _claims(scenario: Scenario, index: int, config: RawConfig) -> Iterator[tuple[str, Any, Any]]:
    """Each thing that both describe: its name, the raw config's value and the scenario's."""
    phase = scenario.phases[index]
    for key, value in _phase_values(config):
        yield key, value, getattr(phase, key)
    for key, value in _scenario_values(config):
        if key == "clip" and setting(phase.deepspeed, "gradient_clipping") is not None:
            yield key, value, scenario.clip_in(index)
        elif key != "scheduler":
            yield key, value, getattr(scenario, key)
    declared = scenario.scheduler.model_dump() if scenario.scheduler else {}
    direct = {
        "train_batch_size": scenario.rows,
        "train_micro_batch_size_per_gpu": scenario.rows // (phase.dp * phase.accumulate),
        f"{scenario.precision}.enabled": True,
        "checkpoint.load_universal": index > 0 and phase.resume == "universal",
        "scheduler.type": declared.get("type"),
    }
    for dotted, value in direct.items():
        if setting(config, dotted) is not None:
            yield dotted, setting(config, dotted), value
    for section in ("scheduler", "optimizer"):
        if not isinstance(setting(config, f"{section}.params", {}), dict):
            yield f"{section}.params", setting(config, f"{section}.params"), {}
    for option, value in setting(config, "scheduler.params", {}).items():
        yield f"scheduler.params.{option}", value, declared.get(option)
    yield from _optimizer_claims(scenario, config)


def _optimizer_claims(scenario: Scenario, config: RawConfig) -> Iterator[tuple[str, Any, Any]]:
    name, options = str(setting(config, "optimizer.type", "")).lower(), dict(setting(config, "optimizer.params", {}))
    is_decoupled = bool(options.pop("adam_w_mode", True)) or name == "adamw"
    adams = [group for group in scenario.optimizer if group.type in vocabulary.ADAMS]
    if name:
        kind = MUON if scenario.uses(MUON) else "+".join({group.type: 0 for group in scenario.optimizer})
        if not {name, kind.lower()} <= {"adam", "adamw"}:
            yield "optimizer.type", name, kind.lower()
        for group in adams:
            if group.options.get("weight_decay", group.type == "AdamW"):  # without it the two are one
                what = 'the Adam (type "Adam" is AdamW unless adam_w_mode is false)'
                yield what, "AdamW" if is_decoupled else "Adam", group.type
    for group in scenario.optimizer:
        rate = "muon_lr" if group.type == MUON else "adam_lr"
        own = options | {"lr": options[rate]} if scenario.uses(MUON) and rate in options else options
        for option, value in own.items():
            takers = [other for other in scenario.optimizer if option in vocabulary.OPTIMIZERS.get(other.type, ())]
            is_halfs_rate = scenario.uses(MUON) and option in ("muon_lr", "adam_lr")
            if option not in KERNEL_OPTIONS and not is_halfs_rate and (group in takers or not takers):
                yield f"optimizer.params.{option}", value, group.options.get(option)
