"""Groups of experts that are alike are no defect. The corpus has those that differ."""

import pytest
from parallel_runs import Mixture
from plain_training import MUON, config, on_ranks
from verdict_asserts import assert_passes

import harness.fixes

pytestmark = pytest.mark.nightly


def rates_of_experts(fixes, rates):
    """The rate and the size of each group that the engine makes of one group for each expert."""
    import deepspeed

    harness.fixes.apply(fixes)
    model = Mixture(ep=1, seed=0)
    experts = [expert.weight for expert in model.mix.deepspeed_moe.experts.deepspeed_experts]
    groups = [{"name": f"expert{n}", "params": [experts[n]], "lr": rate} for n, rate in enumerate(rates)]
    groups.append({"name": "rest", "params": [*model.first.parameters()]})
    engine = deepspeed.initialize(model=model, model_parameters=groups, config=config(0, MUON))[0]
    return [(group["lr"], len(group["params"])) for group in engine.optimizer.param_groups if group.get("moe")]


@pytest.mark.parametrize(
    ("fixes", "rates", "groups"),
    [
        ("none", [0.1] * 4, [(0.1, 4)]),
        ("all", [0.1] * 4, [(0.1, 4)]),
        ("all", [0.1, 0.2, 0.1, 0.1], [(0.1, 3), (0.2, 1)]),
    ],
)
def test_only_groups_that_differ_are_kept_apart(session, fixes, rates, groups):
    assert on_ranks(session, rates_of_experts, fixes, rates, ranks=1) == groups


def test_a_scenario_whose_groups_are_alike_passes(run_scenario):
    alike = [{"params": names, "type": "muon", "lr": 0.02} for names in ("*.up_proj.weight", "matrices")]
    optimizer = [*alike, {"type": "adamw"}]
    assert_passes(run_scenario(model="moe", optimizer=optimizer, phases={"zero": 1, "dp": 2, "ep": 2}))
