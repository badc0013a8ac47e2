"""Rules on the engine of each phase, and on the moves between engines."""

from __future__ import annotations

from harness.scenario.models import Custom, Tensors, Transformer
from harness.scenario.parameters import Parameter, declared_parameters
from harness.scenario.problems import Problem
from harness.scenario.schema import Phase, Scenario

TORCH_ENGINES = ("fsdp2", "ddp")

_ONLY_DEEPSPEEDS = ("ep", "pp", "sp", "zero_init", "deepspeed")
_FRONT_ENDS = {"accelerate": "Accelerate", "trainer": "Trainer"}
_PLAIN_LOOP = "leave 'frontend' out for a plain loop"
_NOT_ON_DTENSORS = ("Rprop", "Adafactor")


def uses_dcp(scenario: Scenario, phase: int) -> bool:
    """Under a front end, DDP saves with `torch.save`."""
    engine = scenario.phases[phase].engine
    return engine == "fsdp2" or (engine == "ddp" and scenario.frontend not in _FRONT_ENDS)


def check_engines(scenario: Scenario) -> None:
    for index, phase in enumerate(scenario.phases):
        if phase.replicas > 1 and phase.engine != "fsdp2":
            raise Problem(("phases", index, "replicas"), "this needs 'engine: fsdp2'")
        if phase.dp % phase.replicas:
            raise Problem(
                ("phases", index, "replicas"), f"{phase.dp} DP ranks cannot be divided into {phase.replicas} replicas"
            )
        if not phase.is_deepspeeds:
            _check_torch_phase(scenario, index)
            _check_tp(scenario, index)
            _check_front_end(scenario, index)
        if index and scenario.source_of(index) < index:
            _check_move(scenario, index)
    if (parameters := declared_parameters(scenario.model)) is not None:
        check_parameters(scenario, parameters)


def check_parameters(scenario: Scenario, parameters: list[Parameter]) -> None:
    is_tied = any(parameter.aliases for parameter in parameters)
    scalars = [parameter.name for parameter in parameters if not parameter.shape]
    for index, phase in enumerate(scenario.phases):
        if phase.engine == "fsdp2" and scalars:
            raise Problem(("phases", index, "engine"), f"FSDP2 cannot shard {scalars[0]}, a parameter of no dimensions")
        if (phase.engine, scenario.frontend) == ("ddp", "trainer") and is_tied and scenario.model.type != "hf":
            raise Problem(
                ("phases", index, "engine"), "under DDP, Trainer saves tied weights only for a Transformers model"
            )


def _check_torch_phase(scenario: Scenario, index: int) -> None:
    phase = scenario.phases[index]
    for key in _ONLY_DEEPSPEEDS:
        if getattr(phase, key) != Phase.model_fields[key].default:
            raise Problem(("phases", index, key), f"this needs 'engine: deepspeed', and the phase has {phase.engine}")
    cause = f"phase {index} has 'engine: {phase.engine}'"
    if scenario.deepspeed:
        raise Problem(("deepspeed",), f"{cause}, which reads no DeepSpeed config; put it in the phases that do")
    if scenario.precision == "fp16":
        raise Problem(("precision",), f"{cause}, which runs in fp32 or bf16 here: fp16 needs DeepSpeed's loss scaler")
    if scenario.scheduler and scenario.scheduler.options.get("warmup_max_lr") == "auto":
        raise Problem(("scheduler", "warmup_max_lr"), f'{cause}, and only a DeepSpeed config can hold "auto"')
    for number, group in enumerate(scenario.optimizer):
        if phase.engine == "fsdp2" and group.type in _NOT_ON_DTENSORS:
            raise Problem(
                ("optimizer", number, "type"), f"{cause}, and torch's {group.type} cannot step DTensors; ddp runs it"
            )
        is_split = phase.layout.partitions_state or phase.tp > 1
        if group.type == "torch.optim:Muon" and is_split and "reference" in scenario.checks:
            raise Problem(
                ("optimizer", number, "type"),
                f"{cause}, where torch's Muon sums its shards' products in bf16, which the reference cannot bound; "
                "use 'type: muon', or 'checks: [convert, restore, continue]'",
            )


def _check_tp(scenario: Scenario, index: int) -> None:
    phase, model, keys = scenario.phases[index], scenario.model, ("phases", index, "tp")
    if phase.tp == 1:
        return
    if phase.engine == "ddp":
        raise Problem(keys, "DDP splits no layer; use 'engine: fsdp2' with as many 'replicas' as 'dp'")
    if isinstance(model, Custom):
        raise Problem(keys, "DTensor needs a plan of the layers to split, and only 'transformer' and 'hf' have one")
    if isinstance(model, Transformer) and (heads := model.kv_heads or model.heads) % phase.tp:
        raise Problem(
            keys, f"DTensor would cut a head in two: {heads} KV heads cannot be divided among {phase.tp} ranks"
        )
    if scenario.orthogonalize == "per-shard":
        raise Problem(("orthogonalize",), f"phase {index} has 'engine: fsdp2', where Muon always takes whole matrices")


def _check_front_end(scenario: Scenario, index: int) -> None:
    phase, keys = scenario.phases[index], ("phases", index)
    if not (name := _FRONT_ENDS.get(scenario.frontend)):
        return
    if phase.tp > 1:
        raise Problem((*keys, "tp"), f"{name} splits only a model that it loads from its weights; {_PLAIN_LOOP}")
    if 1 < phase.replicas == phase.dp:
        raise Problem((*keys, "replicas"), f"{name} wants at least two shards in each replica; {_PLAIN_LOOP}")
    if not (phase.load.takes_optimizer and phase.load.takes_scheduler):
        raise Problem((*keys, "load"), f"with {phase.engine}, {name} always loads everything; {_PLAIN_LOOP}")
    if scenario.scheduler and scenario.scheduler.is_deepspeeds:
        raise Problem(
            ("scheduler", "type"),
            f"{name} takes DeepSpeed's {scenario.scheduler.type} only from a DeepSpeed config, and phase {index} has "
            f"'engine: {phase.engine}'; use one of torch's or Transformers', or {_PLAIN_LOOP}",
        )


def _check_move(scenario: Scenario, index: int) -> None:
    phase, source, keys = scenario.phases[index], scenario.phases[scenario.source_of(index)], ("phases", index)
    if phase.engine == source.engine:
        return
    if (name := _FRONT_ENDS.get(scenario.frontend)) and "ddp" in (phase.engine, source.engine):
        raise Problem(
            (*keys, "engine"),
            f"under {name}, DDP's optimizer is saved without names, and no other engine shares it; {_PLAIN_LOOP}",
        )
    if phase.is_deepspeeds == source.is_deepspeeds:
        return
    if phase.resume != "universal":
        raise Problem(
            (*keys, "resume"), f"{phase} cannot read the files of {source}; leave 'resume' out, and they are converted"
        )
    if not phase.is_deepspeeds:
        return
    if scenario.uses("Adafactor"):  # whatever is loaded, all is converted
        raise Problem(
            (*keys, "engine"), "a universal checkpoint made from a DCP folder cannot hold Adafactor's factors"
        )
    if phase.zero and phase.load.takes_optimizer and isinstance(scenario.model, Tensors) and scenario.model.unused:
        raise Problem(
            (*keys, "zero"),
            f"{source} leaves unused parameters alone, and ZeRO-{phase.zero} keeps one set of states and one step "
            "count for a group; use 'zero: 0', or 'load: {optimizer_states: false}'",
        )
