"""Ways in which a run could pass without having tested what it was asked to."""

import shutil
from pathlib import Path

import pytest

import harness
from harness.report import text
from harness.scenario.cases import case_of

SGD = {"optimizer": {"type": "sgd"}, "phases": [{"zero": 1, "dp": 1, "steps": 1}]}
TURNS_AMSGRAD_OFF = """
def plant(phase, rank):
    from deepspeed import DeepSpeedEngine

    load = DeepSpeedEngine.load_checkpoint

    def load_and_turn_off(engine, *arguments, **keywords):
        loaded = load(engine, *arguments, **keywords)
        engine.basic_optimizer.param_groups[1]["amsgrad"] = False
        return loaded

    DeepSpeedEngine.load_checkpoint = load_and_turn_off
"""
PLANTS = """
def drop_extra_state(phase, rank):
    from harness.fixes.universal.model_file import ModelFile

    ModelFile.load_extra_states = lambda self: None


def described():
    import own_code

    class Described(own_code.Classifier):
        def get_extra_state(self):
            return super().get_extra_state() | {"dtype": str(self.head.weight.dtype), "best": float("nan")}

    model = Described()
    del model.features[1]  # BatchNorm takes no bf16 weights beside fp32 statistics on a CPU
    return model


def save_something_new(phase, rank):
    from deepspeed import DeepSpeedEngine

    save = DeepSpeedEngine.save_checkpoint
    DeepSpeedEngine.save_checkpoint = lambda engine, folder: save(engine, folder, client_state={"novelty": 1})


def forget_trainers_schedule(phase, rank):
    import torch

    torch.optim.lr_scheduler.StepLR.load_state_dict = lambda self, state: None


def crash_and_spoil_the_records(phase, rank):
    from harness.state import records
    from harness.stages import under_test

    def spoil(record, path):
        path.write_bytes(b"spoilt")
        with under_test("stepping"):
            raise RuntimeError("the known defect")

    records.dump = spoil
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "gaps.py").write_text(PLANTS)
    shutil.copy(Path(__file__).parents[2] / "scenarios/reshard/own_code.py", tmp_path)
    return tmp_path


def test_lost_extra_state_fails_restore(run_scenario, folder):
    model = {"type": "custom", "build": "own_code:Classifier", "batch": "own_code:batch"}
    result = run_scenario(
        folder, **SGD | {"model": model, "phases": SGD["phases"] * 2, "setup": "gaps:drop_extra_state"}
    )
    first = result.failed_checks[0]
    assert (first.name, [found.param for found in first.differences]) == ("restore", ["<extra state of the model>"])


def test_extra_state_may_describe_the_weights_and_hold_a_nan(run_scenario, folder):
    model = {"type": "custom", "build": "gaps:described", "batch": "own_code:batch"}
    result = run_scenario(folder, **SGD | {"model": model, "phases": SGD["phases"] * 2, "precision": "bf16"})
    assert result.verdict == "passed", result.crash or result.failed_checks


def test_what_an_engine_saves_and_capture_does_not_know_is_named_beside_the_verdict(run_scenario, folder):
    result = run_scenario(folder, **SGD | {"phases": SGD["phases"] * 2, "setup": "gaps:save_something_new"})
    assert result.verdict == "passed"
    assert [item.partition(":")[0] for item in result.not_compared] == ["'novelty' in mp_rank_00_model_states.pt"]
    assert f"not compared: {result.not_compared[0]}" in text.notes(result)


def test_a_scheduler_that_trainer_keeps_from_the_engine_is_compared(run_scenario, folder):
    optimizer = [{"params": "matrices", "type": "sgd"}, {"type": "sgd", "lr": 0.1}]
    keys = {"optimizer": optimizer, "scheduler": {"type": "StepLR", "step_size": 9}, "phases": SGD["phases"] * 2}
    assert run_scenario(folder, **keys, frontend="trainer").verdict == "passed"
    first = run_scenario(folder, **keys, frontend="trainer", setup="gaps:forget_trainers_schedule").failed_checks[0]
    assert (first.name, first.differences[0].param) == ("restore", "<scheduler>")


def test_an_expected_crash_does_not_hide_that_the_checks_broke(run_scenario, folder):
    result = run_scenario(folder, **SGD, setup="gaps:crash_and_spoil_the_records", expect={"error": "the known defect"})
    assert (result.verdict, result.crash.stage) == ("error", "checking")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimisation": {"stage": 1}}, "did you mean 'zero_optimization'"),
        ({"gradient_cliping": 0.05}, "did you mean 'gradient_clipping'"),
        ({"communication_data_type": "bf16"}, "allows for rounding to fp32"),
    ],
)
def test_a_raw_setting_that_would_not_be_tested_is_refused(config, message):
    with pytest.raises(harness.ScenarioError, match=message):
        case_of(SGD | {"deepspeed": config})


def test_run_takes_a_tuple_and_refuses_what_is_no_scenario():
    with pytest.raises(harness.ScenarioError, match=r"absent\.yaml: no such file"):
        harness.run(("absent.yaml",))
    with pytest.raises(harness.InputError, match="not a set"):
        harness.run({"absent.yaml"})


def test_a_state_that_the_reference_cannot_step_from_fails_and_is_no_error(run_scenario, tmp_path):
    # Stock drops AMSGrad's maximum. With AMSGrad then turned off, the engine steps on.
    (tmp_path / "forgetful.py").write_text(TURNS_AMSGRAD_OFF)
    groups = [{"params": "matrices", "type": "adam"}, {"type": "adam", "amsgrad": True}]
    phases = [{"zero": 3, "dp": 1, "steps": 1}] * 2
    result = run_scenario(tmp_path, optimizer=groups, phases=phases, fixes="none", setup="forgetful:plant")
    assert result.verdict == "failed", result.crash
    lost = {
        check.name
        for check in result.failed_checks
        for found in check.differences
        if (found.state, found.kind) == ("max_exp_avg_sq", "missing")
    }
    assert lost == {"convert", "restore", "reference"}
