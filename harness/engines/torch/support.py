"""What torch's engines cannot do with a model, and is known only once the model is built."""

from __future__ import annotations

import torch

from harness.engines.torch import tensor_parallel
from harness.scenario.engine_rules import check_parameters
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.workload.tasks import describe_parameters


def require_support(scenario: Scenario, model: torch.nn.Module) -> None:
    check_parameters(scenario, describe_parameters(model))
    for index, phase in enumerate(scenario.phases):
        if phase.engine == "fsdp2" and phase.tp > 1 and (cause := tensor_parallel.obstacle(model, phase.tp)):
            raise Problem(("phases", index, "tp"), cause)
