"""Which form a scenario's model takes under experts and pipelines. It is the same in every phase, as its names are."""

from __future__ import annotations

from harness.scenario.models import HuggingFace, Mlp, Model, Moe, Transformer
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting

AUTOEP_MODELS = ("mixtral", "qwen3_moe")


def uses_autoep(scenario: Scenario) -> bool:
    return isinstance(scenario.model, HuggingFace) and any(
        phase.ep > 1 or setting(phase_config(scenario, index), "expert_parallel.enabled")
        for index, phase in enumerate(scenario.phases)
    )


def has_experts(scenario: Scenario) -> bool:
    """Those that the engine knows of. To it, a Mixtral without AutoEP is a dense model."""
    return isinstance(scenario.model, Moe) or uses_autoep(scenario)


def is_layered(scenario: Scenario) -> bool:
    """Whether the model is a list of layers, which some phase runs as a pipeline."""
    return any(phase.pp > 1 for phase in scenario.phases)


def is_pipeline(scenario: Scenario, index: int) -> bool:
    """A phase asks for a pipeline of one stage with a `pipeline` section of its own."""
    phase = scenario.phases[index]
    return phase.pp > 1 or (is_layered(scenario) and "pipeline" in phase.deepspeed)


def regroups(scenario: Scenario) -> bool:
    """Whether an engine's optimizer groups may be others than the scenario's: split for experts, or left out."""
    return has_experts(scenario) or is_layered(scenario)


def layers_of(model: Model) -> list[str]:
    """The modules of a built-in model, in the order in which they run. Empty if it is no such sequence."""
    if isinstance(model, Mlp):
        return [f"{kind}.{n}" for n in range(len(model.sizes) - 1) for kind in ("layers", "norms")][:-1]
    if isinstance(model, Transformer):
        return ["embed", *(f"layers.{n}" for n in range(model.layers)), "norm", "lm_head"]
    return []


def stages_of(model: Model, stages: int) -> list[list[str]]:
    """As DeepSpeed's `uniform` method divides the layers: the first stages take what is left over."""
    layers = layers_of(model)
    each, extra = divmod(len(layers), stages)
    edges = [stage * each + min(stage, extra) for stage in range(stages + 1)]
    return [layers[edges[stage] : edges[stage + 1]] for stage in range(stages)]
