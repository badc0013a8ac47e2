"""Rules on a scenario's model."""

from __future__ import annotations

from harness.scenario.models import Mlp, Moe, Tensors, Transformer, has_adapters
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario


def check_model(scenario: Scenario) -> None:
    model = scenario.model
    if isinstance(model, Transformer):
        if model.hidden % model.heads:
            raise Problem(("model", "heads"), f"hidden size {model.hidden} cannot be divided into {model.heads} heads")
        if model.kv_heads and model.heads % model.kv_heads:
            raise Problem(
                ("model", "kv_heads"), f"{model.heads} heads cannot be divided among {model.kv_heads} KV heads"
            )
    if isinstance(model, Moe) and model.routes > model.experts:
        raise Problem(("model", "top_k"), f"a row cannot go to {model.routes} of {model.experts} experts")
    for index, phase in enumerate(scenario.phases):
        keys = ("phases", index, "tp")
        if phase.tp > 1 and isinstance(model, Mlp | Tensors | Moe):
            raise Problem(keys, f"the {model.type} model does not split under TP; use 'model: {{type: transformer}}'")
        if phase.tp > 1 and has_adapters(model):
            raise Problem(
                keys, "AutoTP replaces the layers that it splits and drops their adapters, so 'lora' needs tp 1"
            )
        if isinstance(model, Transformer) and model.heads % phase.tp:
            raise Problem(keys, f"{model.heads} heads cannot be divided among {phase.tp} TP ranks")
