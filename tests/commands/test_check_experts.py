"""`roundtrip check` on a config with `expert_parallel`."""

import json
from pathlib import Path

import pytest

from harness.commands.check import experts
from harness.commands.check.layouts import parse_layout
from harness.commands.check.plan import Choices, plan_check
from harness.commands.check.trial import try_plan
from harness.engines.deepspeed.config import engine_config
from harness.runner.extras import has_autoep
from harness.runner.suite import Listener

CONFIG = Path(__file__).parents[2] / "fixtures" / "configs" / "zero2-autoep.json"
needs_autoep = pytest.mark.skipif(not has_autoep(), reason="AutoEP needs Transformers 5")


@pytest.fixture
def plan(tmp_path):
    def plan(section=None, others=None, **choices):
        config = json.loads(CONFIG.read_text()) | (others or {})
        config["expert_parallel"] |= section or {}
        (path := tmp_path / "ds.json").write_text(json.dumps(config))
        return plan_check(path, Choices(**choices))

    return plan


def route(made):
    return [str(phase) for phase in made.case.scenario.phases]


@needs_autoep
def test_the_presets_model_trains_with_its_experts_spread(plan):
    made = plan({"use_grouped_mm": False, "score_func": "auto", "expert_tensor_parallel_size": 1})
    assert made.notes.undecided == []
    assert [line.partition(",")[0] for line in made.notes.unchecked] == ["another EP degree"]
    assert route(made) == ["ZeRO-2 DP2 EP2", "ZeRO-2 DP2 EP2", "ZeRO-2 DP4 EP2"]
    assert made.case.scenario.model.config["model_type"] == "qwen3_moe"
    section = engine_config(made.case.scenario, 2, 1000, None)["expert_parallel"]
    assert section == {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe", "use_grouped_mm": False}


@needs_autoep
def test_another_degree_gets_the_ranks_and_the_experts_that_it_needs(plan):
    made = plan(start={"ep": 1, "dp": 1}, target=parse_layout("ep=3"))
    assert route(made) == ["ZeRO-2 DP1", "ZeRO-2 DP1", "ZeRO-2 DP3 EP3"]
    assert made.case.scenario.model.config["num_experts"] == 12


@needs_autoep
@pytest.mark.parametrize(
    ("key", "value", "decides"),
    [
        ("preset_model", "deepseek_v3", True),
        ("has_shared_experts", True, True),
        ("expert_tensor_parallel_size", 2, True),
        ("deferred_dw_flush_period", 4, True),
        ("a_key_of_a_later_release", False, True),
        ("with.a.dot", 1, True),
        ("score_func", "sigmoid", False),
        ("comm_backend", "deepep", False),
    ],
)
def test_a_key_that_is_left_out_is_named(plan, key, value, decides):
    made = plan({key: value}, target={"ep": 1})
    assert route(made)[0] == "ZeRO-2 DP2 EP2"
    assert [line.partition(":")[0] for line in made.notes.unchecked] == [f"expert_parallel.{key}"]
    assert made.notes.undecided == ([f"expert_parallel.{key}"] if decides else [])
    assert key not in made.case.scenario.deepspeed["expert_parallel"]


@pytest.mark.parametrize(
    ("others", "choices"),
    [
        ({}, {"model": "mlp"}),
        ({}, {"frontend": "trainer"}),
        ({}, {"target": {"tp": 2}}),
        ({"tensor_parallel": {"autotp_size": 2}}, {}),
    ],
)
def test_no_verdict_where_the_experts_cannot_run(plan, others, choices):
    made = plan(others=others, **choices)
    assert (made.notes.undecided, "EP" in "".join(route(made))) == (["expert_parallel"], False)


def test_no_verdict_where_autoep_is_not_installed(plan, monkeypatch):
    monkeypatch.setattr(experts, "has_autoep", lambda: False)
    assert plan().notes.undecided == ["expert_parallel"]


@needs_autoep
@pytest.mark.parametrize("peak", ["auto", [0.02, 0.02, 0.001]])
def test_a_peak_for_each_group_becomes_one_and_is_named(plan, peak):
    optimizer = {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 1e-3}}
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": peak}}
    made = plan(others={"optimizer": optimizer, "scheduler": scheduler}, target={"ep": 1})
    assert made.case.scenario.scheduler.options["warmup_max_lr"] == 0.02
    assert made.notes.unchecked == ["scheduler.params.warmup_max_lr: with experts, every group ran with 0.02"]


@pytest.mark.parametrize("text", ["pp=2", "engine=1", "replicas=2"])
def test_an_axis_that_a_check_cannot_run_is_refused(text):
    with pytest.raises(ValueError, match="unknown key"):
        parse_layout(text)


@needs_autoep
@pytest.mark.nightly
def test_on_real_ranks_muon_with_experts_is_told_its_fixes(session):
    advice = try_plan(plan_check(CONFIG, Choices(target={"ep": 1})), session, Listener())
    assert (advice.exit_status, advice.fixed.verdict, list(advice.cures)) == (1, "passed", ["muon-clip", "universal"])


@pytest.mark.nightly
def test_on_real_ranks_the_moe_layer_cannot_be_moved_by_stock_deepspeed(session, tmp_path):
    (config := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 1}}))
    advice = try_plan(plan_check(config, Choices(model="moe", target={"ep": 2})), session, Listener())
    assert (advice.exit_status, advice.fixed.verdict, list(advice.cures)) == (1, "passed", ["universal"])
