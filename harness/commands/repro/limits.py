"""Refuses, by name, the scenarios that no script can be written for."""

from __future__ import annotations

from harness.commands.repro.companions import import_paths, module_of
from harness.commands.repro.source import is_name
from harness.optimizers.families.muon import MUON
from harness.scenario import parallelism
from harness.scenario.models import HuggingFace
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.scenario.source import KeyPath

_WITH_OUR_KERNELS = ("Lion", "Lamb")


def require_writable(scenario: Scenario) -> None:
    for index in range(len(scenario.phases)):
        _check_phase(scenario, index)
    _check_model(scenario)
    _check_optimizer(scenario)
    for path in import_paths(scenario):
        module = module_of(path)
        if module == "repro" or not all(map(is_name, f"{module}.{path.partition(':')[2]}".split("."))):
            _refuse((), path, "repro.py could not import that by its name. Rename it")


def _check_phase(scenario: Scenario, index: int) -> None:
    phase, keys = scenario.phases[index], ("phases", index)
    if phase.is_deepspeeds != scenario.phases[0].is_deepspeeds:
        _refuse(keys, "a move between DeepSpeed and torch's engines", "it needs our converter")
    if phase.sp > 1:
        _refuse((*keys, "sp"), "Ulysses")
    if isinstance(scenario.model, HuggingFace) and phase.zero_init:
        _refuse((*keys, "zero_init"), "a Transformers model under zero.Init")
    if phase.is_deepspeeds:
        return
    if scenario.frontend == "trainer":
        _refuse(("frontend",), f"Trainer on {phase.engine}")
    if phase.tp > 1:
        _refuse((*keys, "tp"), f"TP on {phase.engine}")
    if phase.replicas > 1 and scenario.frontend == "accelerate":
        _refuse((*keys, "replicas"), "HSDP under Accelerate")
    if index and not scenario.loads_everything(index):
        _refuse((*keys, "load"), f"a partial load on {phase.engine}")


def _check_model(scenario: Scenario) -> None:
    if isinstance(scenario.model, HuggingFace):
        if scenario.model.lora is not None:
            _refuse(("model", "lora"), "a model with adapters")
        if isinstance(scenario.model.config, str):
            _refuse(("model", "config"), "a config that is named", "give its keys in the scenario")
    if not scenario.phases[0].is_deepspeeds and parallelism.has_experts(scenario):
        _refuse(("model",), "DeepSpeed's experts on one of torch's engines")


def _check_optimizer(scenario: Scenario) -> None:
    types = {group.type for group in scenario.optimizer}
    for index, group in enumerate(scenario.optimizer):
        if group.type in _WITH_OUR_KERNELS or (group.type == MUON and not scenario.phases[0].is_deepspeeds):
            _refuse(("optimizer", index, "type"), f"{group.type} here", "on a CPU its step is our own code")
    if len(types) > 1 and types != {MUON, "AdamW"}:
        mix = " and ".join(sorted(types))
        _refuse(("optimizer",), f"groups of {mix}", "the class that joins them is our own. Try each type alone")


def _refuse(keys: KeyPath, what: str, why: str = "") -> None:
    raise Problem(keys, f"repro cannot write a script for {what}" + (f": {why}" if why else ""))
