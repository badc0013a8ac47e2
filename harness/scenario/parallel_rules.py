"""Rules on expert, pipeline and sequence parallelism."""

from __future__ import annotations

import re

from harness.optimizers.families.muon import MUON
from harness.scenario import parallelism
from harness.scenario.models import HuggingFace, Moe, has_adapters
from harness.scenario.parameters import Parameter, assign_groups, declared_parameters
from harness.scenario.problems import Problem
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import offloads_optimizer, setting
from harness.scenario.source import KeyPath
from harness.scenario.vocabulary import SCHEDULERS

_AXES = ("tp", "ep", "pp", "sp")
_EXPERT_INDEX = re.compile(r"(?<=\.deepspeed_experts\.)\d+|(?<=\.experts\.)(?=w[123]$)")
# The keys of `expert_parallel` that make another model of it than Transformers' own, and the values that do not.
_ROUTING_DEFAULTS = {
    "route_norm": None,
    "route_scale": 1,
    "routed_scaling_factor": None,
    "score_apply": "post",
    "score_func": "softmax",
    "top_k": None,
    "num_expert_groups": None,
    "num_limited_groups": None,
    "load_balance_coeff": None,
    "expert_activation": "swiglu",
    "expert_tensor_parallel_size": 1,
}


def check_parallelism(scenario: Scenario) -> None:
    for index, phase in enumerate(scenario.phases):
        keys = ("phases", index)
        if phase.dp % phase.ep:
            raise Problem((*keys, "ep"), f"'ep' must divide 'dp', and {phase.ep} does not divide {phase.dp}")
        if len(axes := [axis for axis in _AXES if getattr(phase, axis) > 1]) > 1:
            raise Problem((*keys, axes[1]), f"the harness cannot run '{axes[0]}' and '{axes[1]}' in one phase")
        if phase.ep > 1 and not parallelism.has_experts(scenario):
            raise Problem(
                (*keys, "ep"),
                f"the {scenario.model.type} model has no experts to spread; use 'type: moe', or 'type: hf' with "
                + " or ".join(parallelism.AUTOEP_MODELS),
            )
        if parallelism.is_pipeline(scenario, index):
            _check_pipeline(scenario, index)
        if phase.sp > 1:
            _check_sequences(scenario, index)
        if parallelism.has_experts(scenario):
            _check_phase_with_experts(scenario, index)
    if parallelism.regroups(scenario):
        _check_front_end(scenario, "pipelines" if parallelism.is_layered(scenario) else "experts")
        _check_schedule(scenario)
    if scenario.uses(MUON) and scenario.precision == "bf16":
        _check_muon_in_bf16(scenario)
    if isinstance(scenario.model, Moe):
        check_experts(scenario, declared_parameters(scenario.model) or [], scenario.model.experts)
    elif parallelism.uses_autoep(scenario):
        _check_autoep(scenario)


def check_experts(scenario: Scenario, parameters: list[Parameter], experts: int) -> None:
    """For an `hf` model this waits until it is built."""
    for index, phase in enumerate(scenario.phases):
        if experts % phase.ep:
            raise Problem(("phases", index, "ep"), f"{experts} experts cannot be divided among {phase.ep} EP ranks")
    group_of = {name: index for index, names in enumerate(assign_groups(scenario, parameters)) for name in names}
    of_experts = [parameter.name for parameter in parameters if _EXPERT_INDEX.search(parameter.name)]
    if not any(name in group_of for name in of_experts):
        raise Problem(("model", "frozen"), "every expert is frozen, and ZeRO insists on a group of experts")
    firsts: dict[str, str] = {}
    for name in of_experts:
        first = firsts.setdefault(_EXPERT_INDEX.sub("", name), name)
        if group_of.get(name) != group_of.get(first):
            keys: KeyPath = ("optimizer",) if name in group_of and first in group_of else ("model", "frozen")
            raise Problem(keys, f"the experts of a layer must be trained alike, and {name} is not as {first} is")
        if name.endswith(".w1") and (name in group_of) != (f"{name[:-1]}3" in group_of):
            raise Problem(("model", "frozen"), f"AutoEP makes {name} and w3 of one tensor, so freeze both or neither")


def check_autoep_model(model_type: object) -> None:
    if model_type not in parallelism.AUTOEP_MODELS:
        known = " and ".join(parallelism.AUTOEP_MODELS)
        raise Problem(("model", "config"), f"the harness runs AutoEP on {known}, and this model is {model_type}")


def _check_pipeline(scenario: Scenario, index: int) -> None:
    phase, model, keys = scenario.phases[index], scenario.model, ("phases", index, "pp")
    if not (layers := parallelism.layers_of(model)):
        raise Problem(keys, f"the {model.type} model is no list of layers; a pipeline needs mlp or transformer")
    if phase.zero > 1:
        raise Problem(keys, f"DeepSpeed runs a pipeline at ZeRO-0 or 1, not at ZeRO-{phase.zero}")
    if phase.tp > 1:
        raise Problem(keys, "the harness cannot run a pipeline with 'tp'")
    if scenario.precision == "fp16":
        raise Problem(("precision",), "the harness runs a pipeline in fp32 or bf16, not in fp16")
    if phase.pp > len(layers):
        raise Problem(keys, f"{phase.pp} stages need as many layers, and the model has {len(layers)}")
    parameters = declared_parameters(model) or []
    trained = {name for names in assign_groups(scenario, parameters) for name in names}
    trained |= {alias for parameter in parameters if parameter.name in trained for alias in parameter.aliases}
    for stage, own in enumerate(parallelism.stages_of(model, phase.pp)):
        if not any(name.startswith(f"{layer}.") for name in trained for layer in own):
            raise Problem(keys, f"all of stage {stage} ({', '.join(own)}) is frozen, so it can have no optimizer")


def _check_sequences(scenario: Scenario, index: int) -> None:
    model, keys = scenario.model, ("phases", index, "sp")
    if not isinstance(model, HuggingFace) or model.task != "causal-lm" or has_adapters(model):
        raise Problem(keys, "the harness runs Ulysses on 'type: hf' with 'task: causal-lm', and without 'lora'")
    if scenario.phases[index].zero_init:
        raise Problem(keys, "the harness cannot run Ulysses with 'zero_init'")
    _check_front_end(scenario, "Ulysses")


def _check_phase_with_experts(scenario: Scenario, index: int) -> None:
    phase, keys = scenario.phases[index], ("phases", index)
    if not phase.is_deepspeeds:
        raise Problem((*keys, "engine"), f"these experts are DeepSpeed's, and the phase has {phase.engine}")
    for key, is_used in (("tp", phase.tp > 1), ("sp", phase.sp > 1), ("zero_init", phase.zero_init)):
        if is_used:
            raise Problem((*keys, key), f"the harness cannot run experts with '{key}'")
    config = phase_config(scenario, index)
    place = (*keys, "deepspeed") if phase.deepspeed else ("deepspeed",)
    if phase.zero in (1, 2) and not setting(config, "zero_optimization.reduce_scatter", True):
        raise Problem(place, f"DeepSpeed needs reduce_scatter for experts at ZeRO-{phase.zero}")
    if phase.zero == 2 and not setting(config, "zero_optimization.contiguous_gradients", True):
        raise Problem(place, "DeepSpeed needs contiguous_gradients for experts at ZeRO-2")
    is_autoep = parallelism.uses_autoep(scenario)
    if not is_autoep and phase.zero == 3:
        raise Problem((*keys, "zero"), "DeepSpeed runs its MoE layer at ZeRO-0, 1 or 2; only AutoEP runs at ZeRO-3")
    if bool(setting(config, "expert_parallel.enabled", is_autoep)) != is_autoep:
        cause = "AutoEP renames and splits the experts' weights, so every phase must use it or none"
        raise Problem(place, cause if is_autoep else "AutoEP is for Transformers' models; 'ep' alone spreads 'moe'")
    if is_autoep and (size := setting(config, "expert_parallel.autoep_size", phase.ep)) != phase.ep:
        raise Problem(place, f"the raw config's autoep_size is {size}, and phase {index} has ep {phase.ep}")
    for key, default in _ROUTING_DEFAULTS.items():
        if setting(config, f"expert_parallel.{key}", default) not in (default, "auto"):
            raise Problem(place, f"the reference is the model as Transformers has it, which {key} would change")


def _check_autoep(scenario: Scenario) -> None:
    model = scenario.model
    assert isinstance(model, HuggingFace)
    if isinstance(model.config, dict) and "model_type" in model.config:
        check_autoep_model(model.config["model_type"])
    if model.task != "causal-lm":
        raise Problem(("model", "task"), "the harness runs AutoEP with 'task: causal-lm'")
    if has_adapters(model):
        raise Problem(("model", "lora"), "the harness cannot run AutoEP with 'lora'")


def _check_muon_in_bf16(scenario: Scenario) -> None:
    """DeepSpeed's BF16_Optimizer takes Muon only in plain data parallelism."""
    for index, phase in enumerate(scenario.phases):
        config, is_pipeline = phase_config(scenario, index), parallelism.is_pipeline(scenario, index)
        if is_pipeline and phase.zero == 0:
            raise Problem(("phases", index, "zero"), "DeepSpeed runs Muon in a bf16 pipeline only at ZeRO-1")
        in_fp32 = setting(config, "data_types.grad_accum_dtype") == "fp32" and not offloads_optimizer(config)
        if phase.zero == 1 and in_fp32 and (is_pipeline or phase.sp > 1 or parallelism.has_experts(scenario)):
            raise Problem(
                ("phases", index, "zero"),
                "DeepSpeed refuses Muon at ZeRO-1 with grad_accum_dtype fp32 beside experts, a pipeline or Ulysses",
            )


def _check_front_end(scenario: Scenario, what: str) -> None:
    if scenario.frontend != "deepspeed":
        raise Problem(("frontend",), f"the harness runs {what} only with 'frontend: deepspeed'")


def _check_schedule(scenario: Scenario) -> None:
    if scenario.scheduler and scenario.scheduler.type in SCHEDULERS:
        for option, value in scenario.scheduler.options.items():
            if isinstance(value, list) and option != "milestones":
                raise Problem(
                    ("scheduler", option),
                    "DeepSpeed adds groups for experts and drops those that are empty on a stage, so a value for "
                    "each group would not fit; give one number",
                )
