"""PEFT's adapters under each front end, and groups that freezing leaves empty."""

import sys

import pytest
import torch
from verdict_asserts import assert_passes

from fixtures.faults import adapters
from fixtures.faults.adapters import UNDER_TRAINER, hf
from fixtures.faults.fault import ROOT, run
from harness.errors import HarnessError, ScenarioError
from harness.runner.extras import require_extras
from harness.scenario.cases import case_of
from harness.workload.tasks import Task

NO_WARNING = "fixtures.faults.adapters:a_warning_of_a_fix_is_an_error"
ADAMW = {"type": "adamw", "lr": 0.01}


@pytest.mark.nightly  # it imports PEFT into the tests' own process
@pytest.mark.parametrize("start", [True, "pissa_niter_1"])  # PiSSA takes a random part out of the base
def test_the_base_is_the_same_in_every_phase_and_the_adapters_are_not(start):
    model = hf("llama", lora={"r": 2, "init_lora_weights": start}, frozen="*.q_proj.lora_A.*")
    task = Task(case_of(UNDER_TRAINER | {"model": model})[0].scenario, ROOT)
    first, second = (dict(task.build_model(phase).named_parameters()) for phase in (0, 1))
    differing = {name for name in first if not torch.equal(first[name], second[name])}
    assert differing == {name for name in first if "lora_" in name and "q_proj.lora_A" not in name} != set()


def test_trainer_leaves_the_base_out_and_that_is_neither_a_difference_nor_a_warning(session):
    phases = [{"zero": 2, "dp": 1, "steps": 2}, {"zero": 3, "dp": 2, "steps": 1, "zero_init": True}]
    assert_passes(run(session, UNDER_TRAINER | {"phases": phases, "setup": NO_WARNING, "precision": "bf16"}))


@pytest.mark.parametrize("fault", [adapters.moments_lost, adapters.another_base], ids=lambda fault: fault.name)
def test_a_planted_fault_is_caught(session, fault):
    miss = fault.miss(run(session, fault.scenario("fp32")))
    assert miss is None, miss


@pytest.mark.nightly
def test_a_plain_loop_saves_the_base_and_so_mends_one_that_differs(session):
    assert_passes(run(session, adapters.another_base.scenario("fp32") | {"frontend": "deepspeed"}))


@pytest.mark.parametrize(
    ("lora", "error"),
    [
        ({"alpha": 4}, r"model\.lora\.alpha: unknown key 'alpha'; did you mean 'lora_alpha'"),
        ({"target_modules": ["q_prj"]}, r"model\.lora: .*q_prj"),
    ],
)
def test_a_mistake_is_named_before_any_rank_starts(session, lora, error):
    with pytest.raises(ScenarioError, match=error):
        run(session, UNDER_TRAINER | {"model": hf("llama", lora=lora)})


def test_tensor_parallelism_is_refused():
    with pytest.raises(ScenarioError, match="drops their adapters"):
        case_of(UNDER_TRAINER | {"phases": [{"zero": 1, "dp": 1, "tp": 2}]})


def test_without_peft_only_lora_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    require_extras(*case_of(UNDER_TRAINER | {"model": hf("llama")}))
    with pytest.raises(HarnessError, match=r"needs peft, which is not installed.*pip install peft"):
        require_extras(*case_of(UNDER_TRAINER | {"model": hf("llama", lora={})}))


def test_a_frozen_group_is_left_out_with_its_peak_and_a_note(session):
    keys = {
        "model": {"type": "mlp", "frozen": "vectors"},
        "optimizer": [ADAMW | {"params": "vectors"}, ADAMW | {"params": "layers.0.*"}, ADAMW],
        "scheduler": {"type": "WarmupLR", "warmup_num_steps": 2, "warmup_max_lr": [0.5, 0.01, 0.02]},
        "phases": [{"zero": 2, "dp": 1, "steps": 3}, {"zero": 3, "dp": 2, "steps": 1}],
    }
    result = run(session, keys)
    assert_passes(result)
    assert result.steps[-1].lr == [0.01, 0.02]
    assert any("group 0 has only frozen members" in note for note in result.warnings)


@pytest.mark.nightly
def test_a_frozen_group_is_found_in_a_case_that_was_not_prepared_itself(session):
    session.prepare(case_of(UNDER_TRAINER))
    (case,) = case_of(UNDER_TRAINER | {"optimizer": [ADAMW | {"params": "*.mlp.*"}, ADAMW]})
    assert_passes(session.run(case))


def test_a_group_that_others_have_emptied_is_still_a_mistake():
    groups = [ADAMW | {"params": "matrices"}, ADAMW | {"params": "layers.0.weight"}, ADAMW]
    with pytest.raises(ScenarioError, match=r"optimizer\.1\.params: nothing is left"):
        case_of({"model": {"frozen": "norms.*"}, "optimizer": groups, "phases": [{"zero": 0, "dp": 1}]})
