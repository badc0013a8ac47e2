"""Groups of experts that are alike are no defect. The corpus has those that differ."""

import pytest
from parallel_runs import Mixture, step
from plain_training import MUON, config, on_ranks, warnings_of_fixes
from verdict_asserts import assert_passes

import harness.fixes

pytestmark = pytest.mark.nightly


def build(fixes, rates, zero=0):
    """With one group for each expert."""
    import deepspeed

    harness.fixes.apply(fixes)
    model = Mixture(ep=1, seed=0)
    experts = [expert.weight for expert in model.mix.deepspeed_moe.experts.deepspeed_experts]
    groups = [{"name": f"expert{n}", "params": [experts[n]], "lr": rate} for n, rate in enumerate(rates)]
    groups.append({"name": "rest", "params": [*model.first.parameters()]})
    return deepspeed.initialize(model=model, model_parameters=groups, config=config(zero, MUON))[0]


def rates_of_experts(fixes, rates):
    """The rate and the size of each group that the engine makes."""
    engine = build(fixes, rates)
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


def words_on_a_stock_save(folder, zero):
    engine = build("none", [0.1, 0.2, 0.1, 0.1], zero)
    step(engine)
    engine.save_checkpoint(folder)
    try:
        with warnings_of_fixes() as warned:
            build("all", [0.1, 0.2, 0.1, 0.1], zero).load_checkpoint(str(folder))
    except harness.CheckpointError as error:
        return str(error)
    return " ".join(warned)


@pytest.mark.parametrize(("zero", "words"), [(0, "leave that fix out"), (1, "groups of experts the same options")])
def test_a_save_that_has_the_defect_is_named(session, tmp_path, zero, words):
    assert words in on_ranks(session, words_on_a_stock_save, tmp_path, zero, ranks=1)
