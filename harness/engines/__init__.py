"""The engines under test, each in a package of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from harness.reference.semantics import Semantics
    from harness.scenario.schema import Scenario


def semantics_of(scenario: Scenario, phase: int) -> Semantics:
    from harness.engines.crossing import AcrossEngines
    from harness.engines.deepspeed.semantics import DeepSpeedSemantics
    from harness.engines.torch.semantics import TorchSemantics

    is_deepspeeds = scenario.phases[phase].is_deepspeeds
    own: Semantics = DeepSpeedSemantics(scenario, phase) if is_deepspeeds else TorchSemantics(scenario, phase)
    if phase and scenario.phases[scenario.source_of(phase)].is_deepspeeds != is_deepspeeds:
        return cast("Semantics", AcrossEngines(own, scenario))
    return own
