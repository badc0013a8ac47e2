"""A script is not given a comparison that a run without the defect would fail too."""

import pytest

from harness.commands.repro.facts import gather
from harness.commands.repro.witness import witnesses
from harness.launch.jobs import Job
from harness.results import Check, Difference, Result
from harness.scenario.cases import case_of
from harness.state.compare import compare_snapshots
from harness.state.snapshot import Snapshot

MODELS = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sub(1).pow(4).mean()

def plain():
    return Net(nn.Linear(4, 3))

def with_dropout():
    return Net(nn.Linear(4, 3), nn.Dropout(0.1))

def with_batch_norm():
    return Net(nn.Linear(4, 3), nn.BatchNorm1d(3))

def batch(step, size):
    return torch.randn(size, 4)
"""


@pytest.fixture
def looked_for(session, tmp_path):
    def find(check, state, kind="values", model="plain", phases=({}, {}), difference=None, **keys):
        (tmp_path / "nets.py").write_text(MODELS)
        keys |= {"model": {"type": "custom", "build": f"nets:{model}", "batch": "nets:batch"}}
        keys |= {"phases": [{"zero": 2, "dp": 2, "steps": 1} | phase for phase in phases]}
        scenario = case_of({"optimizer": {"type": "adamw"}} | keys)[0].scenario
        job = Job("facts", gather, {"scenario": scenario, "folder": tmp_path}, tmp_path, 600)
        difference = difference or Difference("0.weight", state, kind, total=12, index=[0, 0])
        result = Result("case", checks=[Check(check, 1, False, 12, False, [difference], [2])])
        return {(own.state, own.oracle) for own in witnesses(scenario, session.launcher.run(job).value, result, None)}

    return find


@pytest.mark.parametrize(("check", "oracle"), [("reference", "plain"), ("continue", "uninterrupted")])
def test_a_loss_that_depends_on_the_layout_is_not_compared_across_layouts(looked_for, check, oracle):
    assert looked_for(check, "exp_avg") == {("exp_avg", oracle)}
    assert not looked_for(check, "exp_avg", model="with_dropout")
    assert not looked_for(check, "exp_avg", model="with_batch_norm")


def test_a_plain_run_stands_only_for_phases_that_train_straight_through(looked_for):
    assert not looked_for("reference", "exp_avg", phases=({}, {"clip": 0.1}))
    assert not looked_for("reference", "exp_avg", phases=({}, {"load": {"optimizer_states": False}}))
    scheduler = {"type": "WarmupLR", "warmup_max_lr": "auto", "warmup_num_steps": 2}
    assert not looked_for("reference", "exp_avg", scheduler=scheduler, frontend="accelerate")


def test_a_step_that_overflows_has_no_update_to_compare(looked_for):
    assert looked_for("reference", "fp32", precision="fp16") == {("fp32", "plain")}
    assert not looked_for("reference", "fp32", precision="fp16", overflow=[2])


def test_a_gradient_too_many_does_not_mean_that_the_weights_should_be_absent(looked_for):
    assert {oracle for _, oracle in looked_for("reference", "gradient", "extra")} == {"plain"}


def test_the_getters_are_not_asked_where_they_give_other_parameters_values(looked_for):
    config = {"zero_optimization": {"round_robin_gradients": True}}
    assert looked_for("reference", "gradient", deepspeed=config) == {("working", "plain")}


@pytest.mark.parametrize(
    ("expected", "is_known"),
    [(0.5, True), ([0.9, 0], True), ([1] * 20, False), ([1, 2] * 20, False), ({"1": 2}, False), ([[1], [2]], False)],
)
def test_a_script_expects_a_value_only_if_the_result_has_it_whole(looked_for, expected, is_known):
    key = ("<group 0>", "option")
    initial = Snapshot({key: [1] * 40})
    (difference,) = compare_snapshots(Snapshot({key: expected}), initial, initial).differences
    assert looked_for("reference", "option", difference=difference) == ({("option", "known")} if is_known else set())
